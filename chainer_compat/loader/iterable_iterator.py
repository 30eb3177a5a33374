"""One epoch of an IterableDataset, which can only be read from its start."""

import contextlib
import copy
import itertools

from msgspec.structs import replace

from chainer_compat.core.last_batch import clear_last_batch
from chainer_compat.core.protocols import EpochSampler
from chainer_compat.loader.digests import compute_digest
from chainer_compat.loader.epoch_iterator import EpochIterator
from chainer_compat.loader.workers.tasks import FetchResult, FetchTask, RestartRequest


class IterableEpochIterator(EpochIterator):
    """Reads one batch ahead, since with workers `len(dataset)` does not identify the last batch."""

    _restart_request = RestartRequest(None)
    _next_result: FetchResult | None = None
    _declared_length = _error_count = 0

    def _sample_epoch(self, set_epoch: bool) -> int:
        dataset, position = self.source.dataset, self.position
        if set_epoch and self.source.sets_epoch and isinstance(dataset, EpochSampler):
            dataset.set_epoch(position.epoch)
            if self._state.iterable_workers:
                self._restart_request = RestartRequest(position.epoch)
        self._declared_length = self.source.get_declared_length() or 0
        # Each worker's partial last batch can make an epoch longer than declared.
        return max(self._declared_length, position.epoch_size if position.current_position else 0)

    @property
    def _order_digest(self) -> int:
        return compute_digest(self._declared_length)

    def _fetch_step(self, substitute_last: bool) -> FetchResult:
        if not self._is_running:
            self._skip_to_position()
        result = self._next_result
        assert result is not None
        if not self._state.iterable_workers and result.error is None:
            # Reading ahead may refill a buffer that the dataset reuses.
            with contextlib.suppress(TypeError, RuntimeError):
                result = copy.deepcopy(result)
        self._next_result = self._read_result()
        epoch_size = self.position.current_position + 1
        if self._next_result is None:
            self.close()
        else:
            epoch_size = max(self.position.epoch_size, epoch_size + 1)
        self.position = replace(self.position.to_next_step(), epoch_size=epoch_size)
        clear_last_batch()  # The batch that was read last is the next one.
        return result

    def _skip_to_position(self) -> None:
        # Tasks are assigned round-robin, so the first round restarts every worker's dataset.
        seed_key, worker_count = self._seed_key, self._state.iterable_workers
        restarts = [self._restart_request] * max(1, worker_count)
        requests = itertools.chain(restarts, itertools.repeat(None))
        tasks = (FetchTask((*seed_key, number), request) for number, request in enumerate(requests))
        self._results, self._error_count = self._run_tasks(tasks, worker_count), 0
        required_count = self.position.current_position + 1
        for count in range(required_count):
            self._next_result = self._read_result()
            if self._next_result is None:
                self.close()
                raise ValueError(
                    f"the IterableDataset ended after {count} batches, expected {required_count}"
                )

    def _read_result(self) -> FetchResult | None:
        """Return the next result, or None if every reader is exhausted."""
        assert self._results is not None
        reader_count = max(1, self._state.iterable_workers)
        # Without this limit, a dataset that always raises would make the epoch infinite.
        if self._error_count < self._declared_length * reader_count:
            for result in itertools.islice(self._results, reader_count):
                if not result.is_exhausted:
                    self._error_count += result.error is not None
                    return result
        return None
