"""SpeechBrain's DistributedSamplerWrapper."""

import copy
import os
from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np
from torch.utils.data import DistributedSampler

from chainer_compat.core.distributed import get_process_count, has_process_group
from chainer_compat.loader.sampling.epoch_indices import count_groups
from chainer_compat.loader.sampling.nested_samplers import set_sampler_epoch
from chainer_compat.loader.sampling.rank_sync import OrderChecker
from chainer_compat.loader.seeding import SeedPurpose, SeedScope
from chainer_compat.samplers import validation
from chainer_compat.samplers.seeded import SeededSampler, draw_permutation, make_epoch_generator
from chainer_compat.samplers.validation import check_bool, check_integer, resolve_replicas_and_rank


class DistributedSamplerWrapper(DistributedSampler[Any]):
    """Shard another sampler's indices or batches, as torch's DistributedSampler shards a dataset.

    Iteration raises ValueError if `sampler` gives the ranks of a process group different orders.

    Args:
        sampler: Its draws from the global generators are seeded with `seed` and the epoch.
        num_replicas: The number of ranks. The default is the process group's, or 1 without one.
        rank: This process's rank. The default is that in the process group, or 0 without one.
        shuffle: Shuffle the output of `sampler` before sharding it.
        seed: The base seed, which must be equal on all ranks.
        drop_last: Make the shards equally long by dropping entries instead of repeating entries.

    Example:
        >>> batches = [[0, 1], [2, 3], [4, 5], [6, 7]]
        >>> list(DistributedSamplerWrapper(batches, num_replicas=2, rank=1, shuffle=False))
        [[2, 3], [6, 7]]
    """

    _order_check: OrderChecker | None = None

    def __init__(
        self,
        sampler: Any,
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
    ) -> None:
        validation.check_sized("sampler", sampler)
        # Under torchrun a missing process group is an error: every rank would read all the data.
        is_only_process = not has_process_group() and os.environ.get("WORLD_SIZE", "1") == "1"
        if num_replicas is None and rank is None and is_only_process:
            num_replicas, rank = 1, 0
        num_replicas, rank = resolve_replicas_and_rank(num_replicas, rank)
        shuffle, seed = check_bool("shuffle", shuffle), validation.check_seed(seed)
        drop_last = check_bool("drop_last", drop_last)
        super().__init__(sampler, num_replicas, rank, shuffle, seed, drop_last)
        self.sampler = sampler
        if self.num_replicas > 1 and self.num_replicas == get_process_count():
            self._order_check = OrderChecker(sampler)

    def __len__(self) -> int:
        return count_groups(len(self.sampler), self.num_replicas, self.drop_last)

    def __iter__(self) -> Iterator[Any]:
        entries = self._list_entries()
        if self._order_check and self._order_check.detect_mismatch(self.epoch, entries):
            raise ValueError(
                f"the wrapped {type(self.sampler).__name__} gives this rank another order than "
                "another rank, so their shards would overlap and miss data; use one seed on all "
                "ranks, and iterate it equally often on each"
            )
        count = len(entries)
        total_size = count_groups(count, self.num_replicas, self.drop_last) * self.num_replicas
        positions = np.arange(self.rank, total_size, self.num_replicas) % count
        if self.shuffle:
            generator = make_epoch_generator(self.seed, self.epoch)
            positions = draw_permutation(count, generator)[positions]
        return map(entries.__getitem__, positions.data)

    def set_epoch(self, epoch: int) -> None:
        """Set `epoch` on this wrapper and on all nested samplers."""
        self.epoch = check_integer("epoch", epoch)
        set_sampler_epoch(self.sampler, epoch)
        self._update_sizes()

    def for_rank(self, num_replicas: int, rank: int) -> Self:
        """Return a copy at the same epoch that serves `rank` of `num_replicas`."""
        clone = copy.copy(self)
        clone.sampler = clone.dataset = copy.copy(self.sampler)
        clone.num_replicas, clone.rank = resolve_replicas_and_rank(num_replicas, rank)
        clone._update_sizes()
        return clone

    def _list_entries(self) -> list[Any]:
        if isinstance(self.sampler, SeededSampler | Sequence):
            return list(iter(self.sampler))
        # The global generators differ between ranks, so shards would overlap and miss data.
        with SeedScope(SeedPurpose.SAMPLER, self.seed % 2**63, self.epoch):
            return list(iter(self.sampler))

    def _update_sizes(self) -> None:
        self.num_samples = len(self)
        self.total_size = self.num_samples * self.num_replicas
