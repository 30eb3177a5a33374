"""Recording the versions of the files that were read, to detect later that a result is stale."""

import contextlib
import os
from collections.abc import Iterator
from contextvars import ContextVar

from chainer_compat.formats.sources import FileVersion, get_file_version

type FileVersions = dict[str, FileVersion]

recorded_versions: ContextVar[FileVersions | None] = ContextVar("file_versions", default=None)


@contextlib.contextmanager
def record_file_versions() -> Iterator[FileVersions]:
    """Yield a dict to which each `BatchReader` adds the files that it uses within the block."""
    versions: FileVersions = {}
    token = recorded_versions.set(versions)
    try:
        yield versions
    finally:
        recorded_versions.reset(token)


def are_files_unchanged(versions: FileVersions) -> bool:
    """Return whether each path of `versions` still refers to the recorded version."""
    try:
        return all(get_file_version(os.stat(path)) == old for path, old in versions.items())
    except OSError:
        return False
