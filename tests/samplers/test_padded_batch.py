import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from chainer_compat.samplers import PaddedBatch
from tests.samplers.originals import load_speechbrain

OPTIONS = {
    "padded_keys": st.sampled_from([["wav"], ["feats", "tokens"], []]),
    "device_prep_keys": st.sampled_from([["wav", "nested", "count"], []]),
    "padding_kwargs": st.just({"value": 7}),
    "per_key_padding_kwargs": st.sampled_from([{"tokens": {"value": -1}}, {"wav": {}}]),
    "nonpadded_stack": st.booleans(),
}


def make_example(length):
    return {
        "id": f"utt{length}",
        "wav": torch.arange(length) / 3,
        "feats": np.full((length, 3), length, np.float64),
        "tokens": torch.arange(length % 4 + 1),
        "speaker": torch.tensor([length]),
        "count": length,
        "seconds": length / 7,
        "long": length > 4,
        "words": ["a"] * length,
        "nested": {"mask": np.ones(length)},
    }


def describe_value(value):
    """Return a form of `value` whose equality compares types, dtypes and values."""
    if isinstance(value, torch.Tensor | np.ndarray):
        return str(value.dtype), tuple(value.shape), value.tolist()
    if isinstance(value, dict):
        return {key: describe_value(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return type(value).__name__, [describe_value(part) for part in value]
    return value


def collate_values(*values, **options):
    return PaddedBatch([{"x": value} for value in values], **options).x


@given(
    st.lists(st.integers(1, 9), min_size=1, max_size=5),
    st.fixed_dictionaries({}, optional=OPTIONS),
    st.booleans(),
)
def test_padded_batch_matches_speechbrain(lengths, options, convert):
    if not convert:
        options |= {"apply_default_convert": False, "padded_keys": None}
    examples = [make_example(length) for length in lengths]
    actual, original = (
        cls(examples, **options) for cls in (PaddedBatch, load_speechbrain().PaddedBatch)
    )
    assert describe_value(list(actual)) == describe_value(list(original))
    assert actual.to(torch.half) is actual
    assert describe_value(list(actual)) == describe_value(list(original.to(torch.half)))


def test_fields_are_accessible_in_four_ways_after_pickling():
    examples = [{"id": "a", "x": torch.ones(1)}, {"id": "b", "x": torch.ones(4)}]
    batch = pickle.loads(pickle.dumps(PaddedBatch(examples)))
    ids, x = batch
    assert ids == ["a", "b"]
    assert x is batch.x is batch["x"] is batch.at_position(1)
    assert x.lengths.tolist() == [0.25, 1]
    assert len(batch) == batch.batchsize == 2
    batch.x = None
    assert batch["x"] is None
    with pytest.raises(KeyError, match="'to'"):
        batch["to"]


def test_pin_memory_reaches_every_tensor(monkeypatch):
    # Real pinning needs an accelerator.
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: -tensor)
    batch = PaddedBatch([{"id": "a", "x": torch.ones(1), "n": 2}])
    assert batch.pin_memory() is batch
    assert (batch.id, batch.x.data.item(), batch.x.lengths.item(), batch.n) == (["a"], -1, -1, -2)


def test_to_leaves_string_fields_unchanged():
    batch = PaddedBatch([{"id": "a"}], device_prep_keys=["id"])
    assert batch.to("cpu").id == ["a"]


@pytest.mark.parametrize("scalar", [torch.tensor, np.int64])
def test_scalars_are_stacked(scalar):
    assert collate_values(scalar(1), scalar(2)).tolist() == [1, 2]
    assert collate_values(scalar(1)).tolist() == [1]
    data, lengths = collate_values(scalar(1), scalar(2), padded_keys=["x"])
    assert (data.tolist(), lengths.tolist()) == ([1, 2], [1, 1])


def test_sequences_may_all_be_empty():
    data, lengths = collate_values(torch.ones(0, 3), torch.ones(0, 3))
    assert (data.shape, lengths.tolist()) == ((2, 0, 3), [0, 0])


def test_mixed_dtypes_are_promoted_without_loss():
    assert collate_values(torch.tensor([1]), torch.tensor([0.5, 2])).data.tolist() == [
        [1, 0],
        [0.5, 2],
    ]
    assert collate_values(1, 0.1).tolist() == [1, 0.1]
    assert collate_values(1, None) == [1, None]


@pytest.mark.parametrize(
    ("mode", "numpy_mode"), [("reflect", "reflect"), ("replicate", "edge"), ("circular", "wrap")]
)
@pytest.mark.parametrize("trailing", [(), (2, 3)])
def test_non_constant_modes_pad_along_time(mode, numpy_mode, trailing):
    short, long = torch.rand(3, *trailing), torch.rand(5, *trailing)
    data, _ = collate_values(short, long, padding_kwargs={"mode": mode})
    widths = [(0, 2)] + [(0, 0)] * len(trailing)
    np.testing.assert_array_equal(data, [np.pad(short, widths, numpy_mode), long])


def test_custom_padding_func_gets_padding_kwargs():
    def concatenate_tensors(tensors, scale):
        return torch.cat(tensors) * scale, torch.tensor([len(t) for t in tensors])

    field = collate_values(
        np.ones(1), np.ones(2), padding_func=concatenate_tensors, padding_kwargs={"scale": 2}
    )
    assert (field.data.tolist(), field.lengths.tolist()) == ([2, 2, 2], [1, 2])


@pytest.mark.parametrize(
    ("examples", "options", "message"),
    [
        ([], {}, "^examples "),
        ({"x": 1}, {}, "^examples "),
        ([(1, 2)], {}, "^examples "),
        ([{"x": 1}, {}], {}, "has 'x', but another example lacks it"),
        ([{"x": np.ones((2, 3))}, {"x": np.ones((2, 1))}], {}, r"pad 'x'.*\(2, 3\), \(2, 1\)"),
        ([{"x": np.ones(2)}, {"x": np.float64(1)}], {}, "pad 'x'"),
        ([{"x": [1]}], {"padded_keys": ["x"]}, "pad 'x'"),
        ([{"x": 1}], {"padded_keys": "x"}, "^padded_keys "),
    ],
)
def test_invalid_input_error_names_argument_or_key(examples, options, message):
    with pytest.raises(ValueError, match=message):
        PaddedBatch(examples, **options)
