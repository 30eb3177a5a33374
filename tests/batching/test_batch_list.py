import copy
import json
import pickle
import random

import numpy as np
import pytest
from torch.utils.data import DataLoader

from chainer_compat.batching import make_batchset
from chainer_compat.core.dataset_digest import DatasetContents
from tests.batching.corpora import make_corpus, write_manifest

DATA = make_corpus(range(1, 301), text="some words " * 40)


@pytest.fixture
def batch_list(tmp_path):
    return make_batchset(write_manifest(DATA, tmp_path), 7)


@pytest.fixture
def expected():
    return make_batchset(DATA, 7)


def test_batch_list_indexes_and_slices_like_list(batch_list, expected):
    assert len(batch_list) == len(expected)
    assert list(batch_list) == expected
    assert list(reversed(batch_list)) == expected[::-1]
    assert batch_list.index(expected[3]) == 3
    for index in (0, -1, np.int64(5), slice(2, 9), slice(None, None, -3), slice(90, 99)):
        assert batch_list[index] == expected[index]
    assert batch_list[2:20][::2][1] == expected[4]
    with pytest.raises(IndexError):
        batch_list[len(expected)]


def test_batch_list_equals_only_sequences_of_same_batches(batch_list, expected):
    assert expected == batch_list == batch_list[:]
    assert batch_list != expected[:-1]
    assert batch_list != expected[::-1]
    assert batch_list != "batches"


def test_batch_list_pickles_without_entries(batch_list, expected):
    pickled = pickle.dumps(batch_list)
    assert len(pickled) < len(json.dumps(DATA)) / 10
    assert pickle.loads(pickled) == expected


@pytest.mark.parametrize("start_method", ["fork", "spawn", "forkserver"])
def test_workers_read_batch_list_after_manifest_file_is_deleted(
    batch_list, expected, tmp_path, start_method
):
    (tmp_path / "data.json").unlink()
    loader = DataLoader(
        batch_list,
        batch_size=None,
        collate_fn=list,
        num_workers=1,
        multiprocessing_context=start_method,
    )
    assert list(loader) == expected


EDITS = [
    "random.Random(0).shuffle(batches)",
    "batches.sort(key=lambda batch: batch[-1][0], reverse=True)",
    "batches.reverse()",
    "batches += batches[:3]",
    "batches.insert(2, [('new', {})])",
    "batches[1:4] = batches[5:7] * 2",
    "batches[:] = batches[:2] + [batches[3]] + ([batches[4]] + batches[5:])",
    "del batches[::5]",
    "batches.append(batches.pop(1))",
    "batches[0].append(('added', {}))",
    "batches[2][0][1]['category'] = 1",
    "copy.copy(batches).clear(); batches.copy().pop()",
]


@pytest.mark.parametrize("seed", range(12))
def test_batch_list_is_edited_like_list(batch_list, expected, seed):
    expected = copy.deepcopy(expected)
    for edit in [EDITS[seed], *random.Random(seed).choices(EDITS, k=4)]:
        for batches in (batch_list, expected):
            exec(edit, {"batches": batches, "copy": copy, "random": random})
        assert batch_list == expected
        contents = [DatasetContents(batches) for batches in (batch_list, expected)]
        assert len({each.compute_ordered_digest() for each in contents}) == 1
        assert dict(contents[0].iter_utterances()) == dict(contents[1].iter_utterances())


def test_batch_list_comparison_caches_nothing(batch_list, expected):
    assert batch_list == expected and batch_list.is_unedited()


def test_immutable_key_is_none_for_requested_batch_or_entry(batch_list, expected):
    batch_list.manifest[expected[1][0][0]]
    batch_list.insert(2, batch_list[0])
    assert [batch_list.get_immutable_key(index) for index in range(4)] == [None, None, None, 2]


def test_encoded_batch_decodes_after_pickling(batch_list, expected):
    assert pickle.loads(pickle.dumps(batch_list[2:].encode_batch(1)))() == expected[3]
