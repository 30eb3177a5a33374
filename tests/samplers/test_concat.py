import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    DistributedSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from chainer_compat import ChainerDataLoader, samplers
from chainer_compat.samplers import (
    ConcatDatasetBatchSampler,
    DistributedSamplerWrapper,
    ReproducibleRandomSampler,
    SubsetSequentialSampler,
)
from tests.samplers.originals import load_speechbrain


@given(
    st.lists(st.tuples(st.integers(1, 30), st.integers(1, 5)), min_size=1, max_size=4),
    st.integers(0, 9),
)
def test_concat_sampler_matches_speechbrain(parts, epoch):
    actual, original = (
        package.ConcatDatasetBatchSampler(
            [package.ReproducibleRandomSampler(range(count), seed=count) for count, _ in parts],
            [size for _, size in parts],
            epoch,
        )
        for package in (samplers, load_speechbrain())
    )
    assert list(actual) == list(original)
    assert len(actual) == len(original)


@pytest.mark.parametrize(
    "partial",
    [
        ReproducibleRandomSampler(range(10), num_samples=2),
        WeightedRandomSampler([1] * 10, 2),
        DistributedSampler(range(10), 5, 0),
        DistributedSamplerWrapper(SequentialSampler(range(10)), 5, 0),
    ],
)
def test_offsets_come_from_dataset_lengths(partial):
    batches = list(ConcatDatasetBatchSampler([partial, SequentialSampler(range(2))], [1, 1]))
    assert [second for _, second in batches] == [10, 11]


def test_index_beyond_dataset_length_raises_error():
    parts = [SubsetSequentialSampler([0, 7]), SubsetSequentialSampler([5, 3])]
    with pytest.raises(ValueError, match=r"samplers\[0\] gave index 7.*dataset_lengths"):
        list(ConcatDatasetBatchSampler(parts, [1, 1], dataset_lengths=[2, 6]))
    explicit = ConcatDatasetBatchSampler(parts, [1, 1], dataset_lengths=[8, 6])
    assert list(explicit) == [[0, 13], [7, 11]]


@pytest.mark.parametrize("loader_class", [ChainerDataLoader, samplers.SaveableDataLoader])
def test_loader_rejects_wrongly_inferred_dataset_lengths(loader_class):
    dataset = ConcatDataset(["abXY", "cd"])
    parts = [SubsetSequentialSampler([0, 1]), SubsetSequentialSampler([0, 1])]
    inferred = ConcatDatasetBatchSampler(parts, [1, 1])
    for sampler in (inferred, DistributedSamplerWrapper(inferred)):
        with pytest.raises(ValueError, match=r"pass dataset_lengths=\[4, 2\]"):
            loader_class(dataset, batch_sampler=sampler)
    explicit = ConcatDatasetBatchSampler(parts, [1, 1], dataset_lengths=[4, 2])
    expected = [["a", "c"], ["b", "d"]]
    assert list(loader_class(dataset, batch_sampler=explicit)) == expected
    assert list(loader_class(ConcatDataset(["ab", "cdZ"]), batch_sampler=inferred)) == expected


@pytest.mark.parametrize(
    "leading",
    [SubsetRandomSampler([0, 1]), [0, 1], DistributedSamplerWrapper([0, 1], 1, 0)],
)
def test_iteration_raises_error_when_dataset_length_is_unknown(leading):
    dataset, last = ConcatDataset(["abXY", "cd"]), SubsetSequentialSampler([0, 1])
    inferred = ConcatDatasetBatchSampler([leading, last], [1, 1])
    with pytest.raises(ValueError, match=r"samplers\[0\] does not .* dataset_lengths"):
        list(DataLoader(dataset, batch_sampler=inferred))
    # No offset depends on the length of the last part.
    known = ConcatDatasetBatchSampler([SequentialSampler("abXY"), last], [1, 1])
    assert list(DataLoader(dataset, batch_sampler=known)) == [["a", "c"], ["b", "d"]]


@pytest.mark.parametrize("step", [1, -1])
def test_set_epoch_reaches_each_sampler(step):
    shuffled = ReproducibleRandomSampler(range(4))
    sampler = ConcatDatasetBatchSampler([shuffled, SequentialSampler(range(4))][::step], [1, 1], 2)
    assert shuffled.epoch == 2
    sampler.set_epoch(5)
    assert sampler.epoch == shuffled.epoch == 5


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("samplers", SequentialSampler(range(2))),
        ("samplers", []),
        ("samplers", [range(2), iter([0])]),
        ("batch_sizes", 2),
        ("batch_sizes", [1]),
        ("batch_sizes", [1, 0]),
        ("dataset_lengths", [2]),
        ("epoch", None),
    ],
)
def test_invalid_argument_error_names_argument(name, value):
    arguments = {"samplers": [range(2), range(2)], "batch_sizes": [1, 1], name: value}
    with pytest.raises(ValueError, match=f"^{name}"):
        ConcatDatasetBatchSampler(**arguments)
