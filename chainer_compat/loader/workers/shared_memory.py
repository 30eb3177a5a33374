"""Reusable shared-memory segments that carry batches from a worker to the main process.

torch maps new shared memory for every tensor, which costs more than reading the features. A segment
is an anonymous file that both processes map and then close, so it uses no file descriptor and no
space in /dev/shm, and a killed process cannot leak it.
"""

import contextlib
import ctypes
import itertools
import mmap
import os
import platform
import sys
import tempfile
import weakref
from dataclasses import dataclass
from typing import IO, Self

import numpy as np

# Smaller arrays are copied out, so that a reference to a batch's lengths retains no segment.
MIN_SHARED_SIZE = 1 << 14
# While the user references this many of a worker's batches, further batches are copied out.
_MAX_REFERENCED_SEGMENTS = 4
# Linux's number for the memfd_create system call, by architecture.
_MEMFD_SYSCALLS = {"x86_64": 319, "aarch64": 279, "riscv64": 279, "ppc64le": 360, "s390x": 350}
_MFD_CLOEXEC = 1
_MEMFD_NAME = "chainer-compat-batch"
_fork_count = 0


def _count_fork() -> None:
    global _fork_count
    _fork_count += 1


os.register_at_fork(before=_count_fork)


def _create_memfd() -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create(_MEMFD_NAME)
    # A Python built against glibc before 2.27, as conda-forge's is, lacks only the wrapper.
    number = _MEMFD_SYSCALLS.get(platform.machine())
    if sys.platform != "linux" or number is None:
        raise OSError(f"memfd_create is unavailable on {sys.platform} {platform.machine()}")
    syscall = ctypes.CDLL(None, use_errno=True).syscall
    descriptor: int = syscall(ctypes.c_long(number), _MEMFD_NAME.encode(), _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def _open_anonymous_file() -> IO[bytes]:
    with contextlib.suppress(OSError):
        return open(_create_memfd(), "r+b")
    return tempfile.TemporaryFile(dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None)


def create_anonymous_file(size: int) -> int:
    """Return the descriptor of an unnamed file of `size` bytes, in memory if the system allows."""
    with _open_anonymous_file() as file:
        file.truncate(size)
        return os.dup(file.fileno())


@dataclass
class Segment:
    """One process's mapping of a segment. No batch has been written beyond `used_size`."""

    memory: memoryview
    used_size: int = 0

    @classmethod
    def from_descriptor(cls, descriptor: int) -> Self:
        size, path = os.fstat(descriptor).st_size, f"/dev/fd/{descriptor}"
        if (torch := sys.modules.get("torch")) is None:  # In the prefetch process.
            return cls(memoryview(mmap.mmap(descriptor, size)))
        # `mmap.mmap` would keep a descriptor open for the lifetime of the mapping.
        mapped = torch.from_file(path, shared=True, size=size, dtype=torch.uint8, device="cpu")
        return cls(mapped.numpy().data)

    def create_view(self) -> np.ndarray:
        """Return a new array over `memory`, which every view derived from it keeps alive."""
        return np.frombuffer(self.memory, np.uint8)

    def prefault_pages(self) -> None:
        # After a fork, Linux maps 16 pages for each read fault, but only one for a write fault.
        self.create_view()[: self.used_size : 16 * mmap.PAGESIZE].max(initial=0)


class SegmentPool:
    """The main process's record of one worker's segments.

    Each task is sent with a free segment id, which stays acquired until nothing references the
    batch's memory. The worker creates the segment for an id that has none.
    """

    def __init__(self, capacity: int = _MAX_REFERENCED_SEGMENTS) -> None:
        self._capacity = capacity
        self.segments: dict[int, Segment] = {}
        self._free_ids: list[int] = []
        self._new_ids = itertools.count(1)
        self._referenced_ids: set[int] = set()

    @property
    def is_at_capacity(self) -> bool:
        return len(self._referenced_ids) >= self._capacity

    def acquire_id(self) -> int:
        return self._free_ids.pop() if self._free_ids else next(self._new_ids)

    def release_id(self, segment_id: int, discard_segment: bool) -> None:
        """Free `segment_id`. Set `discard_segment` if another process may still read the memory."""
        if discard_segment:
            self.segments.pop(segment_id, None)
        self._referenced_ids.discard(segment_id)
        self._free_ids.append(segment_id)

    def release_when_collected(self, segment_id: int, view: np.ndarray) -> None:
        self._referenced_ids.add(segment_id)
        arguments = weakref.ref(self), segment_id, _fork_count
        weakref.finalize(view, _release_segment, *arguments).atexit = False


def _release_segment(pool_ref: weakref.ref[SegmentPool], segment_id: int, fork_count: int) -> None:
    # A process that was forked while the batch was referenced has inherited the batch.
    if pool := pool_ref():
        pool.release_id(segment_id, discard_segment=_fork_count != fork_count)
