"""Forwarding signals under `chainer-compat run --auto-resume`, until the trainers have saved.

A signal terminates bash and run.pl immediately, and a scheduler kills every process that outlives
the job's first process. A scheduler may also signal only that first process.
"""

import contextlib
import ctypes
import os
import signal
import sys
from pathlib import Path

_STOP_SIGNALS = {signal.SIGTERM, signal.SIGUSR1}
_FORWARDED_SIGNALS = {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGUSR2}
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


def fork_and_wait() -> None:
    """Fork, and return in the child. The parent exits when the job has ended. Linux only."""
    prctl, signals = ctypes.CDLL(None).prctl, {*_STOP_SIGNALS, *_FORWARDED_SIGNALS, signal.SIGCHLD}
    prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # Adopt orphaned descendants.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    if (command_pid := os.fork()) == 0:
        prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return
    stop_signal, status = 0, None
    while True:
        info = signal.sigwaitinfo(signals)
        if info.si_signo in _STOP_SIGNALS:
            stop_signal = stop_signal or info.si_signo
            _signal_descendants(info.si_signo)
        elif info.si_signo in _FORWARDED_SIGNALS:
            if status is not None:
                sys.exit(128 + info.si_signo)
            if info.si_code <= 0:  # The terminal signals the command directly.
                os.kill(command_pid, info.si_signo)
        exit_statuses, has_children = _reap_children()
        status = exit_statuses.get(command_pid, status)
        if status is None:
            continue
        is_stopping = stop_signal or status - 128 in _STOP_SIGNALS
        if not (is_stopping and has_children):
            sys.exit(128 + stop_signal if stop_signal and status else status)


def _reap_children() -> tuple[dict[int, int], bool]:
    """Return the shell-style exit status of each exited child by pid, and whether any remains."""
    exit_statuses = {}
    try:
        while (child := os.waitpid(-1, os.WNOHANG))[0]:
            code = os.waitstatus_to_exitcode(child[1])
            exit_statuses[child[0]] = code if code >= 0 else 128 - code
    except ChildProcessError:
        return exit_statuses, False
    return exit_statuses, True


def _signal_descendants(signal_number: int) -> None:
    """Signal parents before their children, so that no shell starts its next command."""
    signalled_pids: set[int] = set()
    for _ in range(3):  # A descendant may have forked since the last scan.
        for pid in _list_descendants():
            if pid not in signalled_pids:
                signalled_pids.add(pid)
                with contextlib.suppress(OSError):
                    os.kill(pid, signal_number)


def _list_descendants() -> list[int]:
    children: dict[int, list[int]] = {}
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError):
            parent = Path("/proc", pid, "stat").read_bytes().rpartition(b")")[2].split()[1]
            children.setdefault(int(parent), []).append(int(pid))
    pids = [os.getpid()]
    for parent_pid in pids:
        pids += children.get(parent_pid, [])
    return pids[1:]
