"""Copying each submission's `train.log` to `train.log.N`.

Kaldi's run.pl, slurm.pl and queue.pl truncate the log before the trainer starts, so the copy is
made while the log is written. A follower process does that, because the last lines arrive after
the trainer has exited or been killed. It runs this file as a script, without site-packages.
"""

import contextlib
import itertools
import os
import select
import signal
import stat
import sys
import time
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

_POLL_SECONDS = 0.05
_FOOTER_POLL_SECONDS = 0.002
_FOOTER_TIMEOUT_SECONDS = 2.0
# The last line that run.pl writes, and the last line that slurm.pl and queue.pl write.
_FOOTERS = (b"# Ended (", b"# Finished at ")
_TAIL_BYTES = 512
_CHUNK_BYTES = 2**20

_followed_paths: set[str] = set()


def archive_logs(paths: Iterable[Path]) -> None:
    """Copy each log in `paths`, unless its newest archive is already up to date."""
    for path in paths:
        with contextlib.suppress(OSError), path.open("rb", buffering=0) as log:
            status, archives = os.fstat(log.fileno()), _list_archives(path)
            newest = archives[-1].stat() if archives else None
            is_current = newest and newest.st_size == status.st_size
            if status.st_size and not (newest and is_current and newest.st_mtime > status.st_mtime):
                _Archive(path, log).update()


def follow_own_logs() -> None:
    """Start a follower for each `*.log` file that stdout or stderr is redirected to."""
    for descriptor in (1, 2):
        with contextlib.suppress(OSError):  # The descriptor is closed, or there is no /proc.
            path = os.readlink(f"/proc/self/fd/{descriptor}")
            is_log = path.endswith(".log") and stat.S_ISREG(os.fstat(descriptor).st_mode)
            if is_log and path not in _followed_paths:
                _followed_paths.add(path)
                _spawn_follower(path)


def _spawn_follower(path: str) -> None:
    # The write end stays open, so the follower reads end-of-file when this process terminates.
    read_end, _ = os.pipe()
    os.posix_spawn(
        sys.executable,
        [sys.executable, "-I", "-S", __file__, path],
        os.environ,
        file_actions=[
            (os.POSIX_SPAWN_DUP2, read_end, 0),
            (os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0),
            (os.POSIX_SPAWN_DUP2, 1, 2),
        ],
        setpgroup=0,
        setsigmask=(signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2),
    )
    os.close(read_end)


def _list_archives(path: Path) -> list[Path]:
    """Return the existing `path.N` files in ascending order of N."""
    suffixes = (name.rpartition(".") for name in os.listdir(path.parent))
    numbers = [number for stem, _, number in suffixes if stem == path.name and number.isdecimal()]
    return [Path(f"{path}.{number}") for number in sorted(numbers, key=int)]


class _Archive:
    """The copy of one submission's log. It extends the newest archive if that is a prefix of `log`.

    Several processes may update one archive, since they write equal bytes at equal offsets.
    """

    def __init__(self, path: Path, log: BinaryIO) -> None:
        self._log = log.fileno()
        self._offset, self.tail = 0, b""
        archives = _list_archives(path)
        newest_number = int(archives[-1].suffix[1:]) if archives else 1
        for number in itertools.count(newest_number):
            self._path = Path(f"{path}.{number}")
            if not os.path.lexists(self._path):
                self._path.touch(stat.S_IMODE(os.fstat(self._log).st_mode) | stat.S_IWUSR)
            if self._path.is_file() and self._is_prefix():
                break

    def _is_prefix(self) -> bool:
        self._offset, self.tail = 0, b""
        with self._path.open("rb") as archive:
            while chunk := archive.read(_CHUNK_BYTES):
                if os.pread(self._log, len(chunk), self._offset) != chunk:
                    return False
                self._advance(chunk)
        return True

    def _advance(self, chunk: bytes) -> None:
        self._offset += len(chunk)
        self.tail = (self.tail + chunk)[-_TAIL_BYTES:]

    def update(self) -> bool:
        """Append the log's new bytes. Return False if another submission has truncated the log."""
        while True:
            data = os.pread(self._log, _CHUNK_BYTES, self._offset - len(self.tail))
            if not data.startswith(self.tail):
                return False
            if not (chunk := data[len(self.tail) :]):
                return True
            with self._path.open("r+b") as archive:
                archive.seek(self._offset)
                archive.write(chunk)
            self._advance(chunk)


def _follow_log(path: Path) -> None:
    """Archive `path` until stdin reaches end-of-file, and then until the launcher's footer."""
    with path.open("rb", buffering=0) as log:
        archive = _Archive(path, log)
        while not select.select([sys.stdin], [], [], _POLL_SECONDS)[0]:
            with contextlib.suppress(OSError):  # A full disk may have space at the next poll.
                if not archive.update():
                    archive = _Archive(path, log)
        deadline = time.monotonic() + _FOOTER_TIMEOUT_SECONDS
        while archive.update() and time.monotonic() < deadline:
            if archive.tail.rstrip(b"\n").rpartition(b"\n")[2].startswith(_FOOTERS):
                break
            time.sleep(_FOOTER_POLL_SECONDS)


if __name__ == "__main__":
    _follow_log(Path(sys.argv[1]))
