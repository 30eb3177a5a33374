"""Loads a batch's inputs or outputs as columns: one list of values for each name."""

from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from chainer_compat.core.batch_memory import allocate_arrays
from chainer_compat.core.utterances import parse_shape
from chainer_compat.corpus.padding import PaddedRows
from chainer_compat.formats.errors import READ_ERRORS, CorpusError, EntryError, add_error_context
from chainer_compat.formats.lazy_arrays import Feature, LazyArray

Batch = Sequence[tuple[str, Mapping[str, Any]]]
# For each named input or output, such as "input1", one value per utterance.
Columns = dict[str, Any]
FetchFunction = Callable[[str, str], Feature]

_FLOAT32 = np.dtype(np.float32)
_INT64_MAX = np.iinfo(np.int64).max


def load_columns(
    batch: Batch, side: str, fetch: FetchFunction, only_index: int | None = None
) -> Columns:
    """Return the columns of `side`, which is "input" or "output", calling `fetch` for features.

    If `only_index` is given and there are several columns, the other columns are filled with None.
    """
    items: dict[str, list[Any]] = {}
    for count, (uttid, entry) in enumerate(batch, 1):
        try:
            for item in entry[side]:
                items.setdefault(item["name"], []).append(item)
        except (KeyError, TypeError):
            raise EntryError(f"utterance {uttid}: {side!r} must be a list of named items") from None
        for column in items.values():
            if len(column) != count:
                raise EntryError(
                    f"utterance {uttid}: {side} names must be unique, and equal to those "
                    f"of utterance {batch[0][0]}"
                )
    return {
        name: _load_column(batch, column, side, fetch)
        if only_index in (None, index) or len(items) == 1
        else [None] * len(batch)
        for index, (name, column) in enumerate(items.items())
    }


def _load_column(batch: Batch, items: list[Any], side: str, fetch: FetchFunction) -> list[Any]:
    is_output = side == "output"
    if is_output and (texts := _parse_token_batch([item.get("tokenid") for item in items])):
        return texts
    values: list[Any] = []
    try:
        for item in items:
            if is_output and "tokenid" in item:
                values.append(parse_tokens(item["tokenid"]))
            else:
                values.append(fetch(item.get("feat"), item.get("filetype", "mat")))
    except CorpusError as error:
        raise add_error_context(error, f"utterance {batch[len(values)][0]}") from error.__cause__
    return values


def read_column(features: list[Feature], uttids: list[str], padded: bool) -> list[np.ndarray]:
    """Read `features` into new arrays, which are the rows of one padded array if `padded`."""
    arrays: list[np.ndarray]
    shapes, dtypes = [x.shape for x in features], {x.dtype for x in features}
    if padded and dtypes == {_FLOAT32}:
        arrays = PaddedRows(shapes, uttids)
    elif len(dtypes) == 1:
        arrays = allocate_arrays(shapes, *dtypes)
    else:
        arrays = [np.empty(x.shape, x.dtype) if isinstance(x, LazyArray) else x for x in features]
    last_rows = {}
    try:
        for row, (feature, array) in enumerate(zip(features, arrays, strict=True)):
            if not len(array):
                continue
            if isinstance(feature, np.ndarray):
                if feature is not array:
                    array[...] = feature
            else:
                feature.read_into(array)
                last_rows[feature.source] = row
        for source, row in last_rows.items():  # noqa: B007
            source.check_unchanged()
    except READ_ERRORS as error:
        failed_feature = features[row]
        file = f": {failed_feature.source.name}" if isinstance(failed_feature, LazyArray) else ""
        raise add_error_context(error, f"utterance {uttids[row]}{file}") from error
    return arrays


def parse_declared_shape(item: Mapping[str, Any]) -> list[int] | None:
    """Return the manifest's "shape" for an input or output `item`, or None if it has none."""
    shape = item.get("shape")
    try:
        return None if shape is None else list(parse_shape(shape))
    except ValueError as error:
        raise EntryError(f"the shape is {shape!r:.80}; {error}") from None


def parse_tokens(text: str) -> np.ndarray:
    try:
        return np.array([int(token) for token in text.split()], np.int64)
    except (AttributeError, OverflowError, ValueError):
        raise EntryError(f"tokenid must be a string of integers, not {text!r:.80}") from None


def _parse_token_batch(texts: list[str]) -> list[np.ndarray] | None:
    """Parse all `texts` in one call. Return None unless each is digits between single spaces."""
    try:
        joined = " ".join(texts).encode()
    except (TypeError, UnicodeError):
        return None
    if not joined[:1].isdigit() or joined.translate(None, b"0123456789 "):
        return None
    tokens = np.fromstring(joined, np.int64, sep=" ")
    bounds = [0, *accumulate([text.count(" ") + 1 for text in texts])]
    # An extra space makes `bounds` too large, and NumPy clips integers that overflow.
    if bounds[-1] != len(tokens) or tokens.max() == _INT64_MAX:
        return None
    return [tokens[start:stop] for start, stop in pairwise(bounds)]
