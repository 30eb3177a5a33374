import multiprocessing
import os
import signal
import threading
import time

import pytest
from torch.utils.data import DataLoader

from chainer_compat.training.auto_resume import signals as stop_signals
from chainer_compat.training.auto_resume.signals import StopSignalListener

FORK = multiprocessing.get_context("fork")


@pytest.fixture
def start_process():
    """Run a function in a new process group that has a `StopSignalListener`."""
    processes = []

    def start_process(function, callback=lambda: None):
        def main():
            os.setpgid(0, 0)
            (signals := StopSignalListener(callback)).listen()
            function(signals, child_end)

        parent_end, child_end = FORK.Pipe()
        processes.append(FORK.Process(target=main))
        processes[-1].start()
        assert parent_end.poll(60) and parent_end.recv() == "ready"
        return processes[-1], parent_end

    yield start_process
    for process in processes:
        process.kill()


def block_forever(signals, pipe):
    """No handler can run, as in a collective that hangs."""
    signal.pthread_sigmask(signal.SIG_BLOCK, stop_signals.STOP_SIGNALS)
    pipe.send("ready")
    time.sleep(60)


@pytest.mark.parametrize("number", stop_signals.STOP_SIGNALS)
def test_repeated_signal_ends_process_only_after_duplicate_window(
    start_process, monkeypatch, number
):
    monkeypatch.setattr(stop_signals, "DUPLICATE_SIGNAL_SECONDS", 0.7)
    process, _ = start_process(block_forever)
    for _ in range(2):
        os.kill(process.pid, number)
        time.sleep(0.02)
    process.join(1.2)
    assert process.is_alive()
    os.kill(process.pid, number)
    process.join(20)
    assert process.exitcode == 128 + number


@pytest.mark.parametrize("delay", [0, 0.5])
def test_sigterm_after_sigusr1_lets_process_save(start_process, monkeypatch, delay):
    def save_slowly(signals, pipe):
        pipe.send("ready")
        pipe.recv()
        time.sleep(0.3)
        pipe.send(signals.number)

    monkeypatch.setattr(stop_signals, "DUPLICATE_SIGNAL_SECONDS", 0.2)
    process, pipe = start_process(save_slowly)
    os.kill(process.pid, signal.SIGUSR1)
    time.sleep(delay)
    os.kill(process.pid, signal.SIGTERM)
    pipe.send("signalled")
    assert pipe.poll(30) and pipe.recv() in stop_signals.STOP_SIGNALS


def test_duplicate_signal_is_ignored_when_callback_is_slow(start_process, monkeypatch):
    def write_lock_file():
        if is_signalled.is_set():
            os.kill(os.getpid(), signal.SIGTERM)
            is_signalled.clear()
            time.sleep(0.4)

    def train(signals, pipe):
        pipe.send("ready")
        is_signalled.set()
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(1)

    monkeypatch.setattr(stop_signals, "DUPLICATE_SIGNAL_SECONDS", 0.2)
    is_signalled = threading.Event()
    process, _ = start_process(train, write_lock_file)
    process.join(20)
    assert process.exitcode == 0


@pytest.mark.parametrize("number", stop_signals.STOP_SIGNALS)
def test_workers_of_other_loaders_survive_signal_to_process_group(start_process, number):
    def train(signals, pipe):
        batches = iter(DataLoader(range(20), num_workers=1, multiprocessing_context=FORK))
        with FORK.Pool(1) as pool:  # Chainer's iterator has one, and ends it with SIGTERM.
            worker, first = pool.apply(os.getpid), int(next(batches))
            pipe.send("ready")
            while not signals.number:
                time.sleep(0.01)
            time.sleep(0.1)
            result = [first, *map(int, batches)], pool.apply(os.getpid) == worker
            pool.apply_async(time.sleep, [60])
            time.sleep(0.1)
        pipe.send(result)

    process, pipe = start_process(train)
    os.killpg(process.pid, number)
    assert pipe.poll(30) and pipe.recv() == (list(range(20)), True)


def test_signal_during_fork_interrupts_afterwards():
    signals = StopSignalListener(lambda: None)
    signals.listen()
    try:
        signals.is_interruptible = True
        stop_signals._block_before_fork()
        try:
            os.kill(os.getpid(), signal.SIGTERM)
        finally:
            stop_signals._unblock_in_parent()
        with pytest.raises(stop_signals.SignalInterrupt):
            time.sleep(30)
    finally:
        signals.close()
    assert signals.number == signal.SIGTERM
