"""Finding the snapshot that a job resumes from."""

import contextlib
import logging
import os
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from chainer_compat.training.output.atomic_write import find_trained_files
from chainer_compat.training.snapshot import file_formats
from chainer_compat.training.snapshot.file_formats import CorruptFileError
from chainer_compat.training.snapshot.reader import Snapshot
from chainer_compat.training.snapshot.schema import ITERATION_KEY, WRITTEN_AT_KEY
from chainer_compat.training.trainer_protocol import TrainerAdapter

logger = logging.getLogger(__name__)

# It must not match `snapshot*` or `model.*`, the globs with which recipes find their models.
LATEST_FILENAME = "latest.snapshot"

_read_iteration = partial(file_formats.read_scalar, key=ITERATION_KEY)


def find_snapshot_files(adapter: TrainerAdapter) -> list[Path]:
    """Return the files in `trainer.out` that are named as the trainer's snapshots are."""
    templates = [
        e.filename or "snapshot*" for e in adapter.list_extension_adapters() if e.is_snapshot
    ]
    return _find_files(Path(adapter.trainer.out), [LATEST_FILENAME, *templates])


def find_trained_models(adapter: TrainerAdapter) -> list[Path]:
    """Return the snapshots and models that training from iteration 0 could overwrite."""
    directory = Path(adapter.trainer.out)
    extensions = adapter.list_extension_adapters()
    paths = _find_files(directory, [e.filename for e in extensions if e.only_saves and e.filename])
    return sorted({*paths, *find_snapshot_files(adapter), *find_trained_files(directory)})


def _find_files(directory: Path, templates: list[str]) -> list[Path]:
    """Return the files that match the `str.format` templates, including unreadable ones."""
    with contextlib.suppress(FileNotFoundError):
        os.listdir(directory)  # `glob` would report an I/O error as an empty directory.
    paths: set[Path] = set()
    for template in templates:
        pattern = Path(directory, re.sub(r"(\{[^}]*\})+", "*", template))
        root = directory if pattern.is_relative_to(directory) else Path(pattern.anchor)
        paths |= set(root.glob(str(pattern.relative_to(root))))
    return sorted(p for p in paths if not (os.path.isdir(p) or p.name.startswith(".partial")))


def read_latest_snapshot(paths: list[Path]) -> Snapshot | None:
    """Return the latest final snapshot in `paths`, or else the latest provisional one.

    Only a file that is proven corrupt is skipped.

    Raises:
        ValueError: This release cannot read a file that may be the latest snapshot.
        OSError, MemoryError: A file cannot be read at present.
    """
    provisional = None
    for path in _iter_latest_first(paths):
        with _skip_if_corrupt():
            snapshot = Snapshot.read(path)
            if snapshot.metadata.is_final or snapshot.metadata.run is None:
                return snapshot
            provisional = provisional or snapshot  # The job was killed before it was rewritten.
    return provisional


def _iter_latest_first(paths: list[Path]) -> Iterator[Path]:
    """Order by stored timestamp: a copy loses the mtime, and a rollback abandons higher epochs."""
    timestamps = _read_each(paths, _read_timestamp)
    dated = {path: timestamp for path, timestamp in timestamps.items() if timestamp is not None}
    undated = {path: path.lstat().st_mtime for path in timestamps.keys() - dated.keys()}
    for path in sorted(dated, key=dated.__getitem__, reverse=True):
        # This raises for an unreadable file that was written after `path`.
        later = [other for other, mtime in undated.items() if mtime > path.stat().st_mtime]
        for other in set(later) - _read_each(later, _read_iteration).keys():
            del undated[other]
        yield path
    found = _read_each(sorted(undated), _read_iteration)
    iterations = {path: iteration for path, iteration in found.items() if iteration is not None}
    yield from sorted(iterations, key=lambda path: (iterations[path], undated[path]), reverse=True)


def _read_timestamp(path: Path) -> float | None:
    try:
        # Files from torch before 1.6 have no timestamp, and could only be read completely.
        is_supported = file_formats.supports_partial_read(path)
        return file_formats.read_scalar(path, WRITTEN_AT_KEY) if is_supported else None
    except CorruptFileError:
        raise
    except (FileNotFoundError, ValueError):  # A dangling link, or a fork's pickled objects.
        return None


def _read_each(paths: list[Path], read: Callable[[Path], float | None]) -> dict[Path, float | None]:
    values = {}
    for path in paths:
        with _skip_if_corrupt():
            values[path] = read(path)
    return values


@contextlib.contextmanager
def _skip_if_corrupt() -> Iterator[None]:
    try:
        yield
    except CorruptFileError as error:
        logger.warning("Skipping a snapshot: %s", error)
