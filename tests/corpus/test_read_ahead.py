"""A batch's bytes are prefetched before they are read, and the results do not change."""

import os
import shutil
import sys

import pytest

from chainer_compat import ChainerDataLoader, LoadInputsAndTargets, TransformDataset
from chainer_compat.corpus import CorpusError, read_ahead
from tests.corpora import write_corpus
from tests.corpus.support import assert_same, make_utterance

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux reads ahead")


def write_batches(directory, format, seed=0, shards=3):
    items = list(write_corpus(directory, format, 12, (100, 900), 80, shards, seed).items())
    return [items[start::3] for start in range(3)]


def make_loader(batches, load=None):
    dataset = TransformDataset(batches, load or LoadInputsAndTargets())
    return ChainerDataLoader(dataset=dataset, batch_size=1, collate_fn=lambda items: items[0])


@pytest.fixture
def cold_disk(monkeypatch):
    monkeypatch.setattr(read_ahead, "_count_disk_events", iter(range(10**6)).__next__)


@pytest.fixture
def calls(monkeypatch):
    """Record the file pages that each prefetch and each read of values covers."""
    pages_by_kind = {"requested": [], "read": []}

    def record_pages(kind, descriptor, offset, size):
        pages = range(offset // 4096, (offset + size - 1) // 4096 + 1)
        pages_by_kind[kind] += [(os.fstat(descriptor).st_ino, page) for page in pages]

    pread, preadv = os.pread, os.preadv

    def record_pread(descriptor, size, offset):
        if size > 1024:
            record_pages("read", descriptor, offset, size)
        return pread(descriptor, size, offset)

    def record_preadv(descriptor, out, offset):
        record_pages("read", descriptor, offset, out[0].nbytes)
        return preadv(descriptor, out, offset)

    monkeypatch.setattr(
        os, "posix_fadvise", lambda *arguments: record_pages("requested", *arguments[:3])
    )
    monkeypatch.setattr(os, "pread", record_pread)
    monkeypatch.setattr(os, "preadv", record_preadv)
    return pages_by_kind


@pytest.mark.parametrize(
    "format", ["compressed ark", "plain ark", "CM2 ark", "scp", "HDF5", "npy", "npz", "WAV"]
)
def test_next_batch_is_prefetched_one_step_early(tmp_path, cold_disk, calls, format):
    loader = make_loader(write_batches(tmp_path, format))
    loader.next()
    assert set(calls["read"]) <= set(calls["requested"])
    prefetched = set(calls["requested"])
    loader.next()
    assert set(calls["read"]) <= prefetched
    assert len(prefetched) < 1.2 * len(set(calls["read"]))


def test_prefetching_stops_without_disk_access(tmp_path, monkeypatch, calls):
    monkeypatch.setattr(read_ahead, "_count_disk_events", lambda: 0)
    batch, load = write_batches(tmp_path, "plain ark")[0], LoadInputsAndTargets()
    load(batch)
    calls["requested"].clear()
    load(batch)
    assert not calls["requested"]
    monkeypatch.setattr(read_ahead, "_count_disk_events", iter(range(9)).__next__)
    load(batch), load(batch)
    assert calls["requested"]


def test_prefetching_opens_no_file_twice(tmp_path, cold_disk, monkeypatch):
    loader, opened, original_open = make_loader(write_batches(tmp_path, "npy")), [], os.open
    monkeypatch.setattr(
        os, "open", lambda path, flags: opened.append(path) or original_open(path, flags)
    )
    assert len(list(loader)) == 3
    assert len(opened) == len(set(opened)) == 12


@pytest.mark.parametrize("replace", [os.replace, shutil.copyfile])
def test_file_replaced_after_prefetch_gives_new_data(tmp_path, cold_disk, replace):
    batches, newer = (
        write_batches(tmp_path / "a", "npy"),
        write_batches(tmp_path / "b", "npy", seed=1),
    )
    expected = LoadInputsAndTargets()(newer[1])[0]
    loader = make_loader(batches)
    loader.next()
    for path in (tmp_path / "b").iterdir():
        replace(path, tmp_path / "a" / path.name)
    assert_same(loader.next()[0], expected)


@pytest.mark.parametrize(
    "invalid_utterance", [make_utterance("gone.ark:2"), ("utt-a", {"input": [3]}), ("utt-a", {})]
)
def test_invalid_entry_raises_in_its_own_batch(tmp_path, cold_disk, invalid_utterance):
    loader = make_loader([write_batches(tmp_path, "npy")[0], [invalid_utterance]])
    loader.next()
    with pytest.raises(CorpusError, match="utt-a"):
        loader.next()


def test_command_runs_once_per_read(tmp_path, cold_disk):
    (uttid, entry), *_ = write_batches(tmp_path, "plain ark")[0]
    path, offset = entry["input"][0]["feat"].split(":")
    entry["input"][0]["feat"] = f"echo >> {tmp_path}/runs; tail -c +{int(offset) + 1} {path} |"
    loader = make_loader([[(uttid, entry)]] * 2, LoadInputsAndTargets(allow_commands=True))
    assert len(list(loader)) == 2
    assert (tmp_path / "runs").read_text() == "\n\n"
