"""Handling SIGTERM and SIGUSR1 as a request to save and exit."""

import math
import os
import select
import signal
import threading
import time
from collections.abc import Callable
from typing import Any

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)
# One request can arrive several times: from the scheduler, and through each launcher in between.
DUPLICATE_SIGNAL_SECONDS = 2.0
_POLL_SECONDS = 0.5

_listeners: list["StopSignalListener"] = []
_fork_state = threading.local()


class SignalInterrupt(BaseException):
    """Raised in the main thread by a stop signal while `is_interruptible` is set."""


class StopSignalListener:
    """Records the first stop signal, and exits if one repeats after `DUPLICATE_SIGNAL_SECONDS`.

    A different signal never ends the process: Slurm preempts with SIGUSR1 and then SIGTERM.

    Args:
        callback: Called from a background thread after each signal, and every `_POLL_SECONDS`.

    Attributes:
        number: The first signal's number, or 0.
        is_interruptible: Whether a signal raises `SignalInterrupt`. Raising it clears this flag.
    """

    def __init__(self, callback: Callable[[], None]) -> None:
        self.number = 0
        self.is_interruptible = False
        self._callback = callback
        self._is_interrupt_deferred = False
        self._previous_handlers: dict[int, Any] = {}
        self._received: set[int] = set()

    def listen(self) -> None:
        if threading.current_thread() is not threading.main_thread():
            return  # Only the main thread can install signal handlers.
        # A handler runs only between two calls into torch. The pipe reports a signal at once.
        read_end, self._write_end = os.pipe()
        os.set_blocking(self._write_end, False)
        self._previous_wakeup_fd = signal.set_wakeup_fd(self._write_end, warn_on_full_buffer=False)
        self._previous_handlers = {n: signal.signal(n, self._handle_signal) for n in STOP_SIGNALS}
        _listeners.append(self)
        self._thread = threading.Thread(target=self._poll_pipe, args=(read_end,), daemon=True)
        self._thread.start()

    def _handle_signal(self, number: int, frame: object) -> None:
        self.number = self.number or number
        self._received.add(number)
        if self.is_interruptible and getattr(_fork_state, "mask", None) is not None:
            self._is_interrupt_deferred = True  # Python discards exceptions in at-fork hooks.
        elif self.is_interruptible:
            self.is_interruptible = False
            raise SignalInterrupt

    def _poll_pipe(self, read_end: int) -> None:
        first_times: dict[int, float] = {}
        poll = select.poll()
        poll.register(read_end, select.POLLIN)
        with open(read_end, "rb", buffering=0) as pipe:
            while True:
                numbers = pipe.read(64) if poll.poll(_POLL_SECONDS * 1000) else None
                if numbers == b"" or 0 in (numbers or b""):
                    return
                received = [number for number in numbers or b"" if number in STOP_SIGNALS]
                new_numbers = set(received) - first_times.keys()
                for number in received:
                    self.number = self.number or number
                    elapsed = time.monotonic() - first_times.get(number, math.inf)
                    if elapsed > DUPLICATE_SIGNAL_SECONDS:
                        os._exit(128 + number)
                if self._is_interrupt_deferred:
                    self._is_interrupt_deferred = False
                    first_times.pop(self.number, None)  # The signal is about to be sent again.
                    new_numbers.discard(self.number)
                    self.interrupt_main_thread()
                self._callback()
                # The callback writes to a file, and a duplicate may have been queued meanwhile.
                first_times |= dict.fromkeys(new_numbers, time.monotonic())

    def interrupt_main_thread(self) -> None:
        """Send the signal `number` to the main thread, if `is_interruptible` is set."""
        if self.is_interruptible and _listeners:
            signal.pthread_kill(threading.main_thread().ident or 0, self.number)

    def run_previous_handlers(self) -> None:
        """Call the program's own handlers. They may exit or requeue, so save the snapshot first."""
        while self._received:
            if callable(handler := self._previous_handlers.get(number := self._received.pop())):
                handler(number, None)

    def close(self) -> None:
        if self in _listeners:
            self._restore_handlers()
            os.write(self._write_end, b"\0")  # No EOF would arrive: workers share this descriptor.
            os.close(self._write_end)
            self._thread.join()

    def _restore_handlers(self) -> None:
        _listeners.remove(self)
        signal.set_wakeup_fd(self._previous_wakeup_fd)
        for number, handler in self._previous_handlers.items():
            if signal.getsignal(number) == self._handle_signal:
                signal.signal(number, signal.SIG_DFL if handler is None else handler)


def has_stop_signal() -> bool:
    """Return whether a listener has received a stop signal."""
    return any(listener.number for listener in _listeners)


def _block_before_fork() -> None:
    _fork_state.mask = None
    if _listeners and hasattr(signal, "sigwaitinfo"):
        _fork_state.mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        _fork_state.parent_pid = os.getpid()


def _unblock_in_parent() -> None:
    if _fork_state.mask is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, _fork_state.mask)
        _fork_state.mask = None


def _filter_in_child() -> None:
    """Make a loader's worker accept only its parent's signals, so that the step can finish."""
    while _listeners:
        _listeners[-1]._restore_handlers()
    if _fork_state.mask is not None:
        threading.Thread(
            target=_accept_signals, args=(_fork_state.parent_pid,), daemon=True
        ).start()


def _accept_signals(parent_pid: int) -> None:
    while True:
        info = signal.sigwaitinfo(STOP_SIGNALS)
        if info.si_pid in (parent_pid, os.getpid()) or os.getppid() != parent_pid:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [info.si_signo])
            signal.raise_signal(info.si_signo)
            signal.pthread_sigmask(signal.SIG_BLOCK, [info.si_signo])


os.register_at_fork(
    before=_block_before_fork, after_in_parent=_unblock_in_parent, after_in_child=_filter_in_child
)
