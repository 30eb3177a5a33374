"""Writing an iteration's files in a background thread, in the order of their submission."""

import copy
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from chainer_compat.training.output.access_guard import guard_files, resolve_parent, suspend_guards

if TYPE_CHECKING:
    from chainer_compat.training.output.staging import StagingArea

type Task = Callable[[], object]


class WriteQueue:
    """Collects the writes of one iteration, which `start` passes to a thread as one batch.

    Only one batch exists at a time, so there is at most one staged copy of the training state. A
    failed task cancels the rest of its batch, and `poll` or `wait` then raises its exception.

    Attributes:
        is_deferring: Whether writes are queued. Otherwise they complete before their call returns.
            While tasks are queued, the tensors that they have staged must not change.
    """

    def __init__(self) -> None:
        self.is_deferring = False
        self._queued: list[tuple[Path, Task]] = []
        self._staging: StagingArea | None = None
        self._is_idle = threading.Event()
        self._is_idle.set()
        self._error: BaseException | None = None
        self._guarded_paths: set[Path] = set()
        self._guard = ExitStack()
        self._owner = os.getpid(), threading.get_ident()

    def __reduce__(self) -> tuple[Any, ...]:
        return WriteQueue, ()  # A deep copy of a Trainer starts with no pending write.

    @contextmanager
    def defer_writes(self, is_deferring: bool = True) -> Iterator[None]:
        """Set `is_deferring` for the block, and `start` its writes afterwards."""
        self.is_deferring = is_deferring
        try:
            yield
        finally:
            self.is_deferring = False
            self.start()

    def save(
        self, path: Path, contents: Any, write: Callable[[Any], object], inputs: Iterable[Path] = ()
    ) -> None:
        """Call `write(contents)`, or queue that call with a copy of `contents`.

        `write` creates the file `path`, and reads the files `inputs`. It replaces the tasks for
        `path` that have not started.
        """
        if self.is_deferring:
            self._join()
            self.poll()
            try:
                staged = self._stage(contents)
            except (copy.Error, MemoryError, OSError, RuntimeError, TypeError):
                pass  # There is no memory for a copy, or an object does not support `deepcopy`.
            else:
                key = resolve_parent(path)
                self._queued = [item for item in self._queued if item[0] != key]
                self._enqueue(path, partial(write, staged), inputs)
                return
        self.wait()
        write(contents)

    def run_after_queued(self, path: Path, task: Task) -> None:
        """Call `task`, which accesses the file `path`, once all earlier tasks have succeeded."""
        if self._queued:
            self._enqueue(path, task, ())
        else:
            self.wait()
            task()

    def is_queued(self, path: Path) -> bool:
        return any(key == resolve_parent(path) for key, _ in self._queued)

    def start(self) -> None:
        """Pass the queued tasks to a new thread."""
        if not self._queued:
            return
        tasks, self._queued = [task for _, task in self._queued], []
        if self._staging:
            self._staging.invalidate_copies()
        is_idle = threading.Event()
        # The thread is no daemon, so that the interpreter's exit waits for it.
        threading.Thread(target=self._run_tasks, args=(tasks, is_idle), daemon=False).start()
        self._is_idle = is_idle

    def poll(self) -> None:
        """Raise the exception of a task that has failed, once."""
        if self._guarded_paths and not self._queued and self._is_idle.is_set():
            self._guard.close()
            self._guarded_paths.clear()
        if self._error:
            error, self._error = self._error, None
            raise error

    def drain(self) -> None:
        """Return when all tasks have ended, and leave any exception to `poll`."""
        if self._owner == (os.getpid(), threading.get_ident()):
            self.start()
        self._join()

    def wait(self) -> None:
        """Return when all files are complete, or raise the exception of a failed task."""
        self.drain()
        self.poll()

    def close(self) -> None:
        """Call `wait`, and free the staging buffers."""
        self.is_deferring, self._staging = False, None
        self.wait()

    def _join(self) -> None:
        if self._owner[0] == os.getpid():  # A forked child has no writer thread.
            self._is_idle.wait()

    def _stage(self, contents: Any) -> Any:
        from chainer_compat.training.output.staging import StagingArea

        self._staging = self._staging or StagingArea()
        if not self._queued:
            self._staging.recycle_buffers()
        return self._staging.copy_value(contents)

    def _enqueue(self, path: Path, task: Task, inputs: Iterable[Path]) -> None:
        if not self._guarded_paths:
            self._owner = os.getpid(), threading.get_ident()
            self._guard.enter_context(guard_files(self._guarded_paths, self.drain))
        self._guarded_paths.update(list(map(resolve_parent, [path, *inputs])))
        self._queued.append((resolve_parent(path), task))

    def _run_tasks(self, tasks: list[Task], is_idle: threading.Event) -> None:
        try:
            with suspend_guards():
                while tasks:
                    tasks.pop(0)()
        except BaseException as error:
            self._error = error
        finally:
            is_idle.set()
