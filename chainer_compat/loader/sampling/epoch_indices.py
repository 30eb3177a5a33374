"""The dataset indices of each batch of one epoch."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np

from chainer_compat.loader.digests import compute_digest


def count_groups(item_count: int, size: int | None, drop_last: bool) -> int:
    """Return the number of groups of `size` items, by torch's rule for a partial last group."""
    full_count, remainder = divmod(item_count, size or 1)
    return full_count + (remainder > 0 and not drop_last)


class EpochIndices:
    """One iteration of a sampler, batched on demand: item `n` is the indices of batch `n`.

    Batches are numbered across all ranks. With `shard_count > 1`, `entries` is this rank's shard,
    and the rank requests only its own batch numbers.
    """

    def __init__(
        self, entries: Any, batch_size: int | None, drop_last: bool, shard_count: int
    ) -> None:
        self._entries = entries  # A list or an array.
        self._batch_size = batch_size
        self._shard_count = shard_count
        self._batch_count = count_groups(len(entries), batch_size, drop_last)
        self._batch_order: np.ndarray | None = None
        self._entry_order: np.ndarray | None = None

    @classmethod
    def from_shards(cls, shards: Sequence[Self], local_index: int) -> Self:
        """Interleave `shards` for a rank that reads several, with the local shard's digest."""
        steps = range(max(map(len, shards)))
        indices = cls([shard[step] for step in steps for shard in shards], None, False, 1)
        indices.digest = shards[local_index].digest
        return indices

    def __len__(self) -> int:
        return self._batch_count * self._shard_count

    def __getitem__(self, number: int) -> Any:
        index, size = self._get_local_index(number), self._batch_size
        entries = self._entries[index if size is None else slice(index * size, (index + 1) * size)]
        return entries.tolist() if isinstance(self._entries, np.ndarray) else entries

    def _get_local_index(self, number: int) -> int:
        # Numbers beyond the length pad the ranks' last step, and wrap around.
        index = number // self._shard_count % self._batch_count
        return index if self._batch_order is None else int(self._batch_order[index])

    def get_unshuffled_number(self, number: int) -> int:
        """Return an identifier of batch `number` that is independent of the shuffling."""
        if self._entry_order is not None:
            return int(self._entry_order[self._get_local_index(number) * (self._batch_size or 1)])
        return number if self._batch_order is None else self._get_local_index(number)

    def shuffle(self, seed: int, keep_batches: bool) -> None:
        # Unlike np.random.Generator, RandomState yields the same sequence in every release.
        random_state = np.random.RandomState(seed)
        if keep_batches:
            self._batch_order = random_state.permutation(self._batch_count)
            return
        self._entry_order = order = random_state.permutation(len(self._entries))
        is_array = isinstance(entries := self._entries, np.ndarray)
        self._entries = entries[order] if is_array else [entries[i] for i in order.data]

    @cached_property
    def digest(self) -> int:
        return compute_digest(self._batch_size, self._batch_count, self._entries, self._batch_order)
