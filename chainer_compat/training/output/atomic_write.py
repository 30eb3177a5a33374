"""Writing files so that neither a kill nor a full disk leaves a partial one."""

import contextlib
import io
import os
import re
import time
import zlib
from collections.abc import Callable
from fnmatch import fnmatchcase
from pathlib import Path

MODEL_CONFIG = "model.json"

# ESPnet's names for snapshots, best models, averaged models and per-epoch models.
_TRAINED_PATTERNS = (
    "snapshot[._]*",
    "latest.snapshot",
    "*.best",
    "model.*.avg*",
    "model.ep.*",
    "rnnlm.model.*",
)
_HOST_ID = f"{zlib.crc32(os.uname().nodename.encode()):08x}"
_TEMPORARY = re.compile(r"\.partial(?:-(?P<host>[0-9a-f]{8})-(?P<pid>\d{1,9})-[0-9a-f]{8}|\d+)\.")
# A writer on another host cannot be probed, but a live one would not be idle for this long.
_ABANDONED_AFTER_SECONDS = 3600


def read_stored_bytes(path: Path) -> bytes | None:
    """Return the contents of `path` on disk, or None if it does not exist.

    Unlike `open`, this is not redirected while a trainer's write of `model.json` is deferred.
    """
    try:
        with io.FileIO(path) as file:
            return file.readall()
    except (FileNotFoundError, NotADirectoryError):
        return None


def find_trained_files(directory: Path) -> list[Path]:
    """Return the files in `directory` that are named as ESPnet's snapshots and models are."""
    try:
        names = sorted(name for name in os.listdir(directory) if not name.startswith("."))
    except FileNotFoundError:
        return []
    return [directory / n for n in names if any(fnmatchcase(n, p) for p in _TRAINED_PATTERNS)]


def write_atomically(path: Path, write: Callable[[Path], object]) -> None:
    """Call `write` with a temporary path, and then rename that file to `path`."""
    # The glob `snapshot.*` must not match this name.
    prefix = f".partial-{_HOST_ID}-{os.getpid()}-{os.urandom(4).hex()}"
    temporary = path.with_name(f"{prefix}.{path.name}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        _remove_abandoned_files(path.parent)
        write(temporary)
        if not temporary.is_symlink():
            with io.FileIO(temporary) as file:
                os.fsync(file)
        temporary.replace(path)
    except (OSError, RuntimeError) as error:
        # torch reports a failed write as a RuntimeError about its archive.
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError):
            raise
        message = f"could not write {path}: {cause.strerror or cause}; earlier files are intact"
        raise OSError(cause.errno, message) from error
    finally:
        if os.path.lexists(temporary):
            temporary.unlink()


def _remove_abandoned_files(directory: Path) -> None:
    """Remove the temporary files of writers that were killed."""
    for name in os.listdir(directory):
        if writer := _TEMPORARY.match(name):
            with contextlib.suppress(OSError):  # Its writer or another job has removed the file.
                is_dead = writer["host"] == _HOST_ID and not _is_process_alive(int(writer["pid"]))
                idle_seconds = time.time() - (directory / name).lstat().st_ctime
                if is_dead or idle_seconds > _ABANDONED_AFTER_SECONDS:
                    (directory / name).unlink()


def _is_process_alive(pid: int) -> bool:
    try:
        os.getpgid(pid)
    except ProcessLookupError:
        return False
    return True
