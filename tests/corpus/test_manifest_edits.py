"""An edit to a manifest's entry or batch persists, as it does after `json.load`."""

import copy
import json
import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from chainer_compat import ChainerDataLoader, TransformDataset, load_manifest, make_batchset
from chainer_compat.core.dataset_digest import compute_dataset_digest
from tests.batching.corpora import make_corpus

UTTERANCE_COUNT = 200


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("edits") / "data.json"
    path.write_text(json.dumps({"utts": make_corpus(range(1, UTTERANCE_COUNT + 1), lang="de")}))
    return path


def load_dict_and_manifest(path):
    return json.loads(path.read_bytes())["utts"], load_manifest(path)


def read_all_entries(utts, batches=()):
    """Read every entry and batch twice, which must not discard an earlier edit."""
    for _ in range(2):
        for _ in (*map(len, utts.values()), *map(len, batches)):
            pass


def rename_last_key(entry):
    last = list(entry)[-1]
    entry[f"{last}_"] = entry.pop(last)


EDITS = [
    lambda entry: entry.update(category="other"),
    lambda entry: entry["input"][0]["shape"].__setitem__(0, 999),
    lambda entry: entry["input"][0]["shape"].__setitem__(1, float(entry["input"][0]["shape"][1])),
    lambda entry: entry["output"][0].update(span=(1, 2)),
    lambda entry: entry["output"][0].update(weight=np.float32(2)),
    lambda entry: entry["output"].append({"shape": [3, 9]}),
    rename_last_key,
]


@given(
    edits=st.lists(
        st.tuples(st.integers(0, UTTERANCE_COUNT - 1), st.sampled_from(EDITS)), max_size=4
    )
)
def test_edit_reaches_lookups_batches_and_copies(path, edits):
    def run_recipe(utts):
        ids = list(utts)
        for row, edit in edits:
            edit(utts[ids[row]])
        read_all_entries(utts)
        batches = make_batchset(utts, 7)
        copies = pickle.loads(pickle.dumps(batches)), copy.deepcopy(batches)
        return repr([dict(utts), list(batches), *map(list, copies)])

    plain, manifest = load_dict_and_manifest(path)
    assert run_recipe(manifest) == run_recipe(plain)


def test_late_edit_through_reference_persists(path):
    def run_recipe(utts):
        batches = make_batchset(utts, 7)
        shape, batch, (_, entry) = utts["u3"]["input"][0]["shape"], batches[2], batches[20][1]
        replacement = utts["u150"]["output"] = copy.deepcopy(utts["u150"]["output"])
        read_all_entries(utts, batches)
        shape.append(1), batch.reverse(), entry.clear(), replacement.clear()
        del shape, batch, entry, replacement
        read_all_entries(utts, batches)
        return dict(utts), list(batches)

    plain, manifest = load_dict_and_manifest(path)
    assert run_recipe(manifest) == run_recipe(plain)


@pytest.mark.parametrize("start_method", [None, "fork", "spawn"])
def test_edited_batches_reach_slices_digests_and_workers(path, start_method):
    def run_recipe(utts):
        batches = make_batchset(utts, 7)
        for batch in batches[1::2]:
            batch[:] = [(uttid, {**entry, "seen": True}) for uttid, entry in batch[1:]]
        batches[0][0][1]["lang"] = "en"
        read_all_entries(utts, batches)
        return batches

    expected, batches = map(run_recipe, load_dict_and_manifest(path))
    options = {"num_workers": 1, "multiprocessing_context": start_method} if start_method else {}
    assert list(DataLoader(batches, batch_size=None, collate_fn=list, **options)) == expected
    assert compute_dataset_digest(batches) == compute_dataset_digest(expected)


def test_concurrent_edits_persist(path):
    utts = load_manifest(path)
    with ThreadPoolExecutor(4) as pool:
        for key in "abc":
            list(pool.map(lambda uttid, key=key: utts[uttid].update({key: 1}), utts))
    assert all(entry.keys() >= set("abc") for entry in utts.values())


@pytest.mark.parametrize("wrap", [lambda data: data, lambda data: TransformDataset(data, list)])
def test_batching_and_loading_cache_no_entries(tmp_path, wrap):
    (tmp_path / "data.json").write_text(json.dumps({"utts": make_corpus(range(1, 5001))}))
    utts = load_manifest(tmp_path / "data.json")
    dataset = wrap(make_batchset(utts, 10))
    loader = ChainerDataLoader(dataset=dataset, batch_size=None, collate_fn=len)
    loader.next()
    tracemalloc.start()
    make_batchset(utts, 10)
    utterance_count = sum(loader.next() for _ in range(len(dataset)))
    loader.state_dict()
    retained_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert utterance_count == len(list(utts.scan_items())) == 5000
    assert retained_bytes < 150 * len(utts)  # `json` retains a thousand bytes per utterance.
    assert not utts._cache


def test_loader_reads_edited_entries(path):
    utts = load_manifest(path)
    batches = make_batchset(utts, 7)
    utts["u3"]["lang"] = "en"
    loader = ChainerDataLoader(dataset=batches, batch_size=None, collate_fn=dict)
    assert [batch["u3"]["lang"] for batch in loader if "u3" in batch] == ["en"]


def test_indexed_shapes_are_used_until_entry_is_edited(path):
    utts = load_manifest(path)
    shape = utts["u3"]["input"][0]["shape"]
    assert utts.get_shapes("input") and utts.get_categories()
    shape[0] += 1
    assert utts.get_shapes("input") is utts.get_categories() is None
