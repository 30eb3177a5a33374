"""A list of batches as two flat arrays, with ESPnet's rules for undersized batches."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class BatchPlan(NamedTuple):
    """Batch `k` holds the utterances with the indices `rows[bounds[k]:bounds[k + 1]]`."""

    rows: np.ndarray
    bounds: np.ndarray

    @classmethod
    def concatenate(cls, plans: Sequence["BatchPlan"]) -> "BatchPlan":
        if len(plans) == 1:
            return plans[0]
        empty = np.empty(0, np.int64)
        rows = np.concatenate([empty, *(plan.rows for plan in plans)])
        return cls(rows, _compute_bounds(np.concatenate([empty, *(plan.sizes for plan in plans)])))

    @property
    def sizes(self) -> np.ndarray:
        return np.diff(self.bounds).astype(np.int64)

    def get_rows(self, index: int | np.integer) -> np.ndarray:
        return self.rows[self.bounds[index] : self.bounds[index + 1]]

    def compute_padded_sizes(self, values: np.ndarray, reduce: np.ufunc = np.maximum) -> np.ndarray:
        """Return each batch's size times the maximum (`reduce`) of its utterances' `values`."""
        return self.sizes * reduce.reduceat(values[self.rows], self.bounds[:-1], dtype=float)

    def take_first(self, count: int) -> "BatchPlan":
        """Return the first `count` batches, or all batches if `count` is not positive."""
        if count <= 0:
            return self
        bounds = self.bounds[: count + 1]
        return BatchPlan(self.rows[: bounds[-1]], bounds)

    def reverse_each_batch(self) -> "BatchPlan":
        index_sums = np.repeat(self.bounds[:-1] + self.bounds[1:] - 1, self.sizes)
        return BatchPlan(self.rows[index_sums - np.arange(len(self.rows))], self.bounds)

    def fill_last_batch(self, min_size: int, shortest_first: bool) -> "BatchPlan":
        """Extend the last batch to `min_size` by repeating random earlier utterances."""
        plan = self.reverse_each_batch() if shortest_first else self
        start, end = self.bounds[-2:].tolist()
        if end - start >= min_size:
            return plan
        # The draw matches ESPnet's, so that a seeded recipe gets the same batches.
        repeats = self.rows[np.random.randint(0, start, start + min_size - end)]
        rows = np.append(plan.rows, repeats[::-1] if shortest_first else repeats)
        return BatchPlan(rows, np.append(self.bounds[:-1], len(rows)))

    def rebalance_batches(self, min_size: int, shortest_first: bool) -> "BatchPlan":
        """Extend each batch below `min_size` with utterances from the front of the previous batch.

        The previous batch may then take from its own predecessor. Read from the last batch to the
        first, the utterances keep their order and only the bounds move, so one pass suffices.
        """
        plan = self.reverse_each_batch() if shortest_first else self
        sizes = self.sizes
        if sizes.min() >= min_size:
            return plan
        reversed_rows = plan.reverse_each_batch().rows
        bounds = _compute_bounds(_rebalance_sizes(sizes.tolist(), min_size))
        return BatchPlan(reversed_rows, bounds).reverse_each_batch()


def _compute_bounds(sizes: Sequence[int] | np.ndarray) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(sizes)])


def _rebalance_sizes(sizes: list[int], min_size: int) -> list[int]:
    """Raise each of `sizes` to `min_size`, taking from the nearest earlier sizes above it."""
    first = 0
    donors: list[int] = []
    for batch, size in enumerate(sizes):
        if size >= min_size:
            donors.append(batch)
            continue
        deficit = min_size - size
        sizes[batch] = min_size
        while deficit and donors:
            moved = min(deficit, sizes[donors[-1]] - min_size)
            sizes[donors[-1]] -= moved
            deficit -= moved
            if deficit:
                donors.pop()
        if deficit:
            # No batch has a surplus, so the rest of the first batch is merged into the second.
            first += 1
            sizes[first] += min_size - deficit
            donors.append(first)
    return sizes[first:]
