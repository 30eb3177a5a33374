"""S3PRL's two samplers, whose batches are slices of the items sorted from long to short."""

from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import ArrayLike

from chainer_compat.batching.boundaries import cut_runs
from chainer_compat.samplers import validation
from chainer_compat.samplers.seeded import SeededSampler, draw_permutation, make_epoch_generator
from chainer_compat.samplers.validation import check_bool, check_integer, check_limit


class LengthSortedSampler(SeededSampler[list[int]]):
    def __init__(
        self,
        lengths: ArrayLike,
        batch_size: int,
        max_length: float = 300000,
        seed: int = 12345678,
        in_batch_shuffle: bool = False,
    ) -> None:
        super().__init__(seed)
        self.batch_size = check_integer("batch_size", batch_size, minimum=1)
        self.max_length = check_limit("max_length", max_length)
        self.in_batch_shuffle = check_bool("in_batch_shuffle", in_batch_shuffle)
        self.lengths = validation.to_length_array("lengths", lengths)
        self.sorted_ids = np.argsort(-self.lengths, kind="stable")
        self._prepare_batches()

    def _prepare_batches(self) -> None:
        """Precompute from `sorted_ids` what all epochs share."""

    def _compute_batch_sizes(self) -> np.ndarray:
        """Return the size of the batch that starts at each index of `sorted_ids`."""
        count = len(self.lengths)
        sizes = np.full(count, min(self.batch_size, count))
        long_count = np.count_nonzero(self.lengths > self.max_length)
        sizes[:long_count] = min(max(self.batch_size // 2, 1), count)
        return sizes

    def _iter_batches(
        self, starts: np.ndarray, stops: np.ndarray, generator: torch.Generator
    ) -> Iterator[list[int]]:
        """Yield `sorted_ids[start:stop]` for each pair, shuffled if `in_batch_shuffle` is set."""
        sorted_ids = self.sorted_ids
        spans = zip(starts.data, stops.data, strict=True)
        if not self.in_batch_shuffle:
            return (sorted_ids[start:stop].tolist() for start, stop in spans)
        return _shuffle_each((sorted_ids[start:stop] for start, stop in spans), generator)


class SortedBucketingSampler(LengthSortedSampler):
    """Sort the items from longest to shortest, and split them into disjoint batches.

    Args:
        lengths: Each item's length.
        batch_size: Items per batch.
        max_length: A batch whose first item is longer than this has half of `batch_size`.
        shuffle: Shuffle the order of the batches.
        in_batch_shuffle: Shuffle the items within each batch.
        seed: The base seed, to which the epoch is added.

    Example:
        >>> list(SortedBucketingSampler([310, 120, 980, 450, 1700], batch_size=2, max_length=1000))
        [[4], [2, 3], [0, 1]]
    """

    def __init__(
        self,
        lengths: ArrayLike,
        batch_size: int,
        max_length: float = 300000,
        shuffle: bool = False,
        in_batch_shuffle: bool = False,
        seed: int = 12345678,
    ) -> None:
        super().__init__(lengths, batch_size, max_length, seed, in_batch_shuffle)
        self.shuffle = check_bool("shuffle", shuffle)

    def _prepare_batches(self) -> None:
        self._bounds = cut_runs(self._compute_batch_sizes())

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __iter__(self) -> Iterator[list[int]]:
        generator = make_epoch_generator(self.seed, self.epoch)
        starts, stops = self._bounds[:-1], self._bounds[1:]
        if not self.shuffle:
            return self._iter_batches(starts, stops, generator)
        if not self.in_batch_shuffle:
            order = draw_permutation(len(self), generator)
            return self._iter_batches(starts[order], stops[order], generator)
        # S3PRL draws inside every batch before it draws the order of the batches.
        batches = list(self._iter_batches(starts, stops, generator))
        return map(batches.__getitem__, draw_permutation(len(self), generator).data)


class SortedSliceSampler(LengthSortedSampler):
    """Yield one batch for each item, in random order: the item and the next shorter items.

    Batches overlap, so an epoch holds each item about `batch_size` times. The arguments are those
    of `SortedBucketingSampler`, without `shuffle`.

    Example:
        >>> sorted(SortedSliceSampler([310, 120, 980], batch_size=2))
        [[0, 1], [1], [2, 0]]
    """

    def _prepare_batches(self) -> None:
        self._places = np.empty_like(self.sorted_ids)
        self._places[self.sorted_ids] = np.arange(len(self))

    def __len__(self) -> int:
        return len(self.sorted_ids)

    def __iter__(self) -> Iterator[list[int]]:
        generator = make_epoch_generator(self.seed, self.epoch)
        starts = self._places[draw_permutation(len(self), generator)]
        stops = starts + self._compute_batch_sizes()[starts]
        return self._iter_batches(starts, stops, generator)


def _shuffle_each(batches: Iterator[np.ndarray], generator: torch.Generator) -> Iterator[list[int]]:
    # Allocating a tensor costs more than the draw, so consecutive batches of one size reuse it.
    size = 0
    for batch in batches:
        if len(batch) != size:
            size = len(batch)
            order = np.empty(size, np.int64)
            out = torch.from_numpy(order)
        torch.randperm(size, generator=generator, out=out, device=out.device)
        yield batch[order].tolist()
