"""The entry point of a worker process."""

import contextlib
import functools
import gc
import multiprocessing
import os
import random
import select
import signal
import socket
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data._utils import worker as torch_worker

from chainer_compat.loader.seeding import SeedPurpose, seed_cpu
from chainer_compat.loader.workers import transport
from chainer_compat.loader.workers.fetcher import Fetcher
from chainer_compat.loader.workers.shared_memory import Segment

# Schedulers and terminals send these to the entire process group. Only the main process handles
# them, since it may need another batch before it saves. If it exits, the workers exit too.
IGNORED_SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
# Seconds in which a worker may finish its batch at shutdown, in case the dataset is writing a file.
SHUTDOWN_TIMEOUT = 5


class WorkerConfig(NamedTuple):
    fetcher: Fetcher
    init_fn: Callable[[int], None] | None
    id: int
    num_workers: int
    base_seed: int


def run_worker(sock: socket.socket, config: WorkerConfig, segments: dict[int, Segment]) -> None:
    """Reply to each `FetchTask` with a `BatchMessage`, until the main process closes `sock`."""
    for signal_number in IGNORED_SIGNALS:
        signal.signal(signal_number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, IGNORED_SIGNALS)
    sock.setblocking(True)
    # A thread detects the closed socket even while the dataset blocks.
    threading.Thread(target=_exit_on_hangup, args=(sock.fileno(),), daemon=True).start()
    with contextlib.suppress(ConnectionError, EOFError):
        try:
            _initialize_worker(config)
        except Exception as error:
            transport.send_message(sock, transport.make_picklable_error(error))
            return
        writer = transport.BatchWriter(segments)
        while True:
            (task, segment_id, is_mapped), _ = transport.receive_message(sock)
            seed_cpu(SeedPurpose.BATCH, *task.seed_key)
            fetch_batch = functools.partial(config.fetcher.fetch_batch, task.indices)
            message, descriptors = writer.write_batch(segment_id, is_mapped, fetch_batch)
            transport.send_message(sock, message, descriptors)
            for descriptor in descriptors:
                os.close(descriptor)


def _exit_on_hangup(descriptor: int) -> None:
    poller = select.poll()
    poller.register(descriptor, select.POLLHUP)
    poller.poll()
    parent: Any = multiprocessing.parent_process()
    parent.join(SHUTDOWN_TIMEOUT)  # Returns immediately if the parent has died.
    os._exit(1)


def _initialize_worker(config: WorkerConfig) -> None:
    # A garbage collection would write to, and so copy, every page of inherited objects.
    gc.freeze()
    torch.set_num_threads(1)
    np.random.set_bit_generator(np.random.MT19937(0))  # In case the program has chosen another.
    # A `worker_init_fn` may draw from the global generators, or seed the dataset's from them.
    seed = config.base_seed + config.id
    random.seed(seed)
    torch.default_generator.manual_seed(seed)
    # NumPy is seeded twice: stored states resume exactly only with the resulting sequence.
    np.random.seed(torch_worker._generate_state(config.base_seed, config.id))
    np.random.set_state(dict(np.random.MT19937(np.random.randint(2**31)).state))
    # torch has no public way to set the result of `get_worker_info()`.
    torch_worker._worker_info = torch_worker.WorkerInfo(
        id=config.id, num_workers=config.num_workers, seed=seed, dataset=config.fetcher.dataset
    )
    if config.init_fn is not None:
        config.init_fn(config.id)
