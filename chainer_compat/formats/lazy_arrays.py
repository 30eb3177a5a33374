"""Arrays whose header has been read and whose values are still on disk.

With every shape known in advance, a padded batch is allocated once and read into directly.
"""

import math
from abc import ABC, abstractmethod

import numpy as np

from chainer_compat.formats.sources import ByteSource, MemorySource


class LazyArray(ABC):
    __slots__ = ("dtype", "shape", "source")
    source: ByteSource
    shape: tuple[int, ...]
    dtype: np.dtype

    def __len__(self) -> int:
        return self.shape[0]

    @abstractmethod
    def read_into(self, out: np.ndarray) -> None:
        """Fill the contiguous `out`. The caller must then call `source.check_unchanged()`."""

    @abstractmethod
    def slice_rows(self, start: int, stop: int) -> "LazyArray":
        """Return the rows from `start` to `stop`, without reading them."""

    @property
    @abstractmethod
    def size_on_disk(self) -> int:
        """The number of bytes that `read_into` reads."""

    def read(self) -> np.ndarray:
        out = np.empty(self.shape, self.dtype)
        self.read_into(out)
        self.source.check_unchanged()
        return out


# A format whose shape is unknown until it is decoded returns a NumPy array.
Feature = LazyArray | np.ndarray


def to_array(feature: Feature) -> np.ndarray:
    return feature if isinstance(feature, np.ndarray) else feature.read()


class RawArray(LazyArray):
    """Values stored at `offset` in their in-memory layout."""

    __slots__ = ("offset",)

    def __init__(
        self, source: ByteSource, offset: int, shape: tuple[int, ...], dtype: np.dtype
    ) -> None:
        source.check_range(offset, math.prod(shape) * dtype.itemsize)
        self.source = source
        self.offset = offset
        self.shape = shape
        self.dtype = dtype

    @property
    def size_on_disk(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def read_into(self, out: np.ndarray) -> None:
        self.source.read_into(out, self.offset)

    def slice_rows(self, start: int, stop: int) -> "RawArray":
        row_shape = self.shape[1:]
        offset = self.offset + start * math.prod(row_shape) * self.dtype.itemsize
        return RawArray(self.source, offset, (stop - start, *row_shape), self.dtype)


def to_lazy_array(values: np.ndarray) -> RawArray:
    """Copy `values` into an in-memory `LazyArray`, so that each read returns a new copy."""
    return RawArray(MemorySource("memory", values.tobytes()), 0, values.shape, values.dtype)
