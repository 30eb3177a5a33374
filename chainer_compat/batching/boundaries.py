"""Functions that split a sequence of rows into consecutive, nonempty batches, in linear time.

Each returns `bounds`, from 0 to the row count: batch `k` is rows `bounds[k]:bounds[k + 1]`.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike


class Caps(NamedTuple):
    """The maximum padded size of a batch's sources, of its targets, and of both together."""

    source: float = math.inf
    target: float = math.inf
    both: float = math.inf


def cut_runs(sizes: ArrayLike) -> np.ndarray:
    """Return bounds such that the batch that starts at row `i` has `sizes[i]` rows.

    A size below 1 counts as 1. The last batch holds the remaining rows.
    """
    sizes = np.asarray(sizes)
    row_count = len(sizes)
    run_lengths = np.clip(sizes, 1, None).clip(None, row_count).astype(np.int64).data
    starts = []
    start = 0
    while start < row_count:
        starts.append(start)
        start += run_lengths[start]
    return np.array([*starts, row_count], np.int64)


def cut_padded(
    sources: np.ndarray, targets: np.ndarray, caps: Caps, min_size: int = 1
) -> np.ndarray:
    """Fill each batch until one more row would make its padded size exceed one of `caps`.

    `sources` and `targets` hold each row's sizes, and each is padded to its maximum in the batch.
    All batches but the last have at least `min_size` rows, even if they then exceed a cap.
    """
    source_cap, target_cap, joint_cap = caps
    starts = [0] if len(sources) else []
    batch_size = longest_source = longest_target = 0
    for row, (source, target) in enumerate(zip(sources.tolist(), targets.tolist(), strict=True)):
        batch_size += 1
        if source > longest_source:
            longest_source = source
        if target > longest_target:
            longest_target = target
        if batch_size > min_size and (
            batch_size * (longest_source + longest_target) > joint_cap
            or batch_size * longest_source > source_cap
            or batch_size * longest_target > target_cap
        ):
            starts.append(row)
            batch_size, longest_source, longest_target = 1, source, target
    return np.array([*starts, len(sources)], np.int64)


def cut_legacy_bins(
    sources: np.ndarray, targets: np.ndarray, cap: float, min_size: int = 1
) -> np.ndarray:
    """Split as `cut_padded` does, but use the last source's size for the maximum, like ESPnet."""
    source_sizes, target_sizes = sources.tolist(), targets.tolist()
    row_count = len(source_sizes)
    starts = []
    start = 0
    while start < row_count:
        starts.append(start)
        batch_size = cost = longest_target = 0
        for row in range(start, row_count):
            if target_sizes[row] > longest_target:
                longest_target = target_sizes[row]
            cost = (longest_target + source_sizes[row]) * (batch_size + 1)
            if cost <= cap:
                batch_size += 1
            if cost >= cap:
                break
        start += max(batch_size, min_size)
    return np.array([*starts, row_count], np.int64)
