"""Running one fetch task, in a worker or in the main process."""

import itertools
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from chainer_compat.core.read_cache import suspend_caching
from chainer_compat.loader.workers.tasks import FetchResult, RestartRequest


class Fetcher:
    """Reads and collates items as the DataLoader `settings` would."""

    def __init__(self, settings: DataLoader[Any]) -> None:
        self.dataset: Any = settings.dataset
        self.is_batched = settings.batch_sampler is not None
        self.collate_fn = settings.collate_fn
        self._is_iterable = isinstance(self.dataset, IterableDataset)
        batch_sampler: Any = settings.batch_sampler if self._is_iterable else None
        self._batch_size: int = 1 if batch_sampler is None else batch_sampler.batch_size
        self._drop_last: bool = batch_sampler is not None and batch_sampler.drop_last
        self._items: Iterator[Any] = iter(())

    def fetch_batch(self, indices: Any) -> FetchResult:
        try:
            with suspend_caching():
                return (self._read_next if self._is_iterable else self._read_indices)(indices)
        except Exception as error:
            return FetchResult(error=error)

    def _read_indices(self, indices: Any) -> FetchResult:
        if not self.is_batched:
            items = self.dataset[indices]
        elif getattr(self.dataset, "__getitems__", None):
            items = self.dataset.__getitems__(indices)
        else:
            items = [self.dataset[index] for index in indices]
        return FetchResult(self.collate_fn(items))

    def _read_next(self, restart: RestartRequest | None) -> FetchResult:
        if restart is not None:
            self._items = iter(())  # Stays empty if `set_epoch` or `iter` raises.
            if restart.epoch is not None:
                self.dataset.set_epoch(restart.epoch)
            self._items = iter(self.dataset)
        items = list(itertools.islice(self._items, self._batch_size))
        if len(items) < self._batch_size:
            self._items = iter(())
            if not items or self._drop_last:
                return FetchResult(is_exhausted=True)
        return FetchResult(self.collate_fn(items if self.is_batched else items[0]))
