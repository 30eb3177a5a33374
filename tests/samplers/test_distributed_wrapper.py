import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from torch.utils.data import DistributedSampler, RandomSampler

from chainer_compat import samplers
from chainer_compat.samplers import (
    ConcatDatasetBatchSampler,
    CustomBatchSampler,
    DistributedSamplerWrapper,
    ReproducibleRandomSampler,
)
from tests.samplers.originals import load_speechbrain


@st.composite
def draw_options(draw):
    replicas = draw(st.integers(1, 5))
    return {
        "num_replicas": replicas,
        "rank": draw(st.integers(0, replicas - 1)),
        "shuffle": draw(st.booleans()),
        "seed": draw(st.integers(0, 99)),
        "drop_last": draw(st.booleans()),
    }


@given(st.integers(1, 40), draw_options(), st.integers(0, 9))
def test_wrapper_matches_speechbrain(count, options, epoch):
    actual, original = (
        package.DistributedSamplerWrapper(
            package.ReproducibleRandomSampler(range(count)), **options
        )
        for package in (samplers, load_speechbrain())
    )
    assume(len(original) > 1)  # SpeechBrain's wrapper fails with fewer.
    actual.set_epoch(epoch)
    original.set_epoch(epoch)
    assert list(actual) == list(original)


@given(st.integers(0, 8), draw_options())
def test_batches_are_sharded_like_distributed_sampler_indices(count, options):
    batches = [[i, i + 100] for i in range(count)]
    actual = DistributedSamplerWrapper(batches, **options)
    positions = DistributedSampler(batches, **options)
    assert list(actual) == [batches[i] for i in positions]
    assert len(actual) == len(positions)


def test_length_is_recomputed_each_epoch():
    table = {"xlen": [1] * 30 + [10] * 30}
    inner = CustomBatchSampler(table, batch_size=10, batch_size_type="frame", sort_stop_epoch=1)
    sampler = DistributedSamplerWrapper(inner, 2, 1)
    assert len(sampler) == 17
    sampler.set_epoch(1)
    assert len(sampler) == sampler.num_samples == len(list(sampler)) > 17


def test_shuffle_attribute_is_read_at_each_iteration():
    sampler = DistributedSamplerWrapper(range(20), 2, 1)
    shuffled = list(sampler)
    sampler.shuffle = False
    assert list(sampler) == list(range(1, 20, 2)) != shuffled


@given(draw_options())
def test_for_rank_returns_independent_copy(options):
    def make_wrapper(**changes):
        parts = [ReproducibleRandomSampler(range(count)) for count in (23, 30)]
        inner = ConcatDatasetBatchSampler(parts, [1, 2])
        sampler = DistributedSamplerWrapper(inner, **options | changes)
        sampler.set_epoch(3)
        return sampler

    sampler = make_wrapper()
    before = list(sampler)
    clone, expected = sampler.for_rank(4, 3), make_wrapper(num_replicas=4, rank=3)
    assert list(clone) == list(expected)
    assert (clone.epoch, len(clone), clone.total_size) == (3, len(expected), expected.total_size)
    clone.set_epoch(4)
    assert list(sampler) == before


def test_single_process_is_rank_0_of_1(monkeypatch):
    monkeypatch.delenv("WORLD_SIZE", raising=False)
    sampler = DistributedSamplerWrapper(range(3), shuffle=False)
    assert (sampler.num_replicas, sampler.rank, list(sampler)) == (1, 0, [0, 1, 2])


def test_world_size_without_process_group_raises_error(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ValueError, match="init_process_group"):
        DistributedSamplerWrapper(range(3))


@pytest.mark.parametrize(
    ("name", "value"),
    [("sampler", iter([])), ("num_replicas", 0), ("rank", 2), ("rank", -1), ("seed", None)],
)
def test_invalid_argument_error_names_argument(name, value):
    arguments = {"sampler": range(4), "num_replicas": 2, "rank": 0, name: value}
    with pytest.raises(ValueError, match=f"^{name} "):
        DistributedSamplerWrapper(**arguments)


def test_shards_are_disjoint_when_sampler_uses_global_generator():
    shards = []
    for rank in range(3):
        torch.manual_seed(rank)
        shards += DistributedSamplerWrapper(RandomSampler(range(30)), 3, rank)
    assert sorted(shards) == list(range(30))
