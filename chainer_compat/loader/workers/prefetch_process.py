"""The main process's handle on the prefetch process, which all its loaders share.

The process is a new interpreter and not a fork. It therefore inherits no CUDA context, lock or
thread pool, and retains no copy of the pages that the trainer later writes.
"""

import logging
import os
import select
import signal
import socket
import subprocess
import sys
import weakref
from collections import deque
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from chainer_compat.loader.workers import prefetch_main, transport
from chainer_compat.loader.workers.prefetch_main import PrefetchRequest
from chainer_compat.loader.workers.shared_memory import SegmentPool
from chainer_compat.loader.workers.worker_main import IGNORED_SIGNALS

logger = logging.getLogger(__name__)

# The prefetched batches of a training and a validation loader, and those in use.
_MAX_REFERENCED_SEGMENTS = 8
_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[2:]; "
    f"from {prefetch_main.__name__} import serve_requests; serve_requests(int(sys.argv[1]))"
)


@dataclass
class PendingReply:
    """The reply to one request. `value` stays None if the request or the process fails."""

    segment_id: int
    is_received: bool = False
    value: Any = None


class PrefetchProcess:
    """Runs requests in FIFO order. It is killed when the handle is garbage-collected."""

    def __init__(self) -> None:
        self._is_ready = False
        self._segment_pool = SegmentPool(_MAX_REFERENCED_SEGMENTS)
        self._pending: deque[PendingReply] = deque()
        self._socket, child_socket = socket.socketpair()
        self._socket.setblocking(True)
        # -S skips `sitecustomize` and the .pth files, whose entries are in `sys.path` already.
        paths = [*map(str, sys.path), str(Path(__file__).parents[3])]
        command = [sys.executable, "-S", "-c", _PROGRAM, str(child_socket.fileno()), *paths]
        # The child inherits the mask and keeps it, so only the main process handles stop signals.
        previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, IGNORED_SIGNALS)
        try:
            with child_socket:
                self._process = subprocess.Popen(
                    command, stdin=subprocess.DEVNULL, pass_fds=[child_socket.fileno()]
                )
            self.stop = weakref.finalize(self, _stop_process, self._process, self._socket)
        except OSError:
            self._socket.close()
            raise
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)
        _processes.add(self)

    @property
    def is_stopped(self) -> bool:
        return not self.stop.alive

    def poll_ready(self) -> bool:
        """Return whether the process accepts requests, without waiting for it to start."""
        if not (self._is_ready or self.is_stopped):
            poller = select.poll()
            poller.register(self._socket, select.POLLIN)
            if poller.poll(0):
                with _StopOnError(self):
                    transport.receive_message(self._socket)
                    self._is_ready = True
        return self._is_ready and not self.is_stopped

    def send_request(self, request: PrefetchRequest) -> PendingReply:
        reply = PendingReply(self._segment_pool.acquire_id())
        is_mapped = reply.segment_id in self._segment_pool.segments
        with _StopOnError(self):
            self._pending.append(reply)
            data = transport.encode_message((tuple(request), reply.segment_id, is_mapped))
            # A recipe may have restored the default action of SIGPIPE, which ends the process.
            self._socket.sendall(data, getattr(socket, "MSG_NOSIGNAL", 0))
        return reply

    def wait_for_reply(self, reply: PendingReply) -> Any:
        """Return the value of `reply`, after receiving all the replies that precede it."""
        with _StopOnError(self):
            while not (reply.is_received or self.is_stopped):
                fields, descriptors = transport.receive_message(self._socket)
                oldest, message = self._pending.popleft(), transport.BatchMessage(*fields)
                result = transport.read_batch(
                    self._segment_pool, oldest.segment_id, message, descriptors
                )
                oldest.value, oldest.is_received = result.batch, True
        return reply.value

    def receive_abandoned(self, max_pending: int) -> None:
        """Receive the oldest replies until `max_pending` are left, which bounds their memory."""
        if len(self._pending) > max_pending:
            self.wait_for_reply(self._pending[-max_pending - 1])


class _StopOnError:
    """Stops `process` after any exception, since a message may be incomplete.

    A failure of the process is logged and suppressed. Others, such as Ctrl-C, propagate.
    """

    def __init__(self, process: PrefetchProcess) -> None:
        self._process = process

    def __enter__(self) -> None:
        pass

    def __exit__(self, error_type: object, error: BaseException | None, trace: object) -> bool:
        if error is None:
            return False
        was_running = not self._process.is_stopped
        self._process.stop()
        # A TimeoutError is an OSError, but it comes from the program's own signal handler.
        is_failure = isinstance(error, EOFError | OSError) and not isinstance(error, TimeoutError)
        if is_failure and was_running:
            report_failure(str(error) or "it has exited")
        return is_failure


_processes: weakref.WeakSet[PrefetchProcess] = weakref.WeakSet()
_has_failed = False


def report_failure(cause: str) -> None:
    global _has_failed
    _has_failed = True
    logger.warning("The prefetch process failed, so the trainer will load its batches: %s", cause)


def get_shared_process(may_start: bool) -> PrefetchProcess | None:
    """Return the running process, or else start one if `may_start` and none has failed before."""
    process = next((process for process in _processes if not process.is_stopped), None)
    if process is None and may_start and not _has_failed:
        try:
            return PrefetchProcess()
        except OSError as error:
            report_failure(str(error))
    return process


def _stop_process(process: subprocess.Popen[bytes], sock: socket.socket) -> None:
    sock.close()
    process.kill()  # In a fork, `kill` finds that `process` is not a child, and does nothing.
    process.wait()


def _release_in_fork() -> None:
    # The prefetch process detects its parent's exit only if no fork keeps the socket open.
    for process in _processes:
        process.stop()


os.register_at_fork(after_in_child=_release_in_fork)
