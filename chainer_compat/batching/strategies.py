"""ESPnet's batching strategies: shuffled, by sequence count, by bins and by frames."""

import math
import random
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from chainer_compat.batching.boundaries import Caps, cut_legacy_bins, cut_padded, cut_runs
from chainer_compat.batching.plan import BatchPlan
from chainer_compat.batching.shapes import ShapeColumn, Stream, read_shape
from chainer_compat.batching.utterances import UtteranceTable
from chainer_compat.core.utterances import Batch, Utterance


@dataclass
class Batcher:
    """Batches `data` by the lengths of its source and target `streams`, with a method per strategy.

    With `by_category`, each category is batched separately. With `sort_stream`, the rows are first
    sorted by that stream's length. The other arguments are those of `make_batchset`.
    """

    data: Mapping[str, Any] | Sequence[Utterance]
    streams: tuple[Stream, Stream]
    min_batch_size: int
    shortest_first: bool
    num_batches: int = 0
    by_category: bool = False
    sort_stream: Stream | None = None

    def __post_init__(self) -> None:
        self._utterances = UtteranceTable(self.data)
        self._min_size = max(self.min_batch_size, 1)
        self._columns: dict[Stream, ShapeColumn] = {}

    def batch_shuffled(self, batch_size: int) -> Sequence[Batch]:
        _require_positive("batch_size", batch_size)

        def split_rows(rows: np.ndarray) -> BatchPlan:
            # The draws match ESPnet's, so that a seeded recipe gets the same batches.
            rows = rows[random.sample(range(len(rows)), len(rows))]
            bounds = cut_runs(np.full(len(rows), max(batch_size, self._min_size)))
            return BatchPlan(rows, bounds).fill_last_batch(self._min_size, self.shortest_first)

        return self._utterances.make_batches(self._make_plan(split_rows))

    def batch_by_sequences(
        self, batch_size: int, max_length_in: float, max_length_out: float
    ) -> Sequence[Batch]:
        _require_positive("batch_size", batch_size)
        if not (abs(max_length_in) > 0 and abs(max_length_out) > 0):
            raise ValueError(f"{max_length_in=} and {max_length_out=} must not be 0 or NaN")
        source, target = self._measure_streams()
        excess = np.maximum(source.lengths / max_length_in, target.lengths / max_length_out)
        sizes = np.maximum(batch_size / (1 + np.floor(np.maximum(excess, 0))), self._min_size)

        def split_rows(rows: np.ndarray) -> BatchPlan:
            plan = BatchPlan(rows, cut_runs(sizes[rows]))
            return plan.fill_last_batch(self._min_size, self.shortest_first)

        return self._utterances.make_batches(self._make_plan(split_rows))

    def batch_by_bins(self, batch_bins: int, legacy_budget: bool) -> Sequence[Batch]:
        _require_positive("batch_bins", batch_bins)
        caps = Caps(both=batch_bins)
        columns = self._measure_streams(with_sizes=True)
        sources, targets = (column.sizes for column in columns)

        def split_rows(rows: np.ndarray) -> BatchPlan:
            if legacy_budget:
                # ESPnet multiplies every length by the second dimension of the first utterance.
                first_item = self._utterances.get_item(rows[0])
                for stream, (lengths, sizes) in zip(self.streams, columns, strict=True):
                    width = math.prod(read_shape(*first_item, stream)[1:2])
                    sizes[rows] = lengths[rows] * float(width)
                bounds = cut_legacy_bins(sources[rows], targets[rows], batch_bins, self._min_size)
            else:
                bounds = cut_padded(sources[rows], targets[rows], caps, self._min_size)
            return BatchPlan(rows, bounds).rebalance_batches(self._min_size, self.shortest_first)

        plan = self._make_plan(split_rows)
        # ESPnet's estimate may use any source of a batch, so warn only if the smallest is too big.
        reduction = np.minimum if legacy_budget else np.maximum
        bins = plan.compute_padded_sizes(sources, reduction) + plan.compute_padded_sizes(targets)
        self._warn_if_over_caps(plan, [("batch_bins", bins, batch_bins)], sources + targets)
        return self._utterances.make_batches(plan)

    def batch_by_frames(self, *frame_caps: int, legacy_budget: bool) -> Sequence[Batch]:
        """Batch within `frame_caps` on the source, the target and their sum; 0 means no cap."""
        if min(frame_caps) < 0 or max(frame_caps) == 0:
            raise ValueError(f"one batch_frames_* must be positive and none negative: {frame_caps}")
        caps = Caps(*(cap or math.inf for cap in frame_caps))
        sources, targets = (column.lengths for column in self._measure_streams())
        for name, frames, cap in _pair_with_frame_caps(sources, targets, caps):
            if oversized_count := np.count_nonzero(frames > cap):
                uttid = self._utterances.get_item(int(frames.argmax()))[0]
                raise ValueError(
                    f"utterance {uttid!r} has {frames.max()} frames, more than {name} ({cap}): "
                    f"raise the cap, or remove the {oversized_count} utterance(s) above it"
                )

        def split_rows(rows: np.ndarray) -> BatchPlan:
            bounds = cut_padded(sources[rows], targets[rows], caps)
            if bounds[1] < self._min_size:
                # An undersized first batch has no predecessor to take from; ESPnet drops it.
                if legacy_budget and (is_full := np.diff(bounds) >= self._min_size).any():
                    first = is_full.argmax()
                    self._warn_of_dropped_rows(rows[: bounds[first]])
                    rows, bounds = rows[bounds[first] :], bounds[first:] - bounds[first]
                else:
                    bounds = cut_padded(sources[rows], targets[rows], caps, self._min_size)
            return BatchPlan(rows, bounds).rebalance_batches(self._min_size, self.shortest_first)

        plan = self._make_plan(split_rows)
        padded = plan.compute_padded_sizes(sources), plan.compute_padded_sizes(targets)
        self._warn_if_over_caps(plan, _pair_with_frame_caps(*padded, caps), sources + targets)
        return self._utterances.make_batches(plan)

    def _measure_streams(self, with_sizes: bool = False) -> tuple[ShapeColumn, ShapeColumn]:
        columns = self._utterances.measure_streams(*self.streams, with_sizes)
        self._columns = dict(zip(self.streams, columns, strict=True))
        return columns

    def _make_plan(self, split_rows: Callable[[np.ndarray], BatchPlan]) -> BatchPlan:
        table = self._utterances
        groups = table.group_by_category() if self.by_category else {None: np.arange(len(table))}
        sort_keys = self._compute_sort_keys(self.sort_stream) if self.sort_stream else None
        plans = []
        for category, rows in groups.items():
            if sort_keys is not None:
                rows = rows[sort_keys[rows].argsort(kind="stable")]
            self._check_group_size(category, rows)
            plans.append(split_rows(rows))
        return BatchPlan.concatenate(plans).take_first(self.num_batches)

    def _compute_sort_keys(self, stream: Stream) -> np.ndarray:
        column = self._columns.get(stream) or self._utterances.measure_streams(stream, stream)[0]
        longest = column.lengths.max(initial=0)
        keys = column.lengths if self.shortest_first else longest - column.lengths
        return keys.astype(np.min_scalar_type(longest))  # NumPy sorts small types in linear time.

    def _check_group_size(self, category: object, rows: np.ndarray) -> None:
        if len(rows) < self._min_size:
            subject = "the data" if category is None else f"category {category!r}"
            if category is None and len(rows) < len(self._utterances):
                subject = "the group without a category"
            example = f", such as {self._utterances.get_item(rows[0])[0]!r}" if len(rows) else ""
            raise ValueError(
                f"{subject} has {len(rows)} utterance(s){example}: "
                f"fewer than min_batch_size ({self._min_size})"
            )

    def _warn_of_dropped_rows(self, rows: np.ndarray) -> None:
        warnings.warn(
            f"{len(rows)} utterance(s), such as {self._utterances.get_item(rows[0])[0]!r}, are "
            f"dropped as in ESPnet: their batches are smaller than min_batch_size "
            f"({self._min_size}). Raise the frame caps, or pass --no-legacy-budget",
            stacklevel=6,
        )

    def _warn_if_over_caps(
        self, plan: BatchPlan, budgets: list[tuple[str, np.ndarray, float]], row_sizes: np.ndarray
    ) -> None:
        """Warn once for all `budgets`, each a cap's name, the batches' sizes and the cap."""
        messages = []
        for name, sizes, cap in budgets:
            if over_count := np.count_nonzero(sizes > cap):
                rows = plan.get_rows(sizes.argmax())
                uttid = self._utterances.get_item(rows[row_sizes[rows].argmax()])[0]
                messages.append(
                    f"{over_count} batch(es) exceed {name} ({cap}), "
                    f"the largest with {sizes.max():.0f} (it holds {uttid!r})"
                )
        if messages:
            cause = "an utterance is too large on its own"
            if self._min_size > 1:
                cause = f"they cannot be split with min_batch_size={self._min_size}"
            warnings.warn(f"{'; '.join(messages)}: {cause}", stacklevel=4)


def _pair_with_frame_caps(
    sources: np.ndarray, targets: np.ndarray, caps: Caps
) -> list[tuple[str, np.ndarray, float]]:
    names = "batch_frames_in", "batch_frames_out", "batch_frames_inout"
    return list(zip(names, (sources, targets, sources + targets), caps, strict=True))


def _require_positive(name: str, value: float) -> None:
    if not value > 0:
        raise ValueError(f"{name} must be positive, not {value}")
