"""Jobs in their own process group, which receive signals as from a scheduler."""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import time

import pytest

from chainer_compat import TransformDataset
from tests.loader.support import make_loader, take_batches

FORK = multiprocessing.get_context("fork")


@contextlib.contextmanager
def start_job(function):
    """Run `function(pipe)` in a new session, and yield the process and the pipe's read end."""
    read_end, write_end = FORK.Pipe(duplex=False)
    process = FORK.Process(target=lambda: (os.setsid(), function(write_end)))
    process.start()
    write_end.close()
    try:
        yield process, read_end
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.join()


def wait_for_eof(pipe):
    """Return whether `pipe` reaches EOF, as it does once the job and its workers have exited."""
    try:
        while pipe.poll(20):
            pipe.recv()
    except EOFError:
        return True
    return False


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT])
def test_loading_continues_after_handled_group_signal(signal_number):
    def read_item(index):
        # As a `sox ... |` entry would, this reads from a command that receives the signal too.
        command = f"kill -{int(signal_number)} 0; echo {index}"
        return int(subprocess.check_output(command, shell=True))

    def run_job(pipe):
        handled = set()
        signal.signal(signal_number, lambda *_: handled.add(os.getpid()))
        loader = make_loader(TransformDataset(range(4), read_item), num_workers=2, collate_fn=sum)
        pipe.send((take_batches(loader, 10), handled))

    with start_job(run_job) as (process, pipe):
        assert pipe.recv() == ([0, 1, 2, 3, 0, 1, 2, 3, 0, 1], {process.pid})
        assert wait_for_eof(pipe)  # Although the job did not stop its workers.


def test_signal_during_worker_startup_loses_no_batch():
    def run_job(pipe):
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        os.register_at_fork(after_in_child=lambda: os.kill(os.getpid(), signal.SIGTERM))
        pipe.send(list(make_loader(range(3), num_workers=2, collate_fn=sum)))

    with start_job(run_job) as (_, pipe):
        assert pipe.recv() == [0, 1, 2]


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGKILL])
@pytest.mark.parametrize("blocked_in", ["dataset", "worker_init_fn"])
def test_workers_exit_with_parent(signal_number, blocked_in):
    def run_job(pipe):
        def block_worker(_):
            pipe.send("hanging")
            time.sleep(600)

        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        init_fn = block_worker if blocked_in == "worker_init_fn" else None
        next(
            make_loader(
                TransformDataset(range(9), block_worker), num_workers=2, worker_init_fn=init_fn
            )
        )

    with start_job(run_job) as (process, pipe):
        assert pipe.recv() == pipe.recv() == "hanging"
        (os.killpg if signal_number == signal.SIGTERM else os.kill)(process.pid, signal_number)
        assert wait_for_eof(pipe)
