"""Each utterance's length and size, read from its entry or from a manifest's shape arrays."""

import reprlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from chainer_compat.batching.batch_list import BatchableManifest
from chainer_compat.core.utterances import MAX_SHAPE_VALUES, parse_shape

MALFORMED_ENTRY_ERRORS = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)


class Stream(NamedTuple):
    """The location `entry[side][axis]`. `axis=None` selects the longest stream of `side`."""

    side: str
    axis: int | None
    optional: bool = False

    def __str__(self) -> str:
        return self.side if self.axis is None else f"{self.side}[{self.axis}]"


def make_streams(ikey: str, okey: str, iaxis: int = 0, oaxis: int = 0) -> tuple[Stream, Stream]:
    """Return the source and target streams for ESPnet's keys and axes."""
    return Stream(ikey, iaxis), Stream(okey, oaxis if oaxis >= 0 else None, optional=True)


class ShapeColumn(NamedTuple):
    """Each utterance's first dimension (`lengths`) and product of all dimensions (`sizes`)."""

    lengths: np.ndarray
    sizes: np.ndarray

    def is_within_limits(self) -> np.ndarray:
        lengths, sizes = self
        return (np.minimum(lengths, sizes) >= 0) & (np.maximum(lengths, sizes) <= MAX_SHAPE_VALUES)


def make_zero_column(row_count: int) -> ShapeColumn:
    return ShapeColumn(np.zeros(row_count, np.int64), np.zeros(row_count))


def make_entry_type_error(uttid: str, entry: Any) -> ValueError:
    return ValueError(f"utterance {uttid!r} is {reprlib.repr(entry)}, not a dict")


def read_shape(
    uttid: str, entry: Any, stream: Stream, all_dimensions: bool = True
) -> tuple[int, ...]:
    """Parse the shape of `stream` in `entry`, or only its length without `all_dimensions`."""
    if not isinstance(entry, Mapping):
        raise make_entry_type_error(uttid, entry)
    streams: Any = entry.get(stream.side)
    if stream.optional and not streams:
        return (0,)
    try:
        selected = streams if stream.axis is None else [streams[stream.axis]]
        shapes = [item["shape"] for item in selected]
    except MALFORMED_ENTRY_ERRORS:
        shapes = []
    if not shapes:
        raise ValueError(f'utterance {uttid!r} has no {stream} with a "shape"')
    longest: tuple[int, ...] = ()
    for shape in shapes:
        try:
            longest = max(longest, parse_shape(shape, first_only=not all_dimensions))
        except ValueError as error:
            raise ValueError(
                f"utterance {uttid!r} has the shape {reprlib.repr(shape)} in {stream}; {error}"
            ) from None
    return longest


def measure_manifest(manifest: BatchableManifest, stream: Stream) -> ShapeColumn | None:
    """Return the column of `stream` from the manifest's arrays, or None if a shape is irregular."""
    if (arrays := manifest.get_shapes(stream.side)) is None:
        return None
    counts, ranks, dims = arrays
    counts, ranks = counts.astype(np.int64), ranks.astype(np.int64)
    has_streams = counts > 0
    if not (stream.optional or has_streams.all()):
        return None
    counts = counts[has_streams]
    first_streams = np.cumsum(counts) - counts

    # A stream without a shape keeps the length -1, which is out of limits.
    lengths, sizes = np.full(len(ranks), -1), np.zeros(len(ranks))
    has_shape = ranks > 0
    first_dims = (np.cumsum(ranks) - ranks)[has_shape]
    lengths[has_shape] = dims[first_dims]
    with np.errstate(over="ignore", invalid="ignore"):
        sizes[has_shape] = np.multiply.reduceat(dims.astype(float), first_dims)

    if stream.axis is None:
        if not ShapeColumn(lengths, sizes).is_within_limits().all():
            return None
        stream_rows = np.repeat(np.arange(len(counts)), counts)
        selected = np.lexsort((sizes, lengths, stream_rows))[first_streams + counts - 1]
    elif (counts > stream.axis).all() and stream.axis >= 0:
        selected = first_streams + stream.axis
    else:
        return None
    column = make_zero_column(len(has_streams))
    column.lengths[has_streams], column.sizes[has_streams] = lengths[selected], sizes[selected]
    return column if column.is_within_limits().all() else None
