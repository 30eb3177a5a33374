"""Determining which `legacy_budget` the run that wrote a snapshot had.

Snapshots of format versions 1 and 2 do not record it, but their iterator states have the number of
batches and, in most cases, a digest of them.
"""

import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from chainer_compat.training.resume.migration import get_recorded_budget, matches_saved_digest
from chainer_compat.training.snapshot.reader import Snapshot
from chainer_compat.training.snapshot.schema import ITERATION_KEY, MAIN_ITERATOR_GROUP

# Takes `legacy_budget`, and returns the batches of one dataset.
BatchFactory = Callable[[bool], Sequence[Any]]


def infer_legacy_budget(snapshot: Snapshot, factories: Sequence[BatchFactory]) -> bool | None:
    """Return the recorded `legacy_budget`, or else the one whose batches match `snapshot` better.

    Return None if both match equally well.
    """
    if (recorded := get_recorded_budget(snapshot)) is not None:
        return recorded
    legacy_score, other_score = (_score_budget(snapshot, factories, b) for b in (True, False))
    return None if legacy_score == other_score else legacy_score > other_score


def try_make_batches(factory: BatchFactory, legacy_budget: bool) -> Sequence[Any]:
    """Call `factory` without its warnings. Return no batches if it rejects the data."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return factory(legacy_budget)
    except ValueError:
        return []


def _score_budget(
    snapshot: Snapshot, factories: Sequence[BatchFactory], legacy_budget: bool
) -> int:
    """Count the saved batch counts and digests that the batches of `legacy_budget` match."""
    batch_lists = [batches for f in factories if (batches := try_make_batches(f, legacy_budget))]
    suffix = "/current_position"
    paths = [key.removesuffix(suffix) for key in snapshot.state if key.endswith(suffix)]
    return sum(
        max((_score_batches(snapshot, path, batches) for batches in batch_lists), default=0)
        for path in paths
    )


def _score_batches(snapshot: Snapshot, path: str, batches: Sequence[Any]) -> int:
    state = snapshot.get_group(path)
    if "data_size" not in state:
        return path == MAIN_ITERATOR_GROUP and _matches_progress(snapshot, len(batches))
    if state["data_size"] != len(batches):
        return 0
    return 1 + matches_saved_digest(snapshot, state, batches)


def _matches_progress(snapshot: Snapshot, batch_count: int) -> bool:
    """Check `batch_count` against the counters of Chainer's or a checkout's own iterator."""
    epoch = snapshot.get(f"{MAIN_ITERATOR_GROUP}/epoch", 0)
    position = snapshot.get(f"{MAIN_ITERATOR_GROUP}/current_position")
    if (previous := snapshot.get(f"{MAIN_ITERATOR_GROUP}/previous_epoch_detail")) is not None:
        order = snapshot.state.get(f"{MAIN_ITERATOR_GROUP}/order")
        if order is not None and order.ndim:
            return len(order) == batch_count
        return math.isclose(previous, epoch + (position - 1) / batch_count)
    if position:
        details = [snapshot.get(k) for k in snapshot.state if k.endswith("/previous_epoch_detail")]
        return epoch + position / batch_count in details
    updates_per_epoch = math.ceil(batch_count / max(snapshot.metadata.accum_grad, 1))
    return snapshot.get(ITERATION_KEY) == epoch * updates_per_epoch
