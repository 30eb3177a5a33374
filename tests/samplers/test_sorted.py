import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from chainer_compat.samplers import SortedBucketingSampler, SortedSliceSampler
from tests.samplers.originals import load_s3prl

both_samplers = pytest.mark.parametrize("cls", [SortedSliceSampler, SortedBucketingSampler])
LENGTHS = st.one_of(
    st.lists(st.integers(0, 20), max_size=50),
    st.lists(st.floats(0, 20), max_size=50),
    st.lists(st.integers(2**62, 2**62 + 3), max_size=8),
)
OPTIONS = {
    "batch_size": st.integers(2, 60),
    "max_length": st.integers(0, 21),
    "seed": st.integers(-5, 2**40),
    "in_batch_shuffle": st.booleans(),
}


def assert_equals_original(cls, lengths, options, epoch):
    actual, original = (
        cls(lengths, **options),
        getattr(load_s3prl(), cls.__name__)(lengths, **options),
    )
    actual.set_epoch(epoch)
    original.set_epoch(epoch)
    assert list(actual) == list(original)
    assert len(actual) == len(original)


@given(LENGTHS, st.fixed_dictionaries(OPTIONS), st.integers(0, 9))
def test_slice_sampler_matches_s3prl(lengths, options, epoch):
    assert_equals_original(SortedSliceSampler, lengths, options, epoch)


@given(LENGTHS, st.fixed_dictionaries({**OPTIONS, "shuffle": st.booleans()}), st.integers(0, 9))
def test_bucketing_sampler_matches_s3prl(lengths, options, epoch):
    assert_equals_original(SortedBucketingSampler, lengths, options, epoch)


@both_samplers
def test_default_arguments_match_s3prl(cls):
    assert_equals_original(cls, [299_999, 300_000, 300_001] * 5, {"batch_size": 4}, epoch=0)


@both_samplers
def test_halved_batch_size_is_at_least_one(cls):
    assert sorted(cls([9, 9, 1], batch_size=1, max_length=5)) == [[0], [1], [2]]


@both_samplers
@pytest.mark.parametrize("convert", [tuple, torch.tensor, np.uint8, np.int16, np.float32])
def test_lengths_may_be_any_numeric_sequence(cls, convert):
    lengths = [3, 0, 200, 7, 3] * 60
    assert list(cls(convert(lengths), 4, 100)) == list(cls(lengths, 4, 100))


def test_huge_limits_give_one_batch():
    assert list(SortedBucketingSampler([1, 3, 2], 10**30, float("inf"))) == [[1, 2, 0]]


@both_samplers
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("batch_size", 0),
        ("batch_size", 2.5),
        ("batch_size", True),
        ("max_length", None),
        ("max_length", float("nan")),
        ("seed", "1"),
        ("in_batch_shuffle", "false"),
        ("lengths", None),
        ("lengths", ["1", "2"]),
        ("lengths", [[1], [2, 3]]),
        ("lengths", [[1, 80], [2, 80]]),
        ("lengths", [1, -1]),
        ("lengths", [1, float("nan")]),
    ],
)
def test_invalid_argument_error_names_argument(cls, name, value):
    with pytest.raises(ValueError, match=f"^{name} "):
        cls(**{"lengths": [1, 2], "batch_size": 2, name: value})
