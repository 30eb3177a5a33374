import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import BatchSampler, SubsetRandomSampler

from chainer_compat.samplers import SubsetsBatchSampler, SubsetSequentialSampler


def make_reference_batches(subsets, size, intra, inter, drop_last):
    """Make the batches with torch's samplers, which draw from the global generator."""
    parts = [BatchSampler(SubsetRandomSampler(s) if intra else s, size, drop_last) for s in subsets]
    if not inter:
        return [batch for part in parts for batch in part]
    iterators = [iterator for part in parts for iterator in [iter(part)] * len(part)]
    return [next(iterators[i]) for i in torch.randperm(len(iterators)).tolist()]


@given(
    st.lists(st.lists(st.integers(0, 999), max_size=12), max_size=5),
    st.tuples(st.integers(1, 6), st.booleans(), st.booleans(), st.booleans()),
    st.integers(0, 99),
    st.integers(0, 9),
)
def test_subsets_sampler_matches_torch_samplers_with_same_seed(subsets, options, seed, epoch):
    sampler = SubsetsBatchSampler(subsets, *options, seed=seed, epoch=epoch)
    torch.manual_seed(seed + epoch)
    expected = make_reference_batches(subsets, *options)
    assert list(sampler) == list(sampler) == expected
    assert len(sampler) == len(expected)


@pytest.mark.parametrize("convert", [list, np.array, torch.tensor])
def test_subset_may_be_list_array_or_tensor(convert):
    assert list(SubsetsBatchSampler([convert([4, 2])], 2, intra_subset_shuffle=False)) == [[4, 2]]


def test_sequential_sampler_yields_indices_unchanged():
    sampler = SubsetSequentialSampler([5, 1, 5])
    assert (list(sampler), len(sampler)) == ([5, 1, 5], 3)
    with pytest.raises(ValueError, match=r"^indices "):
        SubsetSequentialSampler(iter([5]))


@pytest.mark.parametrize(
    ("name", "value"),
    [("subsets", None), ("subsets", [0, 1]), ("batch_size", 0), ("drop_last", "no")],
)
def test_invalid_argument_error_names_argument(name, value):
    with pytest.raises(ValueError, match=f"^{name}"):
        SubsetsBatchSampler(**{"subsets": [[0]], "batch_size": 1, name: value})
