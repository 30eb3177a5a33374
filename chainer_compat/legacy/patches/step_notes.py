"""Naming the batch of a Trainer's step that raises, and the batches of a skipped update."""

import contextlib
import logging
import re
import weakref
from collections import deque
from dataclasses import dataclass, field
from typing import Any

from chainer_compat.core import last_batch
from chainer_compat.core.batch_notes import add_batch_note, describe_batch
from chainer_compat.core.last_batch import BatchKind, BatchReference
from chainer_compat.legacy.patches.loop_notes import add_relocation_note
from chainer_compat.legacy.patching import Method, wrap_method

logger = logging.getLogger(__name__)

# An updater reports a skipped update only in the root logger: "grad norm is nan. Do not update".
_SKIPPED_UPDATE = re.compile(r"grad.*\b(nan|inf)\b", re.IGNORECASE)
_MAX_ACCUMULATED_BATCHES = 1024
# More than in an exception's note, since a NaN is not related to an utterance's length.
_MAX_LOGGED_ROWS = 96


@dataclass
class _Update:
    """The update in progress: its accumulated `batches`, and whether the updater skipped it."""

    batches: deque[BatchReference] = field(
        default_factory=lambda: deque(maxlen=_MAX_ACCUMULATED_BATCHES)
    )
    is_running: bool = False
    is_skipped: bool = False

    def filter(self, record: logging.LogRecord) -> bool:
        if self.is_running and record.levelno >= logging.WARNING:
            self.is_skipped |= bool(_SKIPPED_UPDATE.search(str(record.msg)))
        return True


_update = _Update()
_patched_classes: weakref.WeakSet[type] = weakref.WeakSet()


def patch_trainer(chainer: Any) -> None:
    wrap_method(chainer.training.Trainer, "run", _run_trainer)
    wrap_method(chainer.training.extensions.Evaluator, "__call__", _run_validation)


def _run_trainer(run: Method, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    _patch_updater_class(type(trainer.updater))
    logging.root.addFilter(_update)
    try:
        return run(trainer, *args, **kwargs)
    finally:
        logging.root.removeFilter(_update)
        _update.batches.clear()


def _patch_updater_class(updater_class: type) -> None:
    # A recipe's subclass overrides `update`. An instance attribute would count as unsaved state.
    if updater_class not in _patched_classes and hasattr(updater_class, "update"):
        _patched_classes.add(updater_class)
        wrap_method(updater_class, "update", _run_update)


def _run_update(update: Method, updater: Any, *args: Any, **kwargs: Any) -> Any:
    if _update.is_running or not last_batch.is_main_thread():
        return update(updater, *args, **kwargs)
    iteration = getattr(updater, "iteration", None)
    _update.is_running, _update.is_skipped = True, False
    try:
        result = _run_step("The training step", _update.batches, update, updater, *args, **kwargs)
    finally:
        _update.is_running = False
    if _update.is_skipped:
        _log_skipped_update(list(_update.batches))
    # While it accumulates, an updater keeps `iteration`, or in early versions only a count.
    is_accumulating = getattr(updater, "iteration", None) == iteration
    if _update.is_skipped or not getattr(updater, "forward_count", is_accumulating):
        _update.batches.clear()
    return result


def _run_validation(call: Method, *args: Any, **kwargs: Any) -> Any:
    if not last_batch.is_main_thread():
        return call(*args, **kwargs)
    return _run_step("The validation step", None, call, *args, **kwargs)


def _run_step(subject: str, history: Any, step: Method, /, *args: Any, **kwargs: Any) -> Any:
    """Call `step`, appending its batches to `history`. An exception gets the last one as a note."""
    last_batch.clear_last_batch()
    outer_history = last_batch.swap_history(history)
    try:
        return step(*args, **kwargs)
    except Exception as error:
        add_batch_note(error, subject, last_batch.get_last_batch())
        add_relocation_note(error)
        raise
    finally:
        last_batch.swap_history(outer_history)
        last_batch.clear_last_batch()


def _log_skipped_update(batches: list[BatchReference]) -> None:
    with contextlib.suppress(Exception):  # A fork's dataset must not end the run here.
        # A loader without workers records a batch twice: when it is loaded, and when delivered.
        delivered = [batch for batch in batches if batch.kind is not BatchKind.LOADED]
        texts = [describe_batch(batch, _MAX_LOGGED_ROWS) for batch in delivered or batches]
        if texts := list(filter(None, texts)):
            logger.warning("The skipped update was computed from %s", "\nand from ".join(texts))
