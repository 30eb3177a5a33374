"""Speculative prefetching for one loader without workers. `core/prefetch.py` has the protocol."""

import io
import itertools
import os
import pickle
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from chainer_compat.core.cpu_count import count_usable_cpus
from chainer_compat.core.prefetch import PrefetchJob, prefetch_lookup
from chainer_compat.core.read_cache import suspend_caching
from chainer_compat.formats.file_versions import are_files_unchanged
from chainer_compat.loader.seeding import SeedPurpose, derive_seeds
from chainer_compat.loader.workers.prefetch_main import GENERATORS, PrefetchRequest
from chainer_compat.loader.workers.prefetch_process import (
    PendingReply,
    PrefetchProcess,
    get_shared_process,
)
from chainer_compat.loader.workers.tasks import FetchTask

PREFETCH_DEPTH = 2
# With fewer batches, the process starts only after this much time has been spent on loading.
MIN_BATCHES_TO_START, MIN_SECONDS_TO_START = 10, 0.1
# After this many consecutive misses, only this many batches of each period are prefetched.
_MAX_MISSES, _RETRY_PERIOD = 8, 256
_MAX_PENDING_REPLIES = 4 * PREFETCH_DEPTH
_TRUSTED_PACKAGES = frozenset(["builtins", "chainer_compat", "functools", "numpy", "pathlib"])
_WHOLE_BATCH = object()

type Tasks = Sequence[FetchTask | None]  # The current task, then the next ones if they are known.


class _Environment(NamedTuple):
    returns_draws: bool
    directory: str
    numpy_errors: Any


class _Call(NamedTuple):
    """Is unpickled as the result of `function`."""

    function: Callable[[], Any]

    def __reduce__(self) -> tuple[Any, ...]:
        return self.function, ()


class _Speculation(NamedTuple):
    argument: bytes
    batches: Sequence[Any]
    batch_key: object  # From `_get_immutable_key`.
    reply: PendingReply


class Prefetcher:
    """Runs the job of the current batch for the next batches, and validates each result at its use.

    A miss, for example after an edit of the entries, only means that the caller does the work.
    """

    def __init__(self) -> None:
        self.hit_count = 0
        self.loading_seconds = 0.0
        # Reusing a collected prefetcher's id frees its function, and open files, in the process.
        self._client_id = next(number for number in itertools.count() if number not in _clients)
        _clients[self._client_id] = self
        self._consecutive_misses = 0
        self._process: PrefetchProcess | None = None
        self._inputs: object = None  # All that a result depends on, other than its task and files.
        self._speculations: dict[object, _Speculation] = {}

    @classmethod
    def create(cls, dataset: Any) -> "Prefetcher | None":
        """Return a prefetcher for `dataset`, or None without a batch list or a second CPU."""
        batches = _get_batch_list(dataset)
        if batches is None or count_usable_cpus() < 2:
            return None
        prefetcher = cls()
        prefetcher._process = get_shared_process(may_start=len(batches) >= MIN_BATCHES_TO_START)
        return prefetcher

    def close(self) -> None:
        """Discard the results. The process ends when no other loader uses it."""
        self._process = self._inputs = None
        self._speculations.clear()

    def fetch_batch(self, dataset: Any, job: PrefetchJob, tasks: Tasks) -> Any:
        """Return the batch of `tasks[0]` or None. `job` is all the work that a batch needs."""
        value = self._take_result(dataset, job, tasks, _WHOLE_BATCH)
        return None if value is None else job.to_batch(value)

    def look_up(self, dataset: Any, tasks: Tasks, job: PrefetchJob, batch: Any) -> Any:
        """Implement `prefetch_lookup` while `dataset` runs `tasks[0]`, which has read `batch`."""
        prefetch_lookup.set(None)
        return self._take_result(dataset, job, tasks, batch)

    def _take_result(self, dataset: Any, job: PrefetchJob, tasks: Tasks, batch: Any) -> Any:
        """Return the result of `job` for `tasks[0]` or None, and submit the other `tasks`."""
        process, batches = self._get_ready_process(), _get_batch_list(dataset)
        if process is None or batches is None:
            return None
        self._consecutive_misses += 1
        if self._consecutive_misses % _RETRY_PERIOD > _MAX_MISSES:
            return None
        if sys.float_info.min / 2 == 0:  # `torch.set_flush_denormal` changes NumPy's results too.
            return None
        function = None
        try:
            environment = _Environment(batch is not _WHOLE_BATCH, os.getcwd(), np.geterr())
            if (inputs := (job.settings, environment)) != self._inputs:
                self._inputs, self._speculations = None, {}
                function = _pickle_trusted(job.create_function())
        except _PICKLING_ERRORS:
            return None
        value = None
        speculation = self._speculations.pop(_get_task_key(tasks[0]), None)
        if speculation and _has_same_argument(speculation, job, batches, tasks[0], batch):
            value = self._apply_reply(process.wait_for_reply(speculation.reply))
        previous, self._speculations = self._speculations, {}
        for task in filter(None, tasks[1:]):
            if (key := _get_task_key(task)) in previous:
                self._speculations[key] = previous[key]
                continue
            batch_key = _get_immutable_key(batches, task) if batch is _WHOLE_BATCH else None
            if batch_key is None:
                argument = _pickle_argument(job, _read_batch(batches, task))
            else:  # The manifest's JSON, which the prefetch process parses.
                argument = pickle.dumps(_Call(batches.encode_batch(task.indices[0])))
            if argument:
                seeds = derive_seeds(SeedPurpose.BATCH, *task.seed_key)[:2]
                request = PrefetchRequest(self._client_id, function, argument, seeds, *environment)
                reply = process.send_request(request)
                self._speculations[key] = _Speculation(argument, batches, batch_key, reply)
                function, self._inputs = None, inputs
        process.receive_abandoned(_MAX_PENDING_REPLIES)
        return value

    def _get_ready_process(self) -> PrefetchProcess | None:
        if threading.current_thread() is not threading.main_thread():
            return None
        if self._process is None or self._process.is_stopped:
            self.close()
            self._process = get_shared_process(self.loading_seconds >= MIN_SECONDS_TO_START)
        return self._process if self._process and self._process.poll_ready() else None

    def _apply_reply(self, reply: Any) -> Any:
        """If `reply` is valid, return its value and advance the generators as its job did."""
        if reply is None:
            return None
        value, file_versions, draws = reply
        for index, initial_hash, _ in draws:
            generator = GENERATORS[index]
            if generator.hash_state(generator.get_state()) != initial_hash:
                return None  # The dataset has drawn from the generator before this job.
        if not are_files_unchanged(file_versions):
            return None
        for index, _, final_state in draws:
            GENERATORS[index].set_state(final_state)
        self.hit_count += 1
        self._consecutive_misses = 0
        return value


