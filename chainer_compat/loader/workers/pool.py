"""Scheduling fetch tasks on workers, or running them in the main process."""

import functools
import itertools
import os
import time
import warnings
import weakref
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset
from torch.utils.data._utils.pin_memory import pin_memory

from chainer_compat.core.batch_memory import next_batch_getter
from chainer_compat.core.dataset_digest import DatasetContents
from chainer_compat.core.prefetch import PrefetchLookup, prefetch_lookup
from chainer_compat.loader.seeding import SeedPurpose, SeedScope
from chainer_compat.loader.transform import create_batch_job
from chainer_compat.loader.workers.fetcher import Fetcher
from chainer_compat.loader.workers.packed_list import pack_dataset
from chainer_compat.loader.workers.prefetcher import PREFETCH_DEPTH, Prefetcher
from chainer_compat.loader.workers.shared_memory import SegmentPool
from chainer_compat.loader.workers.tasks import FetchResult, FetchTask
from chainer_compat.loader.workers.worker_handle import WorkerHandle
from chainer_compat.loader.workers.worker_main import WorkerConfig

type FetchResults = Generator[FetchResult, None, None]
type _Schedule = Iterator[tuple[WorkerHandle, FetchTask]]


class WorkerPool:
    """Gives each `run_tasks` call its own workers, and reuses segments and persistent workers."""

    def __init__(self) -> None:
        self._active_runs: weakref.WeakSet[FetchResults] = weakref.WeakSet()
        self._idle_workers: list[WorkerHandle] = []
        self._idle_settings: DataLoader[Any] | None = None
        self._spare_segments: list[SegmentPool] = []
        self._pid = os.getpid()
        self.prefetcher: Prefetcher | None = None  # For the runs without workers.

    def __reduce__(self) -> tuple[Any, ...]:
        return WorkerPool, ()

    def run_tasks(
        self,
        settings: DataLoader[Any],
        tasks: Iterator[FetchTask],
        worker_count: int,
        seed: int,
        predicted_tasks: Iterable[FetchTask] = (),
    ) -> FetchResults:
        """Yield the results of `tasks` in order. Closing the generator releases its workers.

        `predicted_tasks` are those that probably follow `tasks`, and are only used to prefetch.
        """
        if worker_count:
            results = self._run_in_workers(settings, tasks, worker_count, seed)
        else:
            results = _run_in_process(settings, tasks, self.prefetcher, predicted_tasks)
        self._active_runs.add(results)
        return results

    def close(self) -> None:
        """Stop every worker and free the segments."""
        for results in list(self._active_runs):
            results.close()
        idle_workers, self._idle_workers, self._spare_segments = self._idle_workers, [], []
        _stop_workers(idle_workers)
        if self.prefetcher:
            self.prefetcher.close()

    def _run_in_workers(
        self, settings: DataLoader[Any], tasks: Iterator[FetchTask], worker_count: int, seed: int
    ) -> FetchResults:
        workers: list[WorkerHandle] = []
        is_reusable = False
        try:
            # Each worker begins its first batch while the next worker starts.
            ready_workers = self._acquire_workers(workers, settings, worker_count, seed)
            schedule = zip(itertools.cycle(ready_workers), tasks, strict=False)
            pending = deque(_send_tasks(schedule, worker_count * (settings.prefetch_factor or 2)))
            list(ready_workers)  # Starts the remainder, if there are fewer tasks than workers.
            while pending:
                # A local reference to the batch would keep its segment in use.
                yield _receive_and_prefetch(pending, schedule, settings)
            is_reusable = True
        except GeneratorExit:
            is_reusable = True
        finally:
            if is_reusable:
                self._release_workers(workers, settings)
            else:
                _stop_workers(workers)

    def _acquire_workers(
        self, workers: list[WorkerHandle], settings: DataLoader[Any], count: int, seed: int
    ) -> Iterator[WorkerHandle]:
        """Yield each worker as soon as it is ready, and append it to `workers`."""
        if self._pid != os.getpid():  # A forked copy must not use its parent's workers.
            self._pid, self._idle_workers, self._spare_segments = os.getpid(), [], []
        idle_workers, self._idle_workers = self._idle_workers, []
        if self._idle_settings is settings and len(idle_workers) == count:
            workers += idle_workers
            for worker in workers:
                while worker.is_busy:  # Discards the batches of an abandoned run.
                    worker.receive_result()
                yield worker
            return
        _stop_workers(idle_workers)
        fetcher = Fetcher(settings)
        if settings.worker_init_fn is None:  # A `worker_init_fn` may edit the batch list.
            fetcher.dataset = pack_dataset(fetcher.dataset)
        for worker_id in range(count):
            config = WorkerConfig(fetcher, settings.worker_init_fn, worker_id, count, seed)
            segment_pool = self._spare_segments.pop() if self._spare_segments else SegmentPool()
            workers.append(WorkerHandle(settings, config, segment_pool))
            yield workers[-1]

    def _release_workers(self, workers: list[WorkerHandle], settings: DataLoader[Any]) -> None:
        if settings.persistent_workers and not self._idle_workers:
            self._idle_workers, self._idle_settings = workers, settings
        else:
            _stop_workers(workers)
            self._spare_segments = [worker.segment_pool for worker in workers if not worker.is_busy]


