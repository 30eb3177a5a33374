"""SpeechBrain's PaddedBatch."""

import functools
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import default_convert

from chainer_compat.samplers.validation import make_value_error

# default_convert is slow to find out that it has nothing to do.
_NEVER_CONVERTED = frozenset({torch.Tensor, str, int, float, bool})


class PaddedData(NamedTuple):
    """Padded sequences, and each one's length as a fraction of the longest."""

    data: torch.Tensor
    lengths: torch.Tensor


def batch_pad_right(
    tensors: Sequence[torch.Tensor], mode: str = "constant", value: float = 0
) -> PaddedData:
    """Pad `tensors` along axis 0 and stack them. `mode` and `value` are as in torch's `pad`."""
    if not all(isinstance(tensor, torch.Tensor) for tensor in tensors):
        raise ValueError("every value must be a tensor or an array")
    shapes = [tensor.shape for tensor in tensors]
    distinct = dict.fromkeys(shapes)
    if not any(distinct):
        return PaddedData(torch.stack(list(tensors)), torch.ones(len(shapes), dtype=torch.float32))
    if not all(distinct) or len({tuple(shape)[1:] for shape in distinct}) > 1:
        shape_list = ", ".join(str(tuple(shape)) for shape in distinct)
        raise ValueError(f"shapes may differ in their first axis only, not as {shape_list}")
    lengths = np.array([shape[0] for shape in shapes])
    longest = int(lengths.max())
    if mode == "constant":
        # pad_sequence would cast every tensor to the type of the first.
        dtype = functools.reduce(torch.promote_types, {tensor.dtype for tensor in tensors})
        first = tensors[0].to(dtype)
        data = pad_sequence([first, *tensors[1:]], batch_first=True, padding_value=value)
    else:
        data = torch.stack([_pad_to_length(tensor, longest, mode) for tensor in tensors])
    return PaddedData(data, torch.from_numpy((lengths / max(longest, 1)).astype(np.float32)))


def _pad_to_length(tensor: torch.Tensor, length: int, mode: str) -> torch.Tensor:
    # These modes work on the last axis of (channels, time).
    channels = pad(tensor.reshape(len(tensor), -1).T, (0, length - len(tensor)), mode)
    return channels.T.reshape(length, *tensor.shape[1:])


class PaddedBatch:
    """Collate dicts by the first one's keys, turning sequences into `PaddedData`.

    A field is read as an attribute, by key, by `at_position`, or by unpacking the batch.
    Unpadded numbers and tensors of one shape are stacked; other values are kept in a list.

    Args:
        examples: The dicts to collate.
        padded_keys: The keys to pad. The default is all keys whose tensors have an axis.
        device_prep_keys: The only keys that `to()` and `pin_memory()` change.
        padding_func: Takes a list of tensors, and returns the padded data and the lengths.
        padding_kwargs: `mode` and `value`, as in `torch.nn.functional.pad`.
        per_key_padding_kwargs: Overrides `padding_kwargs` for individual keys.
        apply_default_convert: Turn arrays into tensors before padding.
        nonpadded_stack: If false, unpadded values stay in lists.

    Example:
        >>> batch = PaddedBatch([{"wav": torch.ones(4)}, {"wav": torch.ones(2)}])
        >>> batch.wav.lengths.tolist()
        [1.0, 0.5]
    """

    def __init__(
        self,
        examples: Sequence[Mapping[str, Any]],
        padded_keys: Container[str] | None = None,
        device_prep_keys: Container[str] | None = None,
        padding_func: Callable[..., tuple[torch.Tensor, torch.Tensor]] = batch_pad_right,
        padding_kwargs: Mapping[str, Any] | None = None,
        per_key_padding_kwargs: Mapping[str, Mapping[str, Any]] | None = None,
        apply_default_convert: bool = True,
        nonpadded_stack: bool = True,
    ) -> None:
        if isinstance(examples, Mapping) or not examples or not isinstance(examples[0], Mapping):
            raise make_value_error("examples", "a list of one dict or more", examples)
        for name, keys in (("padded_keys", padded_keys), ("device_prep_keys", device_prep_keys)):
            if isinstance(keys, str):
                raise make_value_error(name, "a list of keys", keys)
        self.__size = len(examples)
        self.__keys = list(examples[0])
        self.__movable_keys = []
        for key in self.__keys:
            values = _gather_values(examples, key)
            if apply_default_convert and not _NEVER_CONVERTED.issuperset(map(type, values)):
                values = default_convert(values)
            has_axis = isinstance(values[0], torch.Tensor) and values[0].ndim > 0
            if has_axis if padded_keys is None else key in padded_keys:
                options = (per_key_padding_kwargs or {}).get(key, padding_kwargs or {})
                try:
                    field: Any = PaddedData(*padding_func(values, **options))
                except ValueError as error:
                    raise ValueError(f"cannot pad {key!r}: {error}") from error
            else:
                field = _stack_values(values) if nonpadded_stack else values
            vars(self)[key] = field
            holds_tensors = isinstance(field[0], torch.Tensor)
            if holds_tensors if device_prep_keys is None else key in device_prep_keys:
                self.__movable_keys.append(key)

    def __len__(self) -> int:
        return self.__size

    @property
    def batchsize(self) -> int:
        """The number of examples."""
        return self.__size

    def __getitem__(self, key: str) -> Any:
        if key not in self.__keys:
            raise KeyError(f"the batch has no field {key!r}, only {self.__keys}")
        return vars(self)[key]

    def __iter__(self) -> Iterator[Any]:
        return map(vars(self).__getitem__, self.__keys)

    def at_position(self, pos: int) -> Any:
        """Return the field at index `pos` in the order of the keys."""
        return self[self.__keys[pos]]

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Move or cast the tensor fields in place, with the arguments of `Tensor.to`."""
        return self.__call_on_fields("to", *args, **kwargs)

    def pin_memory(self) -> Self:
        """Pin the tensor fields in place."""
        return self.__call_on_fields("pin_memory")

    def __call_on_fields(self, method: str, *args: Any, **kwargs: Any) -> Self:
        def convert_value(value: Any) -> Any:
            if hasattr(value, method):
                return getattr(value, method)(*args, **kwargs)
            if isinstance(value, Mapping):
                return {key: convert_value(part) for key, part in value.items()}
            if isinstance(value, list | tuple):
                return getattr(value, "_make", list)(map(convert_value, value))
            return value

        vars(self).update({key: convert_value(self[key]) for key in self.__movable_keys})
        return self


def _gather_values(examples: Sequence[Mapping[str, Any]], key: str) -> list[Any]:
    try:
        return [example[key] for example in examples]
    except KeyError:
        raise ValueError(f"examples[0] has {key!r}, but another example lacks it") from None


def _stack_values(values: list[Any]) -> Any:
    """Stack `values` into one tensor if that is lossless, or else return them as a list."""
    if isinstance(values[0], np.ndarray | np.generic):
        values = default_convert(values)
    types = set(map(type, values))
    if all(issubclass(cls, torch.Tensor) for cls in types):
        return torch.stack(values) if len({value.shape for value in values}) == 1 else values
    if all(issubclass(cls, int) for cls in types):
        return torch.tensor(values)
    if all(issubclass(cls, int | float) for cls in types):
        return torch.tensor(values, dtype=torch.float64)
    return values