_clients: weakref.WeakValueDictionary[int, Prefetcher] = weakref.WeakValueDictionary()


def _get_batch_list(dataset: Any) -> Any:
    """Return the `data` of a TransformDataset, if indexing it runs no user code."""
    data = getattr(dataset, "__dict__", {}).get("data")
    is_internal = type(data).__module__.startswith("chainer_compat.")
    return (
        data
        if type(data) in (list, tuple) or (is_internal and isinstance(data, Sequence))
        else None
    )


def _get_task_key(task: Any) -> object:
    return task.seed_key, task.indices[0]


def _get_immutable_key(batches: Any, task: Any) -> object:
    """Return a key that determines the contents of the batch of `task`, or None."""
    is_valid = hasattr(batches, "encode_batch") and task.indices[0] in range(len(batches))
    return batches.get_immutable_key(task.indices[0]) if is_valid else None


def _has_same_argument(
    speculation: _Speculation, job: PrefetchJob, batches: Sequence[Any], task: Any, batch: Any
) -> bool:
    if batch is _WHOLE_BATCH:
        if (key := speculation.batch_key) is not None:
            return speculation.batches is batches and key == _get_immutable_key(batches, task)
        batch = _read_batch(batches, task)
    return speculation.argument == _pickle_argument(job, batch)


def _read_batch(batches: Sequence[Any], task: FetchTask) -> Any:
    """Return the `(id, entry)` pairs of `task`, or None if the loader would raise for them."""
    try:
        with suspend_caching():
            return batches[task.indices[0]]
    except (LookupError, TypeError, ValueError):
        return None


_PICKLING_ERRORS = (pickle.PicklingError, OSError, RecursionError, TypeError, ValueError)


class _TrustedPickler(pickle.Pickler):
    """Rejects every object whose pickling or use would run code outside `_TRUSTED_PACKAGES`."""

    def reducer_override(self, value: Any) -> Any:
        # Called only for classes, functions and instances of types that are not built in.
        is_definition = isinstance(value, type) or type(value).__module__ == "builtins"
        module = getattr(value, "__module__", None) if is_definition else type(value).__module__
        if (module or "builtins").partition(".")[0] not in _TRUSTED_PACKAGES:
            raise pickle.PicklingError(f"{module} is not a trusted module")
        return NotImplemented


def _pickle_trusted(value: Any, is_canonical: bool = False) -> bytes:
    """Pickle `value`. With `is_canonical`, the bytes do not depend on the identity of objects."""
    file = io.BytesIO()
    pickler = _TrustedPickler(file, pickle.HIGHEST_PROTOCOL)
    pickler.fast = is_canonical
    pickler.dump(value)
    return file.getvalue()


def _pickle_argument(job: PrefetchJob, batch: Any) -> bytes | None:
    try:
        return _pickle_trusted(job.get_argument(batch), is_canonical=True)
    except _PICKLING_ERRORS:
        return None
