"""A batch list as flat bytes, which forked workers can read without copy-on-write.

Reading a Python object writes its reference count, which copies its page into the worker.
"""

import copy
import io
import pickle
from array import array
from collections.abc import Sequence
from typing import Any

from chainer_compat.loader.transform import TransformDataset

_MAX_BYTES_PER_ENTRY = 1 << 13


class _BuiltinsPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # Called only for types that are not built in. Arrays, for example, need no packing.
        raise pickle.PicklingError(type(value))


class PackedList(Sequence[Any]):
    """A read-only copy of a list whose items contain only built-in types."""

    def __init__(self, items: list[Any]) -> None:
        file = io.BytesIO()
        pickler = _BuiltinsPickler(file, pickle.HIGHEST_PROTOCOL)
        self._offsets = array("q", [0])
        max_size = 1 << 24
        for item in items:
            pickler.dump(item)
            pickler.clear_memo()
            self._offsets.append(file.tell())
            max_size += _MAX_BYTES_PER_ENTRY * (len(item) if isinstance(item, list) else 1)
            if file.tell() > max_size:  # The items are large, or share a large object.
                raise pickle.PicklingError(f"the pickled items exceed {max_size} bytes")
        self._data = file.getvalue()

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, index: Any) -> Any:
        index = range(len(self))[index]
        if isinstance(index, range):
            return [self[i] for i in index]
        return pickle.loads(self._data[self._offsets[index] : self._offsets[index + 1]])


def pack_dataset(dataset: Any) -> Any:
    """Return a copy of `dataset` with its batch list packed, or `dataset` if that is impossible."""
    if type(dataset) is not TransformDataset or type(dataset.data) is not list:
        return dataset
    packed = copy.copy(dataset)
    try:
        packed.data = PackedList(dataset.data)
    except pickle.PicklingError:
        return dataset
    return packed
