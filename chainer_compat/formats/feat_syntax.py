"""The syntax of a manifest's `feat` strings."""

import os
import re

from chainer_compat.formats.errors import EntryError, InvalidRangeError
from chainer_compat.formats.lazy_arrays import Feature, LazyArray, to_array

_RANGE = re.compile(r"\[([-0-9:, ]*)\]\Z")
_SPAN = re.compile(r"([0-9]{1,18})(?::([0-9]{1,18})(?::([1-9][0-9]{0,17}))?)?")
MAX_FEAT_LENGTH = 1 << 16
# Kaldi lets a range end this many rows past the matrix, since segment times overestimate frames.
_ROW_TOLERANCE = 3


def parse_command(name: str) -> str | None:
    """Return the command in `command |` or kaldiio's `| command`; None if `name` is a path."""
    name = name.strip()
    return name.strip("|") if "|" in (name[:1], name[-1:]) else None


def split_kaldi(feat: str) -> tuple[str, int, str | None]:
    """Split a `feat` of the form `path[:offset][[range]]` into those three parts."""
    feat = feat.strip()
    spans = None
    if feat[-1:] == "]" and (match := _RANGE.search(feat)):
        feat, spans = feat[: match.start()], match[1]
    path, _, offset = feat.rpartition(":")
    if path and offset.isdecimal():
        return path, int(offset), spans
    return feat, 0, spans


def split_key(feat: str) -> tuple[str, str]:
    """Split `path:key`. Both may contain colons, so take the shortest `path` that is a file."""
    path, colon, key = feat.partition(":")
    if not colon:
        raise EntryError("expected PATH:KEY")
    while ":" in key and not os.path.isfile(path):
        segment, _, key = key.partition(":")
        path = f"{path}:{segment}"
    return path, key


def apply_range(feature: Feature, spans: str) -> Feature:
    """Slice `feature` by the inclusive Kaldi range `first:last` or `first:last,first:last`."""
    parts = spans.replace(" ", "").split(",")
    if len(parts) > len(shape := feature.shape):
        raise InvalidRangeError(f"the range [{spans}] has more dimensions than the shape {shape}")
    rows = _parse_span(parts[0], shape[0], _ROW_TOLERANCE)
    column_slices = list(map(_parse_span, parts[1:], shape[1:]))
    if isinstance(feature, LazyArray):
        feature = feature.slice_rows(rows.start, rows.stop)
        if not column_slices and rows.step == 1:
            return feature
        rows = slice(None, None, rows.step)
    return to_array(feature)[rows, *column_slices].copy()


def _parse_span(span: str, size: int, tolerance: int = 0) -> slice:
    if span in ("", ":"):
        return slice(0, size, 1)
    match = _SPAN.fullmatch(span)
    if not match:
        raise InvalidRangeError(f"expected FIRST:LAST in the range, not {span!r}")
    first, last = int(match[1]), int(match[2] or match[1])
    if first > last:
        raise InvalidRangeError(f"the range {span} has FIRST greater than LAST")
    if first > size or last >= size + tolerance:
        raise InvalidRangeError(f"the range {span} is out of bounds: the last index is {size - 1}")
    return slice(first, min(last + 1, size), int(match[3] or 1))
