"""Writing a plain loop's files, with backups of those that belong to another run."""

import contextlib
import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from chainer_compat.porting.training_log import BEST_MODEL_FILENAMES, TrainingLog
from chainer_compat.training.output import best_models
from chainer_compat.training.output.atomic_write import (
    MODEL_CONFIG,
    read_stored_bytes,
    write_atomically,
)
from chainer_compat.training.output.backups import FileBackups

LOG_FILENAME = "log"

# The size and the modification time in nanoseconds.
type FileStamp = tuple[int, int]


class RunFiles:
    """The files of one run, across resumes. A run replaces only its own files without a backup.

    Args:
        stamps: The files that the run has written, by name.
        model_config: The `model.json` for a directory that has none, since decoding needs it.
    """

    def __init__(self, stamps: Mapping[str, FileStamp], model_config: bytes | None) -> None:
        self.stamps = dict(stamps)
        self._model_config = model_config
        self._backups: dict[Path, FileBackups] = {}

    def record_file(self, path: Path) -> None:
        """Record the current version of `path` as this run's."""
        if stamp := _read_stamp(path):
            self.stamps[path.name] = stamp

    def write_log(self, directory: Path, log: TrainingLog) -> dict[str, Path]:
        """Write the entries and the best models of `log`, and return the latter's paths by name."""
        paths = {}
        for key, weights in log.best_weights.items():
            path = paths[BEST_MODEL_FILENAMES[key]] = directory / BEST_MODEL_FILENAMES[key]
            stamp, saved = _read_stamp(path), {"weights": weights, "link": None}
            best_models.restore_best_model(path, saved, lambda: None, self._get_backups(path))
            if _read_stamp(path) != stamp:
                self.record_file(path)
        path, text = directory / LOG_FILENAME, json.dumps(log.entries, indent=4).encode()
        if not text.startswith((read_stored_bytes(path) or b"").rstrip(b"\n]")):
            self._get_backups(path).back_up_file(path)
        write_atomically(path, lambda temporary: temporary.write_bytes(text))
        return paths

    def write_snapshot(
        self, path: Path, contents: Mapping[str, Any], release: best_models.Release
    ) -> None:
        """Save `contents` at `path`, and call `release` after each chunk."""
        config, config_path = self._model_config, path.with_name(MODEL_CONFIG)
        if config is not None and not os.path.lexists(config_path):
            write_atomically(config_path, lambda temporary: temporary.write_bytes(config))
        self._get_backups(path).back_up_before_write(path, is_numbered=True)
        best_models.save_atomically(contents, path, release)
        self.record_file(path)

    def _get_backups(self, path: Path) -> FileBackups:
        """Return the backups of the directory of `path`, which exclude `path` if it is ours."""
        if (backups := self._backups.get(path.parent)) is None:
            backups = self._backups[path.parent] = FileBackups(path.parent, -math.inf)
            backups.set_model_config(read_stored_bytes(path.with_name(MODEL_CONFIG)))
        if self.stamps.get(path.name) == _read_stamp(path):
            backups.exclude_file(path)
        return backups


def _read_stamp(path: Path) -> FileStamp | None:
    with contextlib.suppress(FileNotFoundError):
        status = path.lstat()
        return status.st_size, status.st_mtime_ns
    return None
