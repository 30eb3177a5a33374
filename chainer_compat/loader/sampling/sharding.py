"""This process's shard of an epoch's batches."""

import copy
from dataclasses import dataclass
from typing import Any, Self

from torch.utils.data import DistributedSampler

from chainer_compat.core.distributed import get_process_count, get_process_rank, has_process_group
from chainer_compat.core.protocols import RankedSampler, SupportsForRank
from chainer_compat.loader.sampling.epoch_indices import count_groups
from chainer_compat.loader.sampling.nested_samplers import list_nested_samplers


@dataclass(frozen=True)
class Sharding:
    """Rank `r` reads batches `r`, `r + world_size`, ... of the remainder of an epoch."""

    rank: int = 0
    world_size: int = 1
    by_loader: bool = False  # If false, the sampler yields only this rank's shard.
    pad: bool = True

    @classmethod
    def from_sampler(cls, sampler: Any, distributed: bool, pad: bool) -> Self:
        ranked = find_ranked_sampler(sampler)
        if not distributed:
            if not pad:
                raise ValueError("pad=False needs distributed=True")
            return cls() if ranked is None else cls(ranked.rank, ranked.num_replicas)
        if not has_process_group():
            raise RuntimeError(
                "distributed=True needs a process group: launch with `torchrun --nproc-per-node N "
                "train.py` and call torch.distributed.init_process_group() before making the loader"
            )
        if ranked is not None and ranked.num_replicas > 1:
            raise ValueError(
                f"distributed=True and {type(ranked).__name__} would each split the data between "
                "the ranks; use one of them"
            )
        return cls(get_process_rank(), get_process_count(), by_loader=True, pad=pad)

    @property
    def shards(self) -> int:
        """The number of sampler shards that make up an epoch."""
        return 1 if self.by_loader else self.world_size

    def count_steps(self, batch_count: int) -> int:
        """Return how many of `batch_count` batches this rank reads."""
        return max(0, -((batch_count - (0 if self.pad else self.rank)) // -self.world_size))


def find_ranked_sampler(sampler: Any) -> Any:
    """Return the outermost nested sampler that yields one rank's shard, or None."""
    for nested in list_nested_samplers(sampler):
        is_ranked = isinstance(nested, RankedSampler)
        if is_ranked and isinstance(nested.num_replicas, int) and isinstance(nested.rank, int):
            return nested
    return None


def supports_other_ranks(sampler: Any) -> bool:
    # A subclass of DistributedSampler may have computed its shard on construction.
    return isinstance(sampler, SupportsForRank) or type(sampler) is DistributedSampler


def copy_for_rank(sampler: Any, world_size: int, rank: int) -> Any:
    """Return the equivalent of `sampler` for `rank` of `world_size` processes."""
    if isinstance(sampler, SupportsForRank):
        return sampler.for_rank(world_size, rank)
    sampler = copy.copy(sampler)
    sampler.num_replicas, sampler.rank = world_size, rank
    sampler.num_samples = count_groups(len(sampler.dataset), world_size, sampler.drop_last)
    sampler.total_size = sampler.num_samples * world_size
    return sampler
