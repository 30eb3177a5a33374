"""The main process's handle on one worker."""

import contextlib
import multiprocessing
import multiprocessing.util
import os
import select
import signal
import socket
import sys
import weakref
from collections import deque
from multiprocessing.process import BaseProcess
from typing import Any

from torch.utils.data import DataLoader

from chainer_compat.loader.workers import transport, worker_main
from chainer_compat.loader.workers.shared_memory import SegmentPool
from chainer_compat.loader.workers.tasks import FetchResult, FetchTask

# A worker detects its parent's exit when the socket closes, so no child may keep a copy open.
_parent_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def _close_parent_sockets() -> None:
    for sock in _parent_sockets:
        sock.close()


os.register_at_fork(after_in_child=_close_parent_sockets)


def _get_default_context() -> Any:
    method = multiprocessing.get_start_method()
    # Python 3.14 made forkserver the default, which cannot pickle a recipe's lambdas.
    is_new_default = method == "forkserver" and sys.version_info >= (3, 14)
    return multiprocessing.get_context("fork" if is_new_default else method)


class WorkerHandle:
    """A process that runs tasks in FIFO order. It stops when the handle is garbage-collected."""

    def __init__(
        self, settings: DataLoader[Any], config: worker_main.WorkerConfig, pool: SegmentPool
    ) -> None:
        self.segment_pool = pool
        self._pending_ids: deque[int] = deque()
        self._socket, child_socket = socket.socketpair()
        self._socket.setblocking(True)
        self._timeout = settings.timeout
        self._send_buffer = bytearray()
        _parent_sockets.add(self._socket)
        context = settings.multiprocessing_context or _get_default_context()
        method = context.get_start_method()
        if method != "fork":
            pool.segments.clear()  # Only a fork inherits the mappings.
        arguments = (child_socket, config, pool.segments)
        self._process = context.Process(target=worker_main.run_worker, args=arguments, daemon=True)
        # The child inherits the mask, and unblocks the signals once it ignores them. A fork server
        # would pass the mask on to every process that the program starts later.
        signals = () if method == "forkserver" else worker_main.IGNORED_SIGNALS
        previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, signals)
        try:
            with child_socket:
                self._process.start()
            # At exit this runs before multiprocessing sends SIGTERM and waits indefinitely.
            self.stop_process = multiprocessing.util.Finalize(
                self, _stop_process, (self._process, self._socket), exitpriority=0
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)

    @property
    def is_busy(self) -> bool:
        return bool(self._pending_ids)

    def send_task(self, task: FetchTask) -> None:
        segment_id = self.segment_pool.acquire_id()
        self._pending_ids.append(segment_id)
        is_mapped = segment_id in self.segment_pool.segments
        self._send_buffer += transport.encode_message((task, segment_id, is_mapped))
        self._flush_send_buffer()

    def _flush_send_buffer(self) -> None:
        # Never blocks, since the worker may itself be blocked on sending a batch.
        # `receive_result` reports a dead worker.
        with contextlib.suppress(BlockingIOError, ConnectionError):
            del self._send_buffer[: self._socket.send(self._send_buffer, socket.MSG_DONTWAIT)]

    def _wait_until_readable(self) -> None:
        poller = select.poll()
        while True:
            write_event = select.POLLOUT if self._send_buffer else 0
            poller.register(self._socket, select.POLLIN | write_event)
            if not (events := poller.poll(self._timeout * 1000 or None)):
                self._process.kill()
                raise RuntimeError(f"DataLoader timed out after {self._timeout:g} seconds")
            if events[0][1] != select.POLLOUT:
                return
            self._flush_send_buffer()

    def receive_result(self) -> FetchResult:
        """Return the result of the oldest task. If this raises, the worker is unusable."""
        self._wait_until_readable()
        try:
            message, descriptors = transport.receive_message(self._socket)
        except EOFError:
            raise RuntimeError(self._format_exit_message()) from None
        if isinstance(message, Exception):
            raise message
        segment_id = self._pending_ids.popleft()
        return transport.read_batch(self.segment_pool, segment_id, message, descriptors)

    def _format_exit_message(self) -> str:
        self._process.join(worker_main.SHUTDOWN_TIMEOUT)
        exit_code = self._process.exitcode
        cause = f"with code {exit_code}"
        if exit_code is not None and exit_code < 0:
            cause = f"on signal {-exit_code} ({signal.strsignal(-exit_code)})"
        if exit_code == -signal.SIGKILL:
            cause += ", as happens when the job runs out of memory"
        return f"DataLoader worker (pid {self._process.pid}) exited unexpectedly {cause}"

    def request_shutdown(self) -> None:
        self._socket.close()


def _stop_process(process: BaseProcess, sock: socket.socket) -> None:
    sock.close()
    try:
        process.join(worker_main.SHUTDOWN_TIMEOUT)
    finally:
        process.kill()
        process.join()
    process.close()
