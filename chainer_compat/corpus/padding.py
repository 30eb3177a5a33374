"""Pads arrays of different lengths into one array."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from chainer_compat.core.batch_memory import allocate_batch_array
from chainer_compat.formats.errors import CorpusError

Shape = tuple[int, ...]


class PaddedRows(list[np.ndarray]):
    """Views of the rows of one zero-padded array, `padded`, so that padding copies nothing.

    The rows have the given `shapes` and are uninitialised. `names` identifies them in errors.
    """

    def __init__(self, shapes: list[Shape], names: Sequence[object]) -> None:
        lengths = [shape[0] for shape in shapes]
        frame_shape = _get_frame_shape(shapes, names)
        self.padded = allocate_batch_array((len(shapes), max(lengths), *frame_shape), np.float32)
        for row, length in zip(self.padded, lengths, strict=True):
            row[length:] = 0
            self.append(row[:length])


def _get_frame_shape(shapes: list[Shape], names: Sequence[object]) -> Shape:
    """Return the `shape[1:]` that all nonempty `shapes` have, or raise `CorpusError`."""
    longest = max(shapes)
    if len({shape[1:] for shape in shapes if shape[0]}) > 1:
        mismatched = next(shape for shape in shapes if shape[0] and shape[1:] != longest[1:])
        raise CorpusError(
            f"utterance {names[shapes.index(mismatched)]}: shape {mismatched} cannot be padded to "
            f"{longest}, the shape of utterance {names[shapes.index(longest)]}"
        )
    return longest[1:]


def pad_features(features: Sequence[np.ndarray]) -> np.ndarray:
    """Return `features` as a zero-padded float32 array of shape (batch, frames, ...)."""
    if isinstance(features, PaddedRows):
        return features.padded
    rows = PaddedRows([feature.shape for feature in features], range(len(features)))
    for row, feature in zip(rows, features, strict=True):
        if len(row):
            row[...] = feature
    return rows.padded


def pad_tokens(texts: Sequence[Any], pad_value: int) -> np.ndarray:
    """Return `texts` as an int64 array of shape (batch, tokens, ...), padded with `pad_value`."""
    lengths = get_lengths(texts)
    values = np.concatenate(texts)
    padded = allocate_batch_array((len(texts), lengths.max(), *values.shape[1:]), np.int64)
    padded.fill(pad_value)
    padded[np.arange(padded.shape[1]) < lengths[:, None]] = values
    return padded


def get_lengths(arrays: Sequence[Any]) -> np.ndarray:
    return np.array(list(map(len, arrays)), np.int64)
