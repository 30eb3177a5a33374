"""Byte sources: a file, or memory such as a command's output.

Files are read with `pread`, so no file position is shared. They are never memory-mapped, so
truncation raises an error instead of SIGBUS.
"""

import os
import resource
import stat
import subprocess
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np

from chainer_compat.formats import errors
from chainer_compat.formats.errors import CorpusError, RejectedEntryError

# The maximum size of one entry, on disk or decoded.
MAX_ENTRY_BYTES = 1 << 30

FILE_CHANGED_MESSAGE = "the file changed while it was being read"

# Linux truncates a request to the device's read-ahead window, which is 128 KiB by default.
_PREFETCH_CHUNK_BYTES = 1 << 17
# Above this size, the kernel's own read-ahead is as effective.
_MAX_PREFETCH_BYTES = 1 << 24
_MAX_HEADER_BYTES = 1024

# A file's device, inode, size, mtime and ctime.
FileVersion = tuple[int, int, int, int, int]


def check_entry_size(size: int) -> None:
    if size > (limit := MAX_ENTRY_BYTES):
        raise RejectedEntryError(f"the entry takes more than the limit of {limit:,} bytes")


def get_descriptor_budget(divisor: int, maximum: int) -> int:
    """Return the process's limit on open files divided by `divisor`, and at most `maximum`."""
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return maximum if limit == resource.RLIM_INFINITY else max(1, min(maximum, limit // divisor))


def get_file_version(status: os.stat_result) -> FileVersion:
    """Return the version of the file with this `status`, which must be a regular file."""
    if not stat.S_ISREG(status.st_mode):
        raise errors.UnreadableFileError("not a regular file")
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


class ByteSource(ABC):
    __slots__ = ("name", "size")
    name: str
    size: int

    @abstractmethod
    def peek(self, offset: int, count: int) -> bytes:
        """Return up to `count` bytes from `offset`."""

    @abstractmethod
    def read_into(self, out: np.ndarray, offset: int) -> None:
        """Fill the contiguous `out` from `offset`. The caller must have called `check_range`."""

    def check_range(self, offset: int, count: int) -> None:
        """Raise if `count` bytes at `offset` exceed `size` or `MAX_ENTRY_BYTES`."""
        if offset + count > self.size:
            raise CorpusError(
                f"truncated or corrupt: the header claims {count:,} bytes "
                f"but {max(self.size - offset, 0):,} remain"
            )
        check_entry_size(count)

    def check_unchanged(self) -> None:  # noqa: B027
        """Raise unless the headers and values read so far came from one version of the file."""

    @abstractmethod
    def read(self, offset: int, count: int) -> bytes | memoryview:
        """Return exactly `count` bytes from `offset`."""


class FileSource(ByteSource):
    """The open file `path`, closed on garbage collection. Takes ownership of any `descriptor`."""

    __slots__ = ("_headers", "descriptor", "version")

    def __init__(self, path: str, descriptor: int = -1) -> None:
        self.descriptor = descriptor
        if descriptor < 0:
            # Without O_NONBLOCK, opening a named pipe waits for a writer.
            self.descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        self.name = path
        self.version = get_file_version(os.fstat(self.descriptor))
        self.size = self.version[2]
        self._headers: dict[int, bytes] = {}

    def __del__(self, close: Callable[[int], None] = os.close) -> None:  # `os` is gone at exit
        if self.descriptor >= 0:
            close(self.descriptor)

    def is_current(self) -> bool:
        """Clear the recorded headers, and return whether the path still refers to `version`."""
        self._headers.clear()
        return get_file_version(os.stat(self.name)) == self.version

    def peek(self, offset: int, count: int) -> bytes:
        data = os.pread(self.descriptor, count, offset)
        if len(data) < count:
            data = self._complete_read(data, offset, min(count, self.size - offset))
        if count <= _MAX_HEADER_BYTES:
            self._headers[offset] = data
        return data

    def read(self, offset: int, count: int) -> bytes:
        self.check_range(offset, count)
        return self._complete_read(os.pread(self.descriptor, count, offset), offset, count)

    def read_into(self, out: Any, offset: int) -> None:
        bytes_read = os.preadv(self.descriptor, (out,), offset)
        if bytes_read < out.nbytes:
            rest = self._complete_read(b"", offset + bytes_read, out.nbytes - bytes_read)
            out.reshape(-1).view(np.uint8)[bytes_read:] = np.frombuffer(rest, np.uint8)

    def _complete_read(self, data: bytes, offset: int, count: int) -> bytes:
        """Extend `data` to `count` bytes after a short read, which network file systems allow."""
        while len(data) < count:
            chunk = os.pread(self.descriptor, count - len(data), offset + len(data))
            if not chunk:
                raise CorpusError(FILE_CHANGED_MESSAGE)
            data += chunk
        return data

    def check_unchanged(self) -> None:
        """Raise if the file shrank or a header differs. A new mtime alone may be from `touch`."""
        status = os.fstat(self.descriptor)
        if status.st_mtime_ns == self.version[3]:
            return
        if status.st_size < self.size or any(
            self._complete_read(b"", offset, len(header)) != header
            for offset, header in self._headers.items()
        ):
            raise CorpusError(FILE_CHANGED_MESSAGE)

    def prefetch(self, offset: int, count: int) -> None:
        """Ask the kernel to read `count` bytes at `offset` into the page cache, without waiting."""
        end = min(offset + min(count, _MAX_PREFETCH_BYTES), self.size)
        for start in range(offset, end, _PREFETCH_CHUNK_BYTES):
            size = min(_PREFETCH_CHUNK_BYTES, end - start)
            os.posix_fadvise(self.descriptor, start, size, os.POSIX_FADV_WILLNEED)


class MemorySource(ByteSource):
    __slots__ = ("_data",)

    def __init__(self, name: str, data: bytes | memoryview) -> None:
        self._data = memoryview(data)
        self.name = name
        self.size = len(data)

    def peek(self, offset: int, count: int) -> bytes:
        return self._data[offset : offset + count].tobytes()

    def read(self, offset: int, count: int) -> memoryview:
        self.check_range(offset, count)
        return self._data[offset : offset + count]

    def read_into(self, out: np.ndarray, offset: int) -> None:
        out[...] = np.ndarray(out.shape, out.dtype, self._data, offset)


def run_command(command: str) -> MemorySource:
    """Run the shell `command`, as Kaldi does for `command |`, and return its standard output."""
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(
            command, shell=True, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=log
        ) as process,
    ):
        assert process.stdout is not None
        output = bytearray()
        # An exception closes the pipe, which terminates the command.
        while block := process.stdout.read(1 << 20):
            output += block
            check_entry_size(len(output))
        if status := process.wait():
            log.seek(max(log.seek(0, os.SEEK_END) - 300, 0))
            stderr_tail = " ".join(log.read().decode(errors="replace").split()) or "no message"
            raise errors.CommandError(f"the command failed with status {status}: {stderr_tail}")
    return MemorySource(command, memoryview(output))
