"""A common interface to the inputs of batching: a dict, a list of items or a manifest."""

import functools
import math
import reprlib
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from chainer_compat.batching import shapes
from chainer_compat.batching.batch_list import BatchableManifest, BatchList
from chainer_compat.batching.plan import BatchPlan
from chainer_compat.batching.shapes import ShapeColumn, Stream
from chainer_compat.core.utterances import Batch, Utterance, parse_shape

ColumnPair = tuple[ShapeColumn, ShapeColumn]


class UtteranceTable:
    """The utterances of `data`, addressed by row index."""

    def __init__(self, data: Mapping[str, Any] | BatchableManifest | Sequence[Utterance]) -> None:
        self._data = data
        self._categories: list[Any] | None = None
        self._manifest = data if isinstance(data, BatchableManifest) else None
        if self._manifest is None:
            items: Any = data.items() if isinstance(data, Mapping) else data
            self._items = np.fromiter(items, "O", len(data))

    def __len__(self) -> int:
        return len(self._data)

    def get_item(self, row: int) -> Utterance:
        return self._items[row] if self._manifest is None else self._manifest.get_items([row])[0]

    def measure_streams(
        self, first: Stream, second: Stream, with_sizes: bool = False
    ) -> ColumnPair:
        """Measure two streams of every utterance; a ValueError names an entry that is invalid."""
        if self._manifest is not None:
            first_column = shapes.measure_manifest(self._manifest, first)
            second_column = shapes.measure_manifest(self._manifest, second)
            if first_column and second_column:
                return first_column, second_column
        return self._measure_entries((first, second), with_sizes)

    def _measure_entries(self, streams: tuple[Stream, Stream], with_sizes: bool) -> ColumnPair:
        """Return a column for each of the two `streams`, and record each entry's category.

        Memory access to the entries dominates the cost, so a single loop reads all fields. Entries
        with a missing or invalid shape are passed to `read_shape` afterwards.
        """
        first, second = (shapes.make_zero_column(len(self)) for _ in streams)
        # Assignment to a memoryview is fast, and raises for a value that is not a number.
        views: list[Any] = [array.data for array in (*first, *second)]
        first_lengths, first_sizes, second_lengths, second_sizes = views
        (first_side, first_axis, _), (second_side, second_axis, _) = streams
        categories = [None] * len(self)
        parse = functools.partial(parse_shape, first_only=not with_sizes)
        has_integer_shapes = True
        for row, entry in enumerate(self._iter_entries()):
            try:
                categories[row] = entry.get("category")
                first_shape = entry[first_side][first_axis]["shape"]
                if second_axis is not None:
                    second_shape = entry[second_side][second_axis]["shape"]
                elif has_integer_shapes:
                    second_shape = max([item["shape"] for item in entry[second_side]])
                else:
                    second_shape = max([parse(item["shape"]) for item in entry[second_side]])
                if not has_integer_shapes:
                    first_shape, second_shape = parse(first_shape), parse(second_shape)
                first_lengths[row] = first_shape[0]
                second_lengths[row] = second_shape[0]
                if with_sizes:
                    # Starting from a float makes a size such as "80" raise; 1 * "80" would not.
                    first_sizes[row] = math.prod(first_shape, start=1.0)
                    second_sizes[row] = math.prod(second_shape, start=1.0)
            except shapes.MALFORMED_ENTRY_ERRORS:
                first_lengths[row] = -1
                has_integer_shapes = False

        for row in np.flatnonzero(~(first.is_within_limits() & second.is_within_limits())).tolist():
            uttid, entry = self.get_item(row)
            for stream, (lengths, sizes) in zip(streams, (first, second), strict=True):
                shape = shapes.read_shape(uttid, entry, stream, all_dimensions=with_sizes)
                lengths[row], sizes[row] = shape[0], math.prod(shape)
        self._categories = categories
        return first, second

    def group_by_category(self) -> dict[Hashable, np.ndarray]:
        """Return the rows of each category, in order of first appearance."""
        categories = self._categories or (self._manifest and self._manifest.get_categories())
        categories = categories or list(self._iter_categories())
        if categories and categories.count(None) == len(categories):
            return {None: np.arange(len(categories))}
        groups: dict[Hashable, list[int]] = {}
        try:
            for row, category in enumerate(categories):
                groups.setdefault(category, []).append(row)
        except TypeError:
            raise ValueError(
                f"utterance {self.get_item(row)[0]!r} has the category {reprlib.repr(category)}; "
                "expected a string or a number"
            ) from None
        return {category: np.array(rows) for category, rows in groups.items()}

    def make_batches(self, plan: BatchPlan) -> Sequence[Batch]:
        """Return the batches of `plan`: lists of the caller's own entries, or a `BatchList`."""
        if self._manifest is not None:
            compact_arrays = (part.astype(np.min_scalar_type(part.max(initial=0))) for part in plan)
            return BatchList(self._manifest, BatchPlan(*compact_arrays))
        items = self._items[plan.rows]
        return [items[start:end].tolist() for start, end in pairwise(plan.bounds.tolist())]

    def _iter_entries(self) -> Iterable[Any]:
        if self._manifest is not None:
            return (entry for _, entry in self._manifest.scan_items())
        if isinstance(self._data, Mapping):
            return self._data.values()
        return (entry for _, entry in self._items)

    def _iter_categories(self) -> Iterator[Any]:
        for row, entry in enumerate(self._iter_entries()):
            try:
                yield entry.get("category")
            except AttributeError:
                raise shapes.make_entry_type_error(self.get_item(row)[0], entry) from None
