"""A trainer's manifest: its private copy of data.json, and the entry hashes in its index."""

import copy
import io
import json
import pickle
import shutil
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from chainer_compat.batching import make_batchset
from chainer_compat.corpus.manifest import Manifest, opening, scan
from chainer_compat.training.state.dataset_identity import identify_datasets
from tests.batching.corpora import call_seeded, make_corpus
from tests.legacy.recipes import write_corpora

DATA = make_corpus(range(1, 301), text="some words " * 4)


def load_copy(file):
    return Manifest("data.json", *opening.open_copy("data.json", file, lambda status: None))


def identify_batches(data, **options):
    batches, *_ = call_seeded(make_batchset, data, 3, **options)
    return identify_datasets({"main": SimpleNamespace(dataset=batches)})


def write_partial_copy(source, target):
    target.write(source.read(100))
    raise OSError("No space left on device")


@pytest.mark.parametrize("storage", ["memory", "temporary file", "full disk"])
def test_copy_is_unaffected_when_file_is_overwritten(tmp_path, monkeypatch, storage):
    if storage != "memory":
        monkeypatch.setattr(opening, "_MIN_TEMPORARY_FILE_BYTES", 1)
    if storage == "full disk":
        monkeypatch.setattr(shutil, "copyfileobj", write_partial_copy)
    (path := tmp_path / "data.json").write_text(json.dumps({"utts": DATA}))
    with path.open("rb") as file:
        manifest = load_copy(file)
    path.write_text("{}")
    assert isinstance(manifest._store, opening.FileStore) == (storage == "temporary file")
    for each in (pickle.loads(pickle.dumps(manifest)), copy.deepcopy(manifest), manifest):
        assert dict(each.items()) == DATA


TEXTS = st.sampled_from(["", "1 2", "▁é }", None])
DIMENSIONS = st.integers(1, 9)
STREAMS = st.fixed_dictionaries(
    {"shape": st.lists(DIMENSIONS, min_size=1, max_size=3)},
    optional={"tokenid": TEXTS, "token": TEXTS, "text": TEXTS},
)
IRREGULAR_STREAMS = st.sampled_from(
    [{}, {"shape": ["3", "4"]}, {"shape": [3, 4.0]}, {"shape": "3,4"}, {"shape": [3], "tokenid": 7}]
)


def make_corpora(extra_streams):
    streams = st.builds(
        lambda first, rest: [first, *rest], STREAMS, st.lists(extra_streams, max_size=1)
    )
    entries = st.fixed_dictionaries(
        {"input": streams},
        optional={"output": streams, "lang": TEXTS, "category": TEXTS | DIMENSIONS},
    )
    return st.dictionaries(st.text("ab é", max_size=3), entries, min_size=1, max_size=8)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(make_corpora(STREAMS) | make_corpora(STREAMS | IRREGULAR_STREAMS), st.integers(0, 2))
def test_identity_of_manifest_equals_that_of_dict(data, num_batches):
    manifest = load_copy(io.BytesIO(json.dumps({"utts": data}).encode()))
    expected = identify_batches(data, num_batches=num_batches)
    assert identify_batches(manifest, num_batches=num_batches) == expected


@pytest.mark.parametrize("options", [{}, {"num_batches": 30}, {"min_batch_size": 7}])
def test_identity_reads_only_sampled_entries(tmp_path, monkeypatch, options):
    write_corpora(tmp_path, sizes=[("train", 200)])
    content = (tmp_path / "st_train.json").read_bytes()
    monkeypatch.setattr(scan, "BLOCK_BYTES", 1 << 14)
    manifest, rows, read = load_copy(io.BytesIO(content)), [], Manifest._read_entries
    monkeypatch.setattr(Manifest, "_read_entries", lambda m, r: rows.extend(r) or read(m, r))
    identities = identify_batches(manifest, **options)
    assert identities == identify_batches(json.loads(content)["utts"], **options)
    assert len(identities["main"].feature_sample) == 64 and len(rows) == 128


def test_identity_covers_edited_entry():
    content = json.dumps({"utts": DATA}).encode()
    manifest, data = load_copy(io.BytesIO(content)), json.loads(content)["utts"]
    for each in (manifest, data):
        each["u99"]["output"][0]["tokenid"] = "5"
    assert identify_batches(manifest) == identify_batches(data) != identify_batches(DATA)
