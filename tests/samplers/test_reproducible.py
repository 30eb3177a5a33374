import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from chainer_compat.samplers import ReproducibleRandomSampler
from tests.samplers.originals import load_speechbrain

OPTIONS = {
    "seed": st.integers(-5, 2**40),
    "epoch": st.integers(0, 9),
    "replacement": st.booleans(),
    "num_samples": st.none() | st.integers(1, 100),
}


@given(st.integers(1, 50), st.fixed_dictionaries({}, optional=OPTIONS))
def test_reproducible_sampler_matches_speechbrain(count, options):
    actual = ReproducibleRandomSampler(range(count), **options)
    original = load_speechbrain().ReproducibleRandomSampler(range(count), **options)
    assert list(actual) == list(original)
    assert len(actual) == len(original)


def test_sampler_is_random_sampler_and_tracks_data_length():
    data = [0, 0]
    sampler = ReproducibleRandomSampler(data)
    data.append(0)
    assert isinstance(sampler, torch.utils.data.RandomSampler)
    assert sorted(sampler) == [0, 1, 2]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("generator", torch.Generator()),
        ("data_source", []),
        ("data_source", iter([1])),
        ("num_samples", 0),
        ("replacement", "yes"),
        ("epoch", 0.5),
    ],
)
def test_invalid_argument_error_names_argument(name, value):
    with pytest.raises(ValueError, match=f"^{name} "):
        ReproducibleRandomSampler(**{"data_source": [1], name: value})
