"""Making Chainer's iterators and torch's DataLoader handle a batch whose texts are all empty.

`ChainerDataLoader` skips such a batch. Other loaders count a batch before reading it, so they get
the next batch of the dataset instead. Indexing the dataset directly still raises `EmptyBatch`.
Any other error in loading gets a note that names the batch, in the worker that raised it.
"""

import copy
import logging
from typing import Any

from chainer_compat.core.batch_notes import add_batch_note
from chainer_compat.core.last_batch import BatchReference
from chainer_compat.core.utterances import EmptyBatch
from chainer_compat.legacy.patching import Method, wrap_method

logger = logging.getLogger(__name__)


def patch_chainer_iterators(chainer: Any) -> None:
    iterators = chainer.iterators
    wrap_method(iterators.SerialIterator, "__next__", _read_next_batch)
    wrap_method(iterators.SerialIterator, "next", _read_next_batch)
    wrap_method(iterators.multiprocess_iterator._PrefetchLoop, "__init__", _init_prefetching)
    iterators.MultithreadIterator._read = staticmethod(_read_example)


def _read_example(task: tuple[Any, int]) -> Any:
    dataset, index = task
    return _SubstitutingDataset(dataset)[index]


def patch_torch_fetcher(torch: Any) -> None:
    wrap_method(torch.utils.data._utils.fetch._MapDatasetFetcher, "fetch", _fetch_batch)


class _SubstitutingDataset:
    """A view of `dataset` that returns the next nonempty batch instead of an empty one."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: int) -> Any:
        try:
            return self._dataset[index]
        except EmptyBatch as error:
            for offset in range(1, len(self)):
                next_index = (index + offset) % len(self)
                try:
                    batch = self._dataset[next_index]
                except EmptyBatch:
                    continue
                logger.warning("batch %d replaces batch %d: %s", next_index, index, error)
                return batch
            raise
        except Exception as error:
            _add_loading_note(error, self._dataset, index)
            raise


def _add_loading_note(error: Exception, dataset: Any, indices: Any) -> None:
    add_batch_note(error, "Loading", BatchReference(lambda: dataset, indices))


def _read_next_batch(read: Method, iterator: Any) -> Any:
    dataset = iterator.dataset
    iterator.dataset = _SubstitutingDataset(dataset)
    try:
        return read(iterator)
    finally:
        iterator.dataset = dataset


def _init_prefetching(init: Method, loop: Any, dataset: Any, *args: Any, **kwargs: Any) -> None:
    init(loop, _SubstitutingDataset(dataset), *args, **kwargs)


def _fetch_batch(fetch: Method, fetcher: Any, indices: Any) -> Any:
    try:
        return fetch(fetcher, indices)
    except EmptyBatch:
        # Wrap only on failure, since the wrapper hides the dataset's `__getitems__`.
        retry_fetcher = copy.copy(fetcher)
        retry_fetcher.dataset = _SubstitutingDataset(fetcher.dataset)
        return fetch(retry_fetcher, indices)
    except Exception as error:
        _add_loading_note(error, fetcher.dataset, indices)
        raise
