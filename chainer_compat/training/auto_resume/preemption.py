"""The snapshots of `--auto-resume`: on a signal, on a timer, before validation and at the end."""

import logging
import os
import signal
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import NoReturn

from chainer_compat.core.optional_imports import get_loaded_torch
from chainer_compat.training.auto_resume.latest_snapshot import LATEST_FILENAME
from chainer_compat.training.auto_resume.signals import SignalInterrupt, StopSignalListener
from chainer_compat.training.resume.apply import back_up_state
from chainer_compat.training.save import SnapshotWriter
from chainer_compat.training.snapshot.schema import PendingIteration
from chainer_compat.training.state import global_rng, pending_iteration

logger = logging.getLogger(__name__)


class PreemptionHandler:
    """Keeps `latest.snapshot` up to date during one `Trainer.run`, and exits on a stop signal.

    Args:
        writer: The trainer's writer.
        interval: The maximum number of seconds between two snapshots.
        has_snapshot: Whether the run has resumed from a snapshot.
    """

    def __init__(self, writer: SnapshotWriter, interval: float, has_snapshot: bool) -> None:
        self._writer, self._interval, self._has_snapshot = writer, interval, has_snapshot
        self._trainer, self._ranks = writer.adapter.trainer, writer.adapter.ranks
        self._lock, self._queue = writer.output.lock, writer.output.queue
        self._path = Path(self._trainer.out, LATEST_FILENAME)
        run = writer.run_identity
        self._is_named_by_resume = run is not None and run.initial_snapshot == LATEST_FILENAME
        extensions = writer.adapter.list_extension_adapters()
        # A fork's own `torch_snapshot` has no `filename`, and may omit state.
        self._trusts_extensions = all(e.filename for e in extensions if e.is_snapshot)
        self._signals = StopSignalListener(self._relay_signals)
        self._saved_at = time.monotonic()
        self._is_saved = True  # Whether a file holds the state of the last complete iteration.
        self._is_saved_before_validation = False
        self._has_published_signal = False
        self._rewind_stop_trigger: Callable[[], None] = lambda: None

    def start(self, pending: PendingIteration | None, cleanup: ExitStack) -> None:
        """Handle signals until `cleanup` exits. `pending` is the resumed iteration's remainder."""
        progress = pending_iteration.get_updater_progress(self._trainer.updater)
        self._previous_progress = pending.previous_progress if pending else progress
        self._stop_trigger = self._writer.adapter.get_stop_trigger()
        self._ranks.connect()
        self._signals.listen()
        cleanup.callback(self._signals.close)

    def run_evaluation(self, name: str, evaluate: Callable[[], None], in_background: bool) -> None:
        """Call `evaluate`, the extension named `name`, so that a signal can interrupt it.

        An evaluator may modify the model temporarily, so the snapshot is taken beforehand. If
        `in_background`, its file is written during the evaluation.
        """
        if self._trainer.is_before_training or not self._ranks.is_rank_zero:
            evaluate()
            return
        if not self._is_saved_before_validation:
            adapter, progress = self._writer.adapter, self._previous_progress
            pending = pending_iteration.capture_pending_iteration(adapter, name, progress)
            # The first snapshot must exist before an extension can create a model's file or link.
            with self._queue.defer_writes(in_background and self._has_snapshot):
                self._write_snapshot(pending)
            self._is_saved_before_validation = True
        signals = self._signals
        try:
            signals.is_interruptible = True
            try:
                if not signals.number:
                    evaluate()
            finally:
                was_interrupted, signals.is_interruptible = not signals.is_interruptible, False
            if not was_interrupted and not signals.number:
                return
        except (SignalInterrupt, Exception):
            # The signal may also have terminated a subprocess of the evaluator.
            if not signals.number:
                raise
        self._ranks.request_shutdown(signals.number)
        self._exit_process(signals.number)

    def after_iteration(self, snapshot_path: Path | None) -> None:
        """Save and exit as needed. `snapshot_path` is an extension's snapshot of this iteration."""
        if self._trainer.is_before_training:
            return
        if self._lock and self._lock.is_lost:
            self._lock.check_ownership()
        self._previous_progress = pending_iteration.get_updater_progress(self._trainer.updater)
        has_validated, self._is_saved_before_validation = self._is_saved_before_validation, False
        is_written = snapshot_path and (
            self._queue.is_queued(snapshot_path) or snapshot_path.exists()
        )
        self._is_saved = bool(is_written and self._trusts_extensions)
        if self._is_saved:
            self._saved_at, self._has_snapshot = time.monotonic(), True
            if self._ranks.is_rank_zero and self._path.exists() and not self._is_named_by_resume:
                self._writer.output.prepare_write(self._path)
                self._queue.run_after_queued(self._path, self._path.absolute().unlink)
        _reseed_cudnn_dropout()
        number = self._all_reduce_signal(self._signals.number)
        is_due = time.monotonic() - self._saved_at >= self._interval
        # The next job would reject a directory that has a model and no snapshot.
        is_due |= self._writer.output.has_written_file and not self._has_snapshot
        if number or is_due or (has_validated and not self._trusts_extensions):
            self._save_iteration()
        if number:
            self._all_reduce_signal(number)  # A barrier: a launcher kills all ranks if one exits.
            self._exit_process(number)
        if not self._stop_trigger.is_interval:
            self._rewind_stop_trigger = self._back_up_stop_trigger().close

    def after_last_iteration(self) -> None:
        """Save the state from before the stop trigger fired, so that it fires again on resume."""
        if not self._is_saved:
            with self._back_up_stop_trigger():
                self._rewind_stop_trigger()
                self._save_iteration()
        if number := self._all_reduce_signal(self._signals.number):
            self._exit_process(number)

    def _all_reduce_signal(self, number: int) -> int:
        try:
            return self._ranks.all_reduce_signal(number)
        except RuntimeError:
            self._relay_signals()  # Another rank may have seen the shutdown request first.
            raise

    def _back_up_stop_trigger(self) -> ExitStack:
        trigger, restore = self._stop_trigger, ExitStack()
        restore.callback(back_up_state(trigger.serialize_extra_state))
        if hasattr(trigger.target, "serialize"):
            restore.callback(back_up_state(trigger.target.serialize))
        return restore

    def _save_iteration(self) -> None:
        if self._ranks.is_rank_zero and not self._is_saved:
            self._write_snapshot(None)
        self._is_saved = True

    def _write_snapshot(self, pending: PendingIteration | None) -> None:
        self._writer.write(self._path, pending)
        self._saved_at, self._has_snapshot = time.monotonic(), True

    def _relay_signals(self) -> None:
        """In the listener's thread, exchange signals with other ranks while training is busy."""
        signals, ranks = self._signals, self._ranks
        if signals.number and not self._has_published_signal:
            self._has_published_signal = True
            ranks.publish_signal(signals.number)
            if self._lock:
                self._lock.mark_stopping()
        if ranks.is_rank_zero:
            if signals.is_interruptible and not signals.number and (number := ranks.poll_signal()):
                signals.number = number
                signals.interrupt_main_thread()
        elif number := ranks.poll_shutdown():
            # The main thread may wait for rank 0 in a collective, which cannot be interrupted.
            try:
                signals.run_previous_handlers()
                sys.stdout.flush()
                ranks.acknowledge_shutdown()
            finally:
                os._exit(128 + number)

    def _exit_process(self, number: int) -> NoReturn:
        self._queue.wait()
        logger.warning(
            "Stopped by %s at iteration %d. Submit the same command to resume.",
            signal.Signals(number).name,
            self._trainer.updater.iteration,
        )
        try:
            self._signals.run_previous_handlers()
        except SystemExit as error:
            if error.code:  # With status 0, the recipe would decode a half-trained model.
                raise
        raise SystemExit(128 + number)


def _reseed_cudnn_dropout() -> None:
    """Reseed cuDNN's RNN dropout, as saving does, so that results are independent of saving."""
    torch = get_loaded_torch()
    if torch and torch.are_deterministic_algorithms_enabled() and torch.cuda.is_initialized():
        global_rng.get_global_rng_state()
