"""The checks and deferred changes that precede a trainer's writes to its output directory."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from chainer_compat.training.output.atomic_write import MODEL_CONFIG, read_stored_bytes
from chainer_compat.training.output.backups import FileBackups
from chainer_compat.training.output.directory_lock import DirectoryLock
from chainer_compat.training.output.write_queue import WriteQueue


class OutputDirectory:
    """The state of `trainer.out`. A job that fails before its first step changes no file there.

    Attributes:
        lock: The lock of `--auto-resume`, which `end_run` releases.
        queue: The writes that run in the background. `end_run` waits for them.
        restore_files: Set by a resume. `commit` calls it once, and then `commit_callbacks`.
    """

    def __init__(self, trainer: Any) -> None:
        self.lock: DirectoryLock | None = None
        self.queue = WriteQueue()
        self.restore_files: Callable[[], FileBackups] | None = None
        self.commit_callbacks: list[Callable[[], None]] = []
        self.has_written_file = False
        self._trainer = trainer
        self._backups: FileBackups | None = None
        self._previous_model_config: bytes | None = None

    def record_model_config(self) -> None:
        """Read `model.json` for the backups now, because another rank may commit first."""
        self._previous_model_config = read_stored_bytes(Path(self._trainer.out, MODEL_CONFIG))

    def commit(self) -> None:
        """Apply the deferred changes. Call it after the first step and before any other write."""
        if self.restore_files:
            self._backups, self.restore_files = self.restore_files(), None
            self._backups.set_model_config(self._previous_model_config)
        while self.commit_callbacks:
            self.commit_callbacks.pop(0)()

    def prepare_write(self, path: Path, template: str = "") -> None:
        """Check the lock, commit, and back up `path` if it belongs to the run that was resumed.

        `template` is the `str.format` template from which `path` was formatted, if any.
        """
        self.has_written_file = True
        if self.lock:
            self.lock.check_ownership()
        self.commit()
        if self._backups:
            self._backups.back_up_before_write(path, is_numbered="{" in template)

    def end_run(self) -> None:
        self.commit_callbacks.clear()
        lock, self.lock, self.has_written_file = self.lock, None, False
        try:
            self.queue.close()
        finally:
            if lock:
                lock.release()
