"""Calling back before Python code in this process accesses certain files.

The trainer waits for its writes before each unknown extension or trigger. This guard covers the
code before which it cannot wait: the updater, the model, callbacks and other threads.
"""

import contextlib
import functools
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

_LISTING_EVENTS = ("os.listdir", "os.scandir")
# The number of leading arguments that are paths. A subprocess has none, and may access any file.
_PATH_COUNTS = {
    **dict.fromkeys(("open", "os.remove", "os.chmod", "os.truncate", *_LISTING_EVENTS), 1),
    **dict.fromkeys(("os.rename", "os.link"), 2),
    **dict.fromkeys(("subprocess.Popen", "os.system", "os.posix_spawn", "os.exec"), 0),
}
# These raise no audit event, so they are wrapped. `os.path` and `pathlib` call them.
_UNAUDITED_FUNCTIONS = ("stat", "lstat", "access")

_guards: list[tuple[set[Path], Callable[[], None]]] = []
_thread_state = threading.local()
os.register_at_fork(after_in_child=_guards.clear)


def resolve_parent(path: str | Path) -> Path:
    """Return the absolute form of `path`, without following a symlink that `path` itself is."""
    directory, name = os.path.split(path)
    return Path(os.path.realpath(directory), name)


@contextlib.contextmanager
def guard_files(paths: set[Path], callback: Callable[[], None]) -> Iterator[None]:
    """Call `callback` before an access to one of `paths`, or a listing of its directory.

    `paths` holds results of `resolve_parent`, and may change while the block runs.
    """
    _install_audit_hook()
    with contextlib.ExitStack() as cleanup:
        for name in _UNAUDITED_FUNCTIONS:
            cleanup.enter_context(_wrap_os_function(name))
        _guards.append(guard := (paths, callback))
        try:
            yield
        finally:
            _guards[:] = [other for other in _guards if other is not guard]


@contextlib.contextmanager
def suspend_guards() -> Iterator[None]:
    """Exempt the calling thread from all guards."""
    _thread_state.is_exempt = True
    try:
        yield
    finally:
        _thread_state.is_exempt = False


@functools.cache
def _install_audit_hook() -> None:
    sys.addaudithook(_check_event)  # It cannot be removed.


def _check_event(event: str, arguments: tuple[Any, ...]) -> None:
    if not _guards or event not in _PATH_COUNTS or getattr(_thread_state, "is_exempt", False):
        return
    with suspend_guards():
        accessed: set[Path] = set()
        for argument in arguments[: _PATH_COUNTS[event]]:
            with contextlib.suppress(OSError, TypeError, ValueError):  # Such as a descriptor.
                name = os.fsdecode("." if argument is None else argument)
                accessed |= {resolve_parent(name), Path(os.path.realpath(name))}
        for paths, callback in list(_guards):
            guarded = {path.parent for path in list(paths)} if event in _LISTING_EVENTS else paths
            if (not _PATH_COUNTS[event] or accessed & guarded) and not _is_finding_module():
                callback()


def _is_finding_module() -> bool:
    """Return whether this thread holds the global import lock, which a writer may need."""
    return any(
        frame.f_code.co_name == "_find_spec" and "importlib" in frame.f_code.co_filename
        for frame, _ in traceback.walk_stack(sys._getframe())
    )


@contextlib.contextmanager
def _wrap_os_function(name: str) -> Iterator[None]:
    function = getattr(os, name)

    @functools.wraps(function)
    def call_guarded(path: Any, *args: Any, **kwargs: Any) -> Any:
        _check_event("open", (path,))
        return function(path, *args, **kwargs)

    # `shutil` looks a function up in these sets before it passes the corresponding argument.
    all_features = os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks
    features = [functions for functions in all_features if function in functions]
    for functions in features:
        functions.add(call_guarded)
    setattr(os, name, call_guarded)
    try:
        yield
    finally:
        if getattr(os, name) is call_guarded:
            setattr(os, name, function)
        for functions in features:
            functions.discard(call_guarded)
