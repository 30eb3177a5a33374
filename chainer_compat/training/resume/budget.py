"""Keeping a resumed run on the batch budget that it started with.

`make_batchset` counts bins and frames either as ESPnet does (`legacy_budget=True`) or as they are
once padded. A recipe makes its batches before it resumes. So `make_batches` reads the
snapshot that the recipe's arguments name, and `restore_budget` corrects the batches in place if
the recipe then resumes from another.
"""

import logging
from collections import deque
from collections.abc import Callable, Iterator, Mapping, MutableSequence, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

from chainer_compat.core.protocols import SupportsCheckState
from chainer_compat.training.resume.budget_inference import (
    BatchFactory,
    infer_legacy_budget,
    try_make_batches,
)
from chainer_compat.training.snapshot.reader import Snapshot
from chainer_compat.training.state.batch_budget import get_legacy_budget, set_legacy_budget

logger = logging.getLogger(__name__)

_FLAGS = {True: "--legacy-budget", False: "--no-legacy-budget"}
_KEPT_BUDGET = "This run keeps the batches that it began with, those of --no-legacy-budget."
_ASSUMED_BUDGET = (
    "This run continues with --no-legacy-budget, the default of the release that wrote its "
    "snapshot. If it began with --legacy-budget, pass that flag: the snapshot does not record it."
)


@dataclass
class _BatchRecord:
    """The batches that `factory` returned for `legacy_budget`, which the recipe now references."""

    batches: Sequence[Any]
    factory: BatchFactory
    legacy_budget: bool

    def differs_under(self, legacy_budget: bool) -> bool:
        return legacy_budget != self.legacy_budget and (
            try_make_batches(self.factory, True) != try_make_batches(self.factory, False)
        )


@dataclass
class _ProcessState:
    # Whether the user has set `legacy_budget`, and whether a resume has.
    is_explicit: bool = False
    is_resumed: bool = False
    pending_warning: str = ""
    # Bounded, since a recipe may make new batches for each epoch.
    records: deque[_BatchRecord] = field(default_factory=lambda: deque(maxlen=8))


_state = _ProcessState()


def make_batches(
    factory: BatchFactory, legacy_budget: bool | None, find_snapshot: Callable[[], Snapshot | None]
) -> Sequence[Any]:
    """Call `factory` with this run's budget, and record the result for `restore_budget`.

    Args:
        factory: Takes `legacy_budget`, and returns the batches of one dataset.
        legacy_budget: The user's choice. None takes that of the resumed run, or else ESPnet's.
        find_snapshot: Returns the snapshot that this process is expected to resume from.
    """
    _state.is_explicit = legacy_budget is not None
    if legacy_budget is not None:
        set_legacy_budget(legacy_budget)
    elif not _state.is_resumed:
        snapshot, factories = find_snapshot(), [*_get_factories(), factory]
        set_legacy_budget(snapshot is None or bool(infer_legacy_budget(snapshot, factories)))
    batches = factory(get_legacy_budget())
    _state.records.append(_BatchRecord(batches, factory, get_legacy_budget()))
    _log_pending_warning()
    return batches


def describe_budget_change(snapshot: Snapshot) -> list[str]:
    """Describe an explicit budget flag that gives other batches than `snapshot`'s run had."""
    if not _state.is_explicit:
        return []
    saved = infer_legacy_budget(snapshot, _get_factories())
    if saved is None or not any(record.differs_under(saved) for record in _state.records):
        return []
    return [f"its batches were made with {_FLAGS[saved]}, not {_FLAGS[not saved]}"]


@contextmanager
def restore_budget(iterators: Mapping[str, Any], snapshot: Snapshot) -> Iterator[None]:
    """Switch to `snapshot`'s budget unless the user chose one. Roll back if the body raises.

    Raises:
        ValueError: The recipe's batches have another budget, and cannot be replaced any more.
    """
    if _state.is_explicit:
        yield
        return
    inferred = infer_legacy_budget(snapshot, _get_factories())
    saved = bool(inferred)  # The releases that recorded no budget defaulted to False.
    stale = [record for record in _state.records if record.differs_under(saved)]
    if stale and not _can_replace(stale, iterators):
        raise ValueError(
            f"its batches were made with {_FLAGS[saved]}; pass that flag to `chainer-compat run`, "
            f"or call enable(legacy_budget={saved})"
        )
    with ExitStack() as undo:
        for record in stale:
            undo.callback(_replace_batches, record, record.legacy_budget)
            _replace_batches(record, saved)
        yield
        undo.pop_all()
    set_legacy_budget(saved)
    _state.is_resumed = True
    _state.pending_warning = {None: _ASSUMED_BUDGET, False: _KEPT_BUDGET, True: ""}[inferred]
    _log_pending_warning()


def _log_pending_warning() -> None:
    """Warn once the budget affects any batches. A recipe may make some of them after its resume."""
    if _state.pending_warning and any(record.differs_under(True) for record in _state.records):
        logger.warning(_state.pending_warning)
        _state.pending_warning = ""


def _get_factories() -> list[BatchFactory]:
    return [record.factory for record in _state.records]


def _can_replace(records: list[_BatchRecord], iterators: Mapping[str, Any]) -> bool:
    """Return whether the lists are unedited, and `iterators` cache no copy or length of them."""
    return all(
        isinstance(record.batches, MutableSequence)
        and record.batches == try_make_batches(record.factory, record.legacy_budget)
        for record in records
    ) and all(map(_reads_recorded_list, iterators.values()))


def _reads_recorded_list(iterator: Any) -> bool:
    if not isinstance(iterator, SupportsCheckState):
        return False
    arguments = getattr(iterator, "kwargs", {})
    if arguments.get("sampler") is not None or arguments.get("batch_sampler") is not None:
        return False
    batches = getattr(arguments.get("dataset"), "data", arguments.get("dataset"))
    return any(batches is record.batches for record in _state.records)


def _replace_batches(record: _BatchRecord, legacy_budget: bool) -> None:
    assert isinstance(record.batches, MutableSequence)
    record.batches[:] = record.factory(legacy_budget)
    record.legacy_budget = legacy_budget