def _send_tasks(schedule: _Schedule, count: int) -> Iterator[WorkerHandle]:
    for worker, task in itertools.islice(schedule, count):
        worker.send_task(task)
        yield worker


def _receive_and_prefetch(
    pending: deque[WorkerHandle], schedule: _Schedule, settings: DataLoader[Any]
) -> FetchResult:
    worker = pending.popleft()
    result = worker.receive_result()
    pending.extend(_send_tasks(schedule, 1))
    if not worker.is_busy and not settings.persistent_workers:
        worker.request_shutdown()  # Early, since a large process is slow to exit.
    return _pin_batch(result) if settings.pin_memory else result


def _stop_workers(workers: list[WorkerHandle]) -> None:
    for worker in workers:
        worker.request_shutdown()
    for worker in workers:
        worker.stop_process()


def _run_in_process(
    settings: DataLoader[Any],
    tasks: Iterator[FetchTask],
    prefetcher: Prefetcher | None,
    predicted_tasks: Iterable[FetchTask],
) -> FetchResults:
    fetcher, contents = Fetcher(settings), DatasetContents(settings.dataset)

    def read_utterances(task: FetchTask | None) -> list[Any]:
        if task is None or isinstance(settings.dataset, IterableDataset):
            return []
        indices = task.indices if fetcher.is_batched else [task.indices]
        try:
            return [pair for index in indices for pair in contents.get_utterances(index)]
        except (LookupError, TypeError):  # An invalid index raises when its own task runs.
            return []

    def run_task(tasks: tuple[Any, ...]) -> FetchResult:
        if prefetcher is None:
            return load_batch(tasks, None)
        look_up = None
        if (job := create_batch_job(fetcher.dataset, fetcher.collate_fn)) is None:
            look_up = functools.partial(prefetcher.look_up, fetcher.dataset, tasks)
        elif (batch := prefetcher.fetch_batch(fetcher.dataset, job, tasks)) is not None:
            return _pin_batch(FetchResult(batch)) if settings.pin_memory else FetchResult(batch)
        start_time = time.perf_counter()
        result = load_batch(tasks, look_up)
        prefetcher.loading_seconds += time.perf_counter() - start_time
        return result

    def load_batch(tasks: tuple[Any, ...], look_up: PrefetchLookup | None) -> FetchResult:
        getter_token = next_batch_getter.set(functools.partial(read_utterances, tasks[1]))
        lookup_token = prefetch_lookup.set(look_up)
        try:
            with SeedScope(SeedPurpose.BATCH, *tasks[0].seed_key):
                result = fetcher.fetch_batch(tasks[0].indices)
                return _pin_batch(result) if settings.pin_memory else result
        finally:
            next_batch_getter.reset(getter_token)
            prefetch_lookup.reset(lookup_token)

    if getattr(settings.batch_sampler, "batch_size", 0) != 1 or settings.batch_size != 1:
        # Only with a batch size of 1 is each task one element of the batch list.
        prefetcher = None
    tasks, copied_tasks = itertools.tee(tasks)
    upcoming = itertools.chain(
        copied_tasks, predicted_tasks if prefetcher else (), itertools.repeat(None)
    )
    depth = PREFETCH_DEPTH if prefetcher else 1
    window = deque(itertools.islice(upcoming, depth), maxlen=depth)
    for task in tasks:
        window.append(next(upcoming))
        yield run_task((task, *window))


def _pin_batch(result: FetchResult) -> FetchResult:
    if not torch.cuda.is_available():
        warnings.warn("pin_memory=True has no effect, since there is no GPU", stacklevel=1)
        return result
    return result._replace(batch=pin_memory(result.batch))
