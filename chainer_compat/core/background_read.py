"""Reading a file in a forked process, so that the result is ready when this process needs it."""

import contextlib
import multiprocessing
import os
import pickle
import tempfile
from collections.abc import Callable
from typing import IO, Any

# The process and the file that receives its pickled result, by `_make_key`.
_reads: dict[tuple[object, ...], tuple[multiprocessing.process.BaseProcess, IO[bytes]]] = {}


def start_read(name: str, path: str, read: Callable[[Any], Any]) -> None:
    """Call `read(file)` in a forked process. Any failure only leaves no result under `name`."""
    with contextlib.suppress(OSError), open(path, "rb") as file:
        key = _make_key(name, os.fstat(file.fileno()))
        output = tempfile.TemporaryFile()  # noqa: SIM115
        process = multiprocessing.get_context("fork").Process(
            target=_write_result, args=(file, read, output), daemon=True
        )
        process.start()
        _reads[key] = process, output


def take_result(name: str, status: os.stat_result) -> Any:
    """Wait for the result of the read `name`, if its file had `status`. Otherwise return None."""
    if (key := _make_key(name, status)) not in _reads:
        return None
    process, output = _reads.pop(key)
    process.join()
    with output:
        output.seek(0)
        try:
            return pickle.load(output)
        except (EOFError, pickle.UnpicklingError):  # The process failed or was killed.
            return None


def _write_result(file: IO[bytes], read: Callable[[Any], Any], output: IO[bytes]) -> None:
    # After a failure the parent reads the file itself, and reports the error.
    with contextlib.suppress(BaseException), output:
        pickle.dump(read(file), output, pickle.HIGHEST_PROTOCOL)


def _make_key(name: str, status: os.stat_result) -> tuple[object, ...]:
    """Any write to the file changes the key, and only the process that forked can wait."""
    times = status.st_mtime_ns, status.st_ctime_ns
    return name, os.getpid(), status.st_dev, status.st_ino, status.st_size, times
