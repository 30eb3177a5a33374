"""Kaldi's compressed matrices.

After a header of (minimum, range, rows, columns), CM2 and CM3 hold 16- or 8-bit steps over that
range, row by row. CM holds four 16-bit quantiles for each column, then one byte for each value,
column by column, which interpolates between them.
"""

import functools
import struct
import sys
import threading

import numpy as np

from chainer_compat.formats.errors import CorpusError
from chainer_compat.formats.lazy_arrays import LazyArray, RawArray
from chainer_compat.formats.sources import ByteSource, check_entry_size

HEADER = struct.Struct("<ffii")
# The codes of a column's minimum, first quartile, third quartile and maximum.
QUANTILE_CODES = (0, 64, 192, 255)

_FLOAT32 = np.dtype(np.float32)
_FLOAT32_MAX = float(np.finfo(np.float32).max)
_UINT8, _UINT16 = np.dtype("u1"), np.dtype("<u2")
# Row q holds the weight of quantile q in the value of each byte.
_WEIGHTS = np.array([np.interp(range(256), QUANTILE_CODES, row) for row in np.eye(4)], np.float32)
# A tile's table and indices fit in the CPU cache, and its matrix product is too small for BLAS to
# start threads, which would compete with the other workers.
_TILE_ROWS, _TILE_COLUMNS = 512, 128


def locate_compressed(kind: bytes, source: ByteSource, offset: int, header: bytes) -> LazyArray:
    """Locate the `kind` (CM, CM2 or CM3) matrix whose data starts at `offset`, after `header`."""
    minimum, span, rows, columns = HEADER.unpack(header)
    if not (rows and columns):
        minimum = span = 0.0  # Kaldi leaves an empty matrix's minimum uninitialised.
    if rows < 0 or columns < 0 or not abs(minimum) + abs(span) <= _FLOAT32_MAX:
        raise CorpusError(
            f"corrupt header: {rows} x {columns} values from {minimum:g} over a range of {span:g}"
        )
    matrix: LazyArray
    if kind == b"CM":
        source.check_range(offset, (8 + rows) * columns)
        matrix = QuantileMatrix(source, offset, (rows, columns), minimum, span)
    else:
        dtype = _UINT16 if kind == b"CM2" else _UINT8
        matrix = UniformMatrix(RawArray(source, offset, (rows, columns), dtype), minimum, span)
    check_entry_size(rows * columns * _FLOAT32.itemsize)
    return matrix


class UniformMatrix(LazyArray):
    """A CM2 or CM3 matrix."""

    __slots__ = ("_minimum", "_span", "_steps")

    def __init__(self, steps: RawArray, minimum: float, span: float) -> None:
        self.source, self.shape, self.dtype = steps.source, steps.shape, _FLOAT32
        self._steps, self._minimum, self._span = steps, minimum, span

    @property
    def size_on_disk(self) -> int:
        return self._steps.size_on_disk

    def read_into(self, out: np.ndarray) -> None:
        out[...] = self._steps.read()
        out *= self._span / (256**self._steps.dtype.itemsize - 1)
        out += self._minimum

    def slice_rows(self, start: int, stop: int) -> "UniformMatrix":
        return UniformMatrix(self._steps.slice_rows(start, stop), self._minimum, self._span)


class QuantileMatrix(LazyArray):
    """The rows from `_first_row` onwards of a CM matrix with `_total_rows` rows."""

    __slots__ = ("_first_row", "_minimum", "_offset", "_span", "_total_rows")

    def __init__(
        self, source: ByteSource, offset: int, shape: tuple[int, ...], minimum: float, span: float
    ) -> None:
        self.source, self.shape, self.dtype = source, shape, _FLOAT32
        self._offset, self._minimum, self._span = offset, minimum, span
        self._first_row, self._total_rows = 0, shape[0]

    def slice_rows(self, start: int, stop: int) -> "QuantileMatrix":
        shape = stop - start, self.shape[1]
        sliced = QuantileMatrix(self.source, self._offset, shape, self._minimum, self._span)
        sliced._first_row, sliced._total_rows = self._first_row + start, self._total_rows
        return sliced

    @property
    def size_on_disk(self) -> int:
        return (8 + self._total_rows) * self.shape[1]

    def read_into(self, out: np.ndarray) -> None:
        columns = self.shape[1]
        data = self.source.read(self._offset, self.size_on_disk)
        if not out.size:
            return
        quantiles = np.ndarray((columns, 4), _UINT16, data).astype(_FLOAT32)
        quantiles *= self._span / 65535
        quantiles += self._minimum
        start = 8 * columns + self._first_row
        codes = np.ndarray(self.shape, _UINT8, data, start, (1, self._total_rows))
        if columns <= _TILE_COLUMNS:
            _decode_columns(quantiles, codes, out)
            return
        for left in range(0, columns, _TILE_COLUMNS):
            band = slice(left, left + _TILE_COLUMNS)
            _decode_columns(quantiles[band], codes[:, band], out[:, band])


def _decode_columns(quantiles: np.ndarray, codes: np.ndarray, out: np.ndarray) -> None:
    """Build a table of each column's 256 values, and write the values of `codes` to `out`."""
    table = quantiles.dot(_WEIGHTS)
    indices, low_bytes = _get_index_tile(len(table), threading.get_ident())
    # No index is out of bounds; "wrap" is merely the fastest mode.
    while len(codes) > _TILE_ROWS:
        low_bytes[:] = codes[:_TILE_ROWS]
        table.take(indices, None, out[:_TILE_ROWS], "wrap")
        codes, out = codes[_TILE_ROWS:], out[_TILE_ROWS:]
    low_bytes[: len(codes)] = codes
    table.take(indices[: len(codes)], None, out, "wrap")


@functools.lru_cache(maxsize=16)
def _get_index_tile(columns: int, thread: int) -> tuple[np.ndarray, np.ndarray]:
    """Return a per-`thread` index array into a (columns, 256) table, and a view of its low bytes.

    Writing codes to the low bytes transposes, widens and offsets them in a single pass.
    """
    indices = np.tile(np.arange(columns, dtype=np.intp) * 256, (_TILE_ROWS, 1))
    lowest = 0 if sys.byteorder == "little" else indices.itemsize - 1
    return indices, indices.view(np.uint8)[:, lowest :: indices.itemsize]
