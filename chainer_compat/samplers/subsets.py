"""scGPT's samplers over subsets of a dataset."""

from collections.abc import Iterator, Sequence
from itertools import chain

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch.utils.data import Sampler

from chainer_compat.samplers.seeded import SeededSampler, draw_permutation, make_epoch_generator
from chainer_compat.samplers.validation import check_bool, check_integer, check_sized, to_flat_array


class SubsetSequentialSampler(Sampler[int]):
    """Yield `indices` in the given order."""

    def __init__(self, indices: Sequence[int]) -> None:
        check_sized("indices", indices)
        self.indices = indices

    def __len__(self) -> int:
        return len(self.indices)

    def __iter__(self) -> Iterator[int]:
        return iter(self.indices)


class SubsetsBatchSampler(SeededSampler[list[int]]):
    """Yield batches that each hold indices from one subset, such as one speaker or language.

    Args:
        subsets: The indices of each subset.
        batch_size: Items per batch.
        intra_subset_shuffle: Shuffle the indices within each subset.
        inter_subset_shuffle: Interleave the subsets' batches at random.
        drop_last: Drop each subset's last batch if it is smaller than `batch_size`.
        seed: The base seed, to which the epoch is added.
        epoch: The initial epoch.

    Example:
        >>> speakers = [[0, 1, 2], [3, 4]]
        >>> sorted(SubsetsBatchSampler(speakers, batch_size=2, intra_subset_shuffle=False))
        [[0, 1], [2], [3, 4]]
    """

    def __init__(
        self,
        subsets: Sequence[ArrayLike],
        batch_size: int,
        intra_subset_shuffle: bool = True,
        inter_subset_shuffle: bool = True,
        drop_last: bool = False,
        seed: int = 0,
        epoch: int = 0,
    ) -> None:
        super().__init__(seed, epoch)
        check_sized("subsets", subsets)
        self.subsets = [to_flat_array(f"subsets[{i}]", subset) for i, subset in enumerate(subsets)]
        self.batch_size = check_integer("batch_size", batch_size, minimum=1)
        self.intra_subset_shuffle = check_bool("intra_subset_shuffle", intra_subset_shuffle)
        self.inter_subset_shuffle = check_bool("inter_subset_shuffle", inter_subset_shuffle)
        self.drop_last = check_bool("drop_last", drop_last)

    def __len__(self) -> int:
        return sum(len(self._get_batch_starts(subset)) for subset in self.subsets)

    def __iter__(self) -> Iterator[list[int]]:
        generator = make_epoch_generator(self.seed, self.epoch)
        iterators = [self._iter_batches(subset, generator) for subset in self.subsets]
        if not self.inter_subset_shuffle:
            return chain.from_iterable(iterators)
        counts = [len(self._get_batch_starts(subset)) for subset in self.subsets]
        subset_ids = np.arange(len(iterators)).repeat(counts)
        order = subset_ids[draw_permutation(len(subset_ids), generator)]
        return (next(iterators[i]) for i in order.data)

    def _get_batch_starts(self, subset: np.ndarray) -> range:
        min_size = self.batch_size if self.drop_last else 1
        return range(0, len(subset) - min_size + 1, self.batch_size)

    def _iter_batches(self, subset: np.ndarray, generator: torch.Generator) -> Iterator[list[int]]:
        """As in scGPT's sampler, `subset` is shuffled only when its first batch is requested."""
        if self.intra_subset_shuffle:
            subset = subset[draw_permutation(len(subset), generator)]
        for start in self._get_batch_starts(subset):
            yield subset[start : start + self.batch_size].tolist()
