"""Distinguishing a corrupt snapshot from one that cannot be read now, or not by this release.

`--auto-resume` skips a snapshot on `CorruptFileError`, so that error requires proof. Other failures
keep their cause: `OSError` for the file system, `MemoryError`, `ValueError` for unknown contents.
"""

import errno
import os
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import IO, Any

from chainer_compat.training.snapshot.safe_load.errors import CorruptFileError

# torch and HDF5 report these causes in the message only.
_ALLOCATION_FAILURE = re.compile(r"can(no|')t allocate memory|bad_alloc|allocation failed", re.I)
_MMAP_FAILURE = re.compile(r"unable to (?:mmap|open file|stat the file).*\((\d+)\)")
_HDF5_CORRUPTION = re.compile(r"\((truncated file|incorrect metadata checksum|addr overflow)")


class _MonitoredFile:
    """A proxy that records a file's I/O errors, which zipfile, torch and h5py can swallow."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.errors: list[Exception] = []

    def __getattr__(self, name: str) -> Any:
        method = getattr(self._file, name)
        if not callable(method):
            return method

        def call_method(*arguments: Any) -> Any:
            try:
                return method(*arguments)
            except (OSError, MemoryError) as error:
                # A seek to a negative offset is caused by the contents, not by the file system.
                if name == "seek" and getattr(error, "errno", None) == errno.EINVAL:
                    raise _InvalidOffsetError(f"invalid file offset {arguments[0]}") from None
                self.errors.append(error)
                raise

        setattr(self, name, call_method)
        return call_method


class _InvalidOffsetError(OSError):
    """An OSError without errno, because zipfile probes a short archive with negative offsets."""


@contextmanager
def open_snapshot(source: str | os.PathLike[str] | IO[bytes]) -> Iterator[Any]:
    """Yield `source` as a binary file, and raise the block's errors as the module describes."""
    with (
        open(source, "rb") if isinstance(source, str | os.PathLike) else nullcontext(source) as raw
    ):
        file = _MonitoredFile(raw)
        try:
            yield file
            if file.errors:  # The result of a reader that ignored an error may be incomplete.
                raise file.errors[0]
        except Exception as error:
            raise _classify_error(file.errors[0] if file.errors else error, source) from error


def _classify_error(error: BaseException, source: object) -> Exception:
    message = str(error).partition("\n")[0] or type(error).__name__
    cause: BaseException | None = error
    while cause:
        if isinstance(cause, OSError) and cause.errno:
            return OSError(cause.errno, cause.strerror, cause.filename or str(source))
        cause = cause.__cause__
    if isinstance(error, MemoryError) or _ALLOCATION_FAILURE.search(message):
        return MemoryError(f"not enough memory to read {source}: {message}")
    if failure := _MMAP_FAILURE.match(message):
        return OSError(int(failure[1]), os.strerror(int(failure[1])), str(source))
    is_corrupt = isinstance(
        error, CorruptFileError | zipfile.BadZipFile | zlib.error | _InvalidOffsetError
    )
    if is_corrupt or _HDF5_CORRUPTION.search(message):
        return CorruptFileError(f"{source} is truncated or damaged: {message}")
    return ValueError(f"cannot load {source}: {message}")
