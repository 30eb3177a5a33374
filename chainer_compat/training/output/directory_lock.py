"""A lock that admits one job to an output directory, on any file system.

`flock` is released when its process ends, but Lustre and NFS can be mounted so that it is local to
one host, or unsupported. An NFS server can also retain the lock of a crashed node. The owner
therefore rewrites the lock file periodically, and only that heartbeat proves a remote owner alive.
"""

import contextlib
import fcntl
import itertools
import json
import logging
import os
import socket
import threading
import time
from pathlib import Path
from typing import Any

logger = logging.getLogger(__name__)

LOCK_FILENAME = ".chainer-compat.lock"
HEARTBEAT_SECONDS = 2.0
_MAX_MISSED_HEARTBEATS = 10
_STOP_TIMEOUT_SECONDS = 600
_RECORD_BYTES = 512

_acquired_locks: set["DirectoryLock"] = set()


class DirectoryLock:
    """Locks `directory` until `release` is called or this process ends.

    Raises:
        ValueError: A running job owns the lock. One that is stopping is waited for.

    Attributes:
        is_lost: Whether another job has taken the lock over, as when this one was suspended.
    """

    def __init__(self, directory: Path) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        self._path = directory.resolve() / LOCK_FILENAME
        self._record: dict[str, Any] = {
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "is_stopping": False,
            "boot_id": _read_boot_id(),
        }
        self.is_lost = False
        self._released, self._heartbeat_numbers = threading.Event(), itertools.count()
        deadline = time.monotonic() + _STOP_TIMEOUT_SECONDS
        for attempt in itertools.count():
            if (owner := self._try_acquire()) is None:
                break
            is_training = owner and not owner.get("is_stopping")
            if (is_training and attempt >= 5) or time.monotonic() > deadline:
                raise ValueError(
                    f"another job is training in {directory} (process {owner.get('pid')} on "
                    f"{owner.get('host')}); wait for it, or choose another output directory"
                )
            time.sleep(0.2)  # The owner may have just been killed, or not have written its record.
        _acquired_locks.add(self)
        self._write_heartbeat()
        self._thread = threading.Thread(target=self._run_heartbeat_loop, daemon=True)
        self._thread.start()

    def _try_acquire(self) -> dict[str, Any] | None:
        """Return None on success, and otherwise the owner's record, which is {} if unknown."""
        with contextlib.ExitStack() as cleanup:
            descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)
            cleanup.callback(os.close, descriptor)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                supports_flock, is_locked = True, False
            except OSError as error:
                supports_flock = is_locked = isinstance(error, BlockingIOError)
            owner = self._read_record()
            if supports_flock and self._is_local(owner):
                if is_locked:
                    return owner
            elif owner or is_locked:
                if self._wait_for_heartbeat(owner):
                    return self._read_record()
                # A new inode is free of a stale lock, and a suspended owner can detect it.
                if self._is_lock_file(descriptor):
                    self._path.unlink(missing_ok=True)
                return {}
            if not self._is_lock_file(descriptor):  # Its owner has removed it since `os.open`.
                return {}
            cleanup.pop_all()
        self._descriptor = descriptor
        return None

    def _is_local(self, owner: dict[str, Any]) -> bool:
        """Return whether `owner` ran on this node since its last boot."""
        boot_id = self._record["boot_id"]
        is_same_boot = owner.get("boot_id", boot_id) == boot_id
        return is_same_boot and owner.get("host") == self._record["host"]

    def _is_lock_file(self, descriptor: int) -> bool:
        try:
            return os.path.samestat(os.fstat(descriptor), self._path.stat())
        except OSError:
            return False

    def _read_record(self) -> dict[str, Any]:
        try:
            return dict(json.loads(self._path.read_bytes()))  # NFS revalidates at each `open`.
        except (OSError, TypeError, ValueError):
            return {}

    def _wait_for_heartbeat(self, owner: dict[str, Any]) -> bool:
        """Return whether the record changes. Its mtime is no guide, since hosts' clocks differ."""
        logger.warning("Checking that the job on %s has ended.", owner.get("host", "another node"))
        for _ in range(_MAX_MISSED_HEARTBEATS):
            time.sleep(HEARTBEAT_SECONDS)
            if self._read_record() != owner:
                return True
        return False

    def _write_heartbeat(self) -> None:
        text = json.dumps({**self._record, "beat": next(self._heartbeat_numbers)})
        with contextlib.suppress(OSError):  # The next snapshot reports a full disk.
            os.pwrite(self._descriptor, text.ljust(_RECORD_BYTES).encode(), 0)
            os.fsync(self._descriptor)

    def _run_heartbeat_loop(self) -> None:
        while not self._released.wait(HEARTBEAT_SECONDS):
            self._write_heartbeat()
            self._update_is_lost()

    def _update_is_lost(self) -> None:
        # A missing or unreadable file proves nothing; only another job's record does.
        owner = self._read_record()
        if owner and any(owner.get(key) != self._record[key] for key in ("host", "pid")):
            self.is_lost = True

    def check_ownership(self) -> None:
        """Raise a ValueError if another job has taken the lock over."""
        self._update_is_lost()
        if self.is_lost:
            raise ValueError(
                f"another job has taken over {self._path.parent} while this one was suspended or "
                "disconnected, so this one stops without writing"
            )

    def mark_stopping(self) -> None:
        """Make the next job wait for `release` instead of raising."""
        self._record["is_stopping"] = True
        self._write_heartbeat()

    def release(self) -> None:
        if self in _acquired_locks:
            _acquired_locks.remove(self)
            self._released.set()
            self._thread.join()
            if self._is_lock_file(self._descriptor):
                self._path.unlink(missing_ok=True)
            os.close(self._descriptor)


def _read_boot_id() -> str:
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return ""


def _close_locks_in_child() -> None:
    while _acquired_locks:  # A worker that outlived its trainer would keep the lock.
        os.close(_acquired_locks.pop()._descriptor)


os.register_at_fork(after_in_child=_close_locks_in_child)
