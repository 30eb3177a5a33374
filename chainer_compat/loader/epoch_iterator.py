"""One rank's batches of one epoch."""

import inspect
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from msgspec.structs import replace

from chainer_compat.core.dataset_digest import DatasetContents
from chainer_compat.core.distributed import get_process_count
from chainer_compat.core.last_batch import record_batch
from chainer_compat.core.utterances import EmptyBatch
from chainer_compat.loader.sampling.epoch_indices import EpochIndices
from chainer_compat.loader.sampling.index_source import IndexSource
from chainer_compat.loader.sampling.sampler_state import SamplerState
from chainer_compat.loader.seeding import SeedPurpose, derive_seeds, draw_seed
from chainer_compat.loader.state.migration import has_same_digests
from chainer_compat.loader.state.schema import EpochPosition, LoaderState
from chainer_compat.loader.workers.pool import FetchResults, WorkerPool
from chainer_compat.loader.workers.tasks import FetchResult, FetchTask


class EpochIterator:
    """Fetches the batches of an epoch from `position` onward, without reading earlier ones.

    `open` samples the epoch. Workers start with the first batch, and restart after `close`.
    """

    def __init__(
        self, source: IndexSource, pool: WorkerPool, state: LoaderState, position: EpochPosition
    ) -> None:
        self.source = source
        self.position = position
        self.is_open = False
        self.is_in_use = False  # By a `LoopIterator`.
        self.sampler_state: SamplerState = {}  # From before the epoch was sampled.
        self._pool = pool
        self._state = state
        self._indices = EpochIndices([], None, False, 1)
        self._contents_digest = 0
        self._results: FetchResults | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_results": None, "is_in_use": False}  # A copy has its own workers.

    def open(self, set_epoch: bool) -> None:
        """Sample the epoch, after calling the sampler's `set_epoch` if `set_epoch` is true."""
        size = self._sample_epoch(set_epoch)
        data_size = self.source.get_data_size()
        self.position = replace(self.position, data_size=data_size, epoch_size=size)
        self.is_open = True

    def _sample_epoch(self, set_epoch: bool) -> int:
        sampled = self.source.sample_epoch(self._state.seed, self.position, set_epoch)
        self._indices, self.sampler_state = sampled
        return len(self._indices)

    @property
    def remaining_steps(self) -> int:
        batch_count = self.position.epoch_size - self.position.consumed_count
        return self.source.sharding.count_steps(batch_count)

    def fetch_next(self, substitute_last: bool) -> FetchResult | None:
        """Return the next result that is not an `EmptyBatch`, or None if the epoch ends first.

        An empty batch is skipped. Another batch is substituted instead if the ranks are in
        lockstep, or, with `substitute_last`, at the last step. An entirely empty epoch is an error.
        """
        is_epoch_start = self.position.current_position == 0
        while isinstance((result := self._fetch_step(substitute_last)).error, EmptyBatch):
            if not self.remaining_steps:
                return result if is_epoch_start else None
        return result

    def _fetch_step(self, substitute_last: bool) -> FetchResult:
        """Advance by one step and return its result. If this raises, `position` is unchanged."""
        number, sharding = self._batch_number, self.source.sharding
        if self._results is None or not self._is_running:
            end = number + self.remaining_steps * sharding.world_size
            numbers = range(number, end, sharding.world_size)
            tasks = _make_tasks(self._indices, self._seed_key, numbers, self.position.is_evaluation)
            predicted = _predict_next_epoch(self.source, self._state.seed, self.position)
            self._results = self._run_tasks(tasks, self.source.settings.num_workers, predicted)
        result = next(self._results)
        if is_last := self.remaining_steps == 1:
            self.close()
        is_empty = isinstance(result.error, EmptyBatch)
        if is_empty and (self._is_lockstep or (is_last and substitute_last)):
            try:
                number, result = self._fetch_substitute() or (number, result)
            except BaseException:
                self.close()  # `_results` is one batch ahead of `position`.
                raise
        record_batch(self.source.dataset, self._indices[number])
        self.position = self.position.to_next_step()
        return result

    def close(self) -> None:
        results, self._results = self._results, None
        if results is not None:
            results.close()

    @property
    def _batch_number(self) -> int:
        return self.position.consumed_count + self.source.sharding.rank

    @property
    def _is_running(self) -> bool:
        results = self._results
        return results is not None and inspect.getgeneratorstate(results) != "GEN_CLOSED"

    @property
    def _is_lockstep(self) -> bool:
        """Whether other ranks would block if this rank skipped a step."""
        sharding = self.source.sharding
        return sharding.pad and max(sharding.world_size, get_process_count()) > 1

    @property
    def _seed_key(self) -> tuple[int, int, int]:
        return self._state.seed, self.position.epoch, self.source.rank

    def _run_tasks(
        self, tasks: Iterator[FetchTask], worker_count: int, predicted: Iterable[FetchTask] = ()
    ) -> FetchResults:
        _, _, torch_seed = derive_seeds(SeedPurpose.WORKER, *self._seed_key)
        base_seed = draw_seed(torch.Generator().manual_seed(torch_seed))
        return self._pool.run_tasks(self.source.settings, tasks, worker_count, base_seed, predicted)

    def _fetch_substitute(self) -> tuple[int, FetchResult] | None:
        """Return the number and result of the next nonempty batch, wrapping around the epoch."""
        numbers = range(self._batch_number + 1, self._batch_number + len(self._indices))
        results = self._run_tasks(_make_tasks(self._indices, self._seed_key, numbers), 0)
        pairs = zip(numbers, results, strict=True)
        return next(((n, r) for n, r in pairs if not isinstance(r.error, EmptyBatch)), None)

    def get_saved_position(self) -> EpochPosition:
        """Return `position`, with its digests if the epoch is open."""
        if not self.is_open:
            return self.position
        if not self._contents_digest:  # Cached, since it reads every utterance id.
            self._contents_digest = DatasetContents(self.source.dataset).compute_ordered_digest()
        return replace(
            self.position, order_digest=self._order_digest, contents_digest=self._contents_digest
        )

    @property
    def _order_digest(self) -> int:
        return self._indices.digest

    def reopen(self, set_epoch: bool) -> None:
        """Sample a saved epoch again. Raise ValueError if it does not match the saved digests."""
        saved = self.position
        with self.source.tracker.use_state(self.sampler_state):
            self.open(set_epoch)
        if not saved.order_digest:
            return
        current = self.get_saved_position()
        if (saved.data_size, saved.epoch_size) != (current.data_size, current.epoch_size):
            change = f"there are now {current.data_size} items in {current.epoch_size} batches"
        elif not has_same_digests(saved, current, self.source.dataset):
            change = "the batches now hold other items or come in another order"
        else:
            return
        self.position, self.is_open, self._contents_digest = saved, False, 0
        raise ValueError(
            f"the data has changed: the state was saved at position {saved.current_position} of "
            f"epoch {saved.epoch}, over {saved.data_size} items in {saved.epoch_size} batches, "
            f"and {change}; resume with the same data and batching, or from the end of an epoch"
        )


def _predict_next_epoch(
    source: IndexSource, seed: int, position: EpochPosition
) -> Iterator[FetchTask]:
    """Yield the tasks of the epoch or evaluation after `position`, if no setting changes."""
    if source.sampler is not None:  # The user's sampler must not run early.
        return
    if position.is_evaluation:
        start = replace(position.to_epoch_start(0), reset_index=position.reset_index + 1)
    else:
        start = position.to_epoch_start(position.epoch + 1)
    indices, sharding = source.peek_epoch(seed, start), source.sharding
    numbers = range(sharding.rank, len(indices), sharding.world_size)
    yield from _make_tasks(indices, (seed, start.epoch, source.rank), numbers, start.is_evaluation)


def _make_tasks(
    indices: EpochIndices, seed_key: tuple[int, ...], numbers: range, is_evaluation: int = False
) -> Iterator[FetchTask]:
    for number in numbers:
        # In evaluation, a batch has the same augmentation at any position in the epoch.
        batch_key = indices.get_unshuffled_number(number) if is_evaluation else number
        yield FetchTask((*seed_key, batch_key), indices[number])
