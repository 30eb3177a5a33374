"""Synchronizing the ranks' order and seeds, so that rank 0's state can restore every rank.

Without `distributed=True`, other ranks may not construct a matching loader. The loader then makes
no collective call, and uses the process group's key-value store instead.
"""

import weakref
from collections import Counter
from typing import Any

import msgspec
import torch
import torch.distributed as dist
from torch.utils.data import get_worker_info

from chainer_compat.core import distributed
from chainer_compat.core.dataset_digest import DatasetContents
from chainer_compat.core.distributed import get_group_store, get_process_count, get_process_rank
from chainer_compat.loader.digests import compute_digest
from chainer_compat.loader.sampling.index_source import IndexSource
from chainer_compat.loader.sampling.sharding import find_ranked_sampler
from chainer_compat.loader.seeding import SeedPurpose, derive_seeds
from chainer_compat.loader.state.schema import EpochPosition, PeerState

_key_counts: weakref.WeakKeyDictionary[Any, Counter[str]] = weakref.WeakKeyDictionary()


def synchronize_order(source: IndexSource, seed: int) -> int:
    """Adopt rank 0's sampler state, check that all ranks sample equally, and return its seed."""
    tracker = source.tracker
    seed, encoded = _gather_values((seed, tracker.encode_states({}, {})))[0]
    tracker.set_state(tracker.decode_states(encoded, same_data=True, same_shard=True).current)
    indices = source.peek_epoch(seed, EpochPosition())
    digests = indices.digest, DatasetContents(source.dataset).compute_ordered_digest()
    summaries = _gather_values((source.get_data_size(), len(indices), *digests))
    if len(set(summaries)) > 1:
        item_counts, batch_counts, *_ = map(list, zip(*summaries, strict=True))
        raise ValueError(
            "distributed=True needs the same batches in the same order on every rank, and they "
            f"differ ({item_counts} items in {batch_counts} batches); if the dataset or the "
            "sampler shuffles on construction, use the same seed on all ranks"
        )
    return seed


def derive_shared_seed(source: IndexSource) -> int:
    """Return rank 0's combination of the global seed and the distributed sampler's seed."""
    generator = source.settings.generator or torch.default_generator
    sampler_seed = getattr(find_ranked_sampler(source.sampler), "seed", 0)
    key = generator.initial_seed(), sampler_seed if isinstance(sampler_seed, int) else 0
    seed = derive_seeds(SeedPurpose.SHARDING, *(part % 2**63 for part in key))[0] % 2**63
    sharding = source.sharding
    if (sharding.world_size, sharding.rank) != (get_process_count(), get_process_rank()):
        return seed  # The shards do not correspond to a process group.
    return distributed.broadcast_from_rank_zero(_make_unique_key("shards"), seed)


def publish_peer_state(source: IndexSource, seed: int) -> str:
    """Publish this rank's seed and length for manually sharded data, and return the store key."""
    # Rank 0 may have loaders that other ranks lack, so each kind of loader is counted separately.
    settings = source.settings
    kind = type(source.dataset).__name__, type(settings.sampler).__name__, settings.batch_size
    store_key = _make_unique_key(str(kind))
    peer = PeerState(seed, source.get_declared_length() or 0)
    get_group_store().set(f"{store_key}/{get_process_rank()}", msgspec.json.encode(peer))
    return store_key


def read_peer_states(store_key: str | None) -> tuple[PeerState, ...]:
    """Return the states published under `store_key`, or () until every rank has published."""
    keys = [f"{store_key}/{rank}" for rank in range(get_process_count())]
    if store_key is None or len(keys) == 1 or not get_group_store().check(keys):
        return ()
    return tuple(msgspec.json.decode(get_group_store().get(key), type=PeerState) for key in keys)


class OrderChecker:
    """Compares the ranks' copies of one sampler, without blocking any rank."""

    def __init__(self, sampler: Any) -> None:
        self._store_key = _make_unique_key(f"order of {type(sampler).__name__}")
        self._checked_epochs: set[int] = set()

    def detect_mismatch(self, epoch: int, entries: list[Any]) -> bool:
        """Return whether this rank's first `entries` of `epoch` differ from the earliest rank's."""
        # A forked worker must not use its parent's connection to the store.
        can_use_store = distributed.has_process_group() and get_worker_info() is None
        if epoch in self._checked_epochs or not can_use_store:
            return False
        digest = str(compute_digest(entries))
        try:
            expected = get_group_store().compare_set(f"{self._store_key}/{epoch}", "", digest)
        except RuntimeError:  # The process that hosts the store has exited.
            return False
        if is_equal := expected.decode() == digest:
            self._checked_epochs.add(epoch)
        return not is_equal


def _make_unique_key(kind: str) -> str:
    """Return a store key that is the same for every rank's n-th call with `kind`."""
    counts = _key_counts.setdefault(dist.group.WORLD, Counter())
    counts[kind] += 1
    return distributed.make_store_key(f"loader/{kind}/{counts[kind]}")


def _gather_values(value: Any) -> list[Any]:
    values = [None] * get_process_count()
    dist.all_gather_object(values, value)
    return values
