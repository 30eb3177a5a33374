"""Building an epoch's indices from the seed, the epoch number and the sampler."""

import contextlib
import copy
import itertools
from collections.abc import Iterator
from typing import Any, Self

import numpy as np
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, SequentialSampler
from torch.utils.data.datapipes.datapipe import IterDataPipe
from torch.utils.data.distributed import DistributedSampler

from chainer_compat.core.distributed import get_process_rank, has_process_group
from chainer_compat.core.protocols import SupportsCheckDataset
from chainer_compat.loader.sampling.epoch_indices import EpochIndices, count_groups
from chainer_compat.loader.sampling.nested_samplers import list_nested_samplers, set_sampler_epoch
from chainer_compat.loader.sampling.sampler_state import SamplerState, SamplerStateTracker
from chainer_compat.loader.sampling.sharding import Sharding, copy_for_rank, supports_other_ranks
from chainer_compat.loader.seeding import SeedPurpose, SeedScope, derive_seeds
from chainer_compat.loader.state.schema import EpochPosition

# A sampler is iterated to its end, so an infinite one needs a limit.
_MAX_UNSIZED_ENTRIES = 20_000_000


class IndexSource:
    """Builds the indices of any epoch for the DataLoader `settings`. It has no position.

    `ignore_sampler` ignores the sampler that `shuffle=True` created. With `sets_epoch`, the loader,
    not its caller, calls the sampler's `set_epoch`.
    """

    def __init__(
        self,
        settings: DataLoader[Any],
        *,
        ignore_sampler: bool = False,
        distributed: bool = False,
        pad: bool = True,
        sets_epoch: bool = True,
    ) -> None:
        self.settings = settings
        self.sets_epoch = sets_epoch
        self.dataset: Any = settings.dataset
        self.is_iterable = isinstance(self.dataset, IterableDataset)
        batch_sampler: Any = settings.batch_sampler
        self._keeps_batches = settings.batch_size is None and batch_sampler is not None
        # Unwrapping a BatchSampler exposes a DistributedSampler inside it.
        self._batch_sampler = batch_sampler if type(batch_sampler) is BatchSampler else None
        sampler: Any = settings.sampler if batch_sampler is None else batch_sampler
        sampler = sampler if self._batch_sampler is None else self._batch_sampler.sampler
        is_sequential = type(sampler) is SequentialSampler and sampler.data_source is self.dataset
        self.sampler = None if ignore_sampler or is_sequential or self.is_iterable else sampler
        for nested in list_nested_samplers(self.sampler):
            if isinstance(nested, SupportsCheckDataset):
                nested.check_dataset(self.dataset)
                break  # The samplers that it wraps index only a part of the dataset.
        self.sharding = Sharding.from_sampler(self.sampler, distributed, pad)
        self.rank = self.sharding.rank if self.sharding.world_size > 1 else get_process_rank()
        self.tracker = SamplerStateTracker(self.sampler, self.dataset, tracks_epoch=sets_epoch)
        self._check_iterable()

    @property
    def iterable_workers(self) -> int:
        return self.settings.num_workers if self.is_iterable else 0

    def copy_with_setting(self, name: str, value: Any) -> Self:
        """Return a copy whose `settings` has `value` for the mutable attribute `name`."""
        source = copy.copy(self)
        source.settings = copy.copy(self.settings)
        setattr(source.settings, name, value)
        source._check_iterable()
        return source

    def _check_iterable(self) -> None:
        if not self.is_iterable:
            return
        if self.get_declared_length() is None:
            name = type(self.dataset).__name__
            raise TypeError(f"the IterableDataset {name} needs __len__ to compute epoch_detail")
        if self.sharding.by_loader:
            raise ValueError("distributed=True cannot shard the batches of an IterableDataset")
        is_sharded = self.settings.num_workers > 1 or has_process_group()
        if is_sharded and isinstance(self.dataset, IterDataPipe):
            raise ValueError("a DataPipe cannot be sharded; use one rank and num_workers <= 1")

    def get_data_size(self) -> int:
        return _get_length(self.dataset) or 0

    def _get_batch_options(self) -> tuple[int | None, bool]:
        # Read on every call, since a recipe may change them between epochs.
        sampler = self._batch_sampler
        return (None, False) if sampler is None else (sampler.batch_size, sampler.drop_last)

    def get_declared_length(self) -> int | None:
        """Return the batch count of all ranks according to `__len__`, or None without one."""
        if (length := _get_length(self.dataset if self.sampler is None else self.sampler)) is None:
            return None
        return count_groups(length, *self._get_batch_options()) * self.sharding.shards

    def peek_epoch(self, seed: int, position: EpochPosition) -> EpochIndices:
        """Build an epoch's indices without changing the sampler's state."""
        with self.tracker.use_state({}):
            return self.sample_epoch(seed, position, set_epoch=False)[0]

    def sample_epoch(
        self, seed: int, position: EpochPosition, set_epoch: bool
    ) -> tuple[EpochIndices, SamplerState]:
        """Return the indices of the epoch of `position`, and the sampler's previous state."""
        sharding, set_epoch = self.sharding, set_epoch and self.sets_epoch
        if position.shards == sharding.shards and (position.shards == 1 or not position.overcount):
            with self.tracker.track_changes() as initial_state:
                return self._sample_shard(seed, position, set_epoch, None), initial_state

        # The world size has changed during this epoch.
        if sharding.by_loader or not supports_other_ranks(self.sampler):
            raise ValueError(
                f"the state was saved mid-epoch with {position.shards} sampler shards, and this "
                f"loader's sampler has {sharding.shards}; resume from the end of an epoch instead"
            )
        shards, initial_state = [], self.tracker.get_state()
        for rank in range(position.shards):
            self.tracker.set_state(initial_state)
            with self.tracker.track_changes() as initial_state:
                shards.append(self._sample_shard(seed, position, set_epoch, rank))
        return EpochIndices.from_shards(shards, sharding.rank % position.shards), initial_state

    def _sample_shard(
        self, seed: int, position: EpochPosition, set_epoch: bool, rank: int | None
    ) -> EpochIndices:
        """Iterate this process's sampler, or that of `rank` at the saved world size."""
        batch_size, drop_last = self._get_batch_options()
        key = (seed, position.epoch, *([position.reset_index] if position.reset_index else ()))
        if (sampler := self.sampler) is None:
            entries: list[Any] | np.ndarray = np.arange(len(self.dataset), dtype=np.int64)
        else:
            sorted_samplers = list_nested_samplers(sampler) if position.kept_sorted else []
            with SeedScope(SeedPurpose.SAMPLER, *key), _disable_shuffling(sorted_samplers):
                if set_epoch:
                    set_sampler_epoch(sampler, position.epoch)
                if rank is not None:
                    sampler = copy_for_rank(sampler, position.shards, rank)
                entries = _list_entries(sampler, yields_batches=batch_size is None)
        shard_count = position.shards if rank is None else 1
        indices = EpochIndices(entries, batch_size, drop_last, shard_count)
        if position.shuffled:
            indices.shuffle(derive_seeds(SeedPurpose.SHUFFLE, *key)[1], self._keeps_batches)
        return indices


@contextlib.contextmanager
def _disable_shuffling(samplers: list[Any]) -> Iterator[None]:
    samplers = [s for s in samplers if isinstance(s, DistributedSampler) and s.shuffle]
    for sampler in samplers:
        sampler.shuffle = False
    try:
        yield
    finally:
        for sampler in samplers:
            sampler.shuffle = True


def _get_length(sized: Any) -> int | None:
    try:
        return len(sized)
    except (TypeError, NotImplementedError):
        return None


def _list_entries(sampler: Any, yields_batches: bool) -> list[Any]:
    # Some samplers only estimate their length, so the limit has a margin.
    length = _get_length(sampler)
    limit = _MAX_UNSIZED_ENTRIES if length is None else 10 * length + 100_000
    iterator: Iterator[Any] = itertools.islice(sampler, limit + 1)
    if yields_batches:  # The sampler may later reuse or reorder a list that it has yielded.
        iterator = (list(e) if isinstance(e, list | Iterator) else e for e in iterator)
    if len(entries := list(iterator)) > limit:
        name = type(sampler).__name__
        raise ValueError(f"{name} yielded more than {limit:,} entries; an epoch must be finite")
    return entries
