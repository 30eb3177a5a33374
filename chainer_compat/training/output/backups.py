"""Backing up the files that a resumed run replaces."""

import contextlib
import itertools
import logging
import os
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path

from chainer_compat.training.output.atomic_write import MODEL_CONFIG, write_atomically

logger = logging.getLogger(__name__)

_copy_file = partial(shutil.copy2, follow_symlinks=False)


class FileBackups:
    """Copies files of `output_directory` to a new subdirectory `replaced.N`, each at most once.

    A file with a modification time after `snapshot_time` was written after the snapshot.
    """

    def __init__(self, output_directory: Path, snapshot_time: float) -> None:
        self._output_directory, self._snapshot_time = output_directory, snapshot_time
        self._directory: Path | None = None
        self._excluded: set[Path] = set()
        self._model_config: bytes | None = None

    def set_model_config(self, contents: bytes | None) -> None:
        """Store `contents` as the `model.json` that decoding the backed-up models needs."""
        self._model_config = contents
        if self._directory and contents is not None:
            write_atomically(self._directory / MODEL_CONFIG, lambda p: p.write_bytes(contents))

    def is_newer_than_snapshot(self, path: Path) -> bool:
        return path.lstat().st_mtime > self._snapshot_time

    def back_up_before_write(self, path: Path, is_numbered: bool) -> None:
        """Back up `path`, unless the earlier run would have replaced it too."""
        if os.path.lexists(path) and (is_numbered or self.is_newer_than_snapshot(path)):
            self.back_up_file(path, _link_file)
        self.exclude_file(path)

    def exclude_file(self, path: Path) -> None:
        """Allow `path` to be replaced without a backup from now on."""
        self._excluded.add(path)

    def back_up_file(self, path: Path, copy: Callable[[Path, Path], object] = _copy_file) -> None:
        """Back up `path` if it exists, and its target if it is a symlink to a sibling file."""
        if path in self._excluded:
            return
        self.exclude_file(path)  # A file that appears later belongs to this run.
        if not path.exists():
            return
        is_inside = path.is_relative_to(self._output_directory)
        name = path.relative_to(self._output_directory) if is_inside else path.name
        write_atomically(self._make_directory() / name, partial(copy, path))
        if path.is_symlink() and (link := os.readlink(path)) == Path(link).name:
            self.back_up_file(path.with_name(link))

    def _make_directory(self) -> Path:
        numbers = itertools.count(1)
        while self._directory is None:
            with contextlib.suppress(FileExistsError):
                (directory := self._output_directory / f"replaced.{next(numbers)}").mkdir()
                self._directory = directory
                logger.warning("The files that this resume replaces are kept in %s.", directory)
            self.set_model_config(self._model_config)
        return self._directory


def _link_file(source: Path, destination: Path) -> None:
    """Hard-link `source`, which suffices for a file that is about to be replaced by a rename."""
    try:
        os.link(source, destination, follow_symlinks=False)
    except OSError:  # Not every file system has hard links.
        _copy_file(source, destination)
