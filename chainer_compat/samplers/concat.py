"""SpeechBrain's ConcatDatasetBatchSampler."""

import copy
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any, Self

import numpy as np
from torch.utils.data import ConcatDataset, Sampler

from chainer_compat.core.protocols import EpochSampler
from chainer_compat.samplers.validation import check_integer, check_sized, make_value_error


class ConcatDatasetBatchSampler(Sampler[list[int]]):
    """Fill each batch with a fixed number of items from each part of a ConcatDataset.

    Args:
        samplers: `samplers[i]` yields indices into part `i`. The first to run out ends the epoch.
        batch_sizes: The number of items from each part in a batch.
        epoch: The initial epoch.
        dataset_lengths: The parts' lengths, for samplers that do not reference their part, such as
            SubsetRandomSampler. This package's loaders infer them if such samplers cover their
            parts.

    Example:
        >>> from torch.utils.data import SequentialSampler
        >>> parts = [SequentialSampler(range(4)), SequentialSampler(range(10))]
        >>> list(ConcatDatasetBatchSampler(parts, batch_sizes=[2, 1]))
        [[0, 1, 4], [2, 3, 5]]
    """

    _has_guessed = False
    # The index of a part whose length was inferred from its sampler's, until a loader confirms it.
    # Attribute names are part of the saved sampler state.
    _doubtful_part: int | None = None

    def __init__(
        self,
        samplers: Sequence[Any],
        batch_sizes: Sequence[int],
        epoch: int = 0,
        *,
        dataset_lengths: Sequence[int] | None = None,
    ) -> None:
        if not isinstance(samplers, list | tuple) or not samplers:
            raise make_value_error("samplers", "a list or tuple of one sampler or more", samplers)
        for part, sampler in enumerate(samplers):
            check_sized(f"samplers[{part}]", sampler)
        self._has_guessed = dataset_lengths is None
        if dataset_lengths is None:
            known_lengths = [_get_dataset_length(sampler) for sampler in samplers]
            if None in known_lengths[:-1]:  # No offset depends on the last part's length.
                self._doubtful_part = known_lengths.index(None)
            dataset_lengths = [
                len(_unwrap_sampler(sampler)) if length is None else length
                for sampler, length in zip(samplers, known_lengths, strict=True)
            ]
        lengths = _check_per_sampler("dataset_lengths", dataset_lengths, len(samplers), minimum=0)
        self.samplers = list(samplers)
        self.batch_sizes = _check_per_sampler("batch_sizes", batch_sizes, len(samplers), minimum=1)
        self.offsets = [0, *accumulate(lengths[:-1])]
        self.set_epoch(epoch)

    def set_epoch(self, epoch: int) -> None:
        """Pass `epoch` to each of `samplers` that has `set_epoch`."""
        self.epoch = check_integer("epoch", epoch)
        for sampler in self.samplers:
            if isinstance(sampler, EpochSampler):
                sampler.set_epoch(epoch)

    def check_dataset(self, dataset: Any) -> None:
        """Raise ValueError if `dataset` contradicts the inferred lengths. The loaders call this."""
        if self._has_guessed and isinstance(dataset, ConcatDataset):
            starts = [0, *dataset.cumulative_sizes[:-1]]
            if starts == self.offsets:
                self._doubtful_part = None
            elif len(starts) == len(self.offsets):
                lengths = np.diff(dataset.cumulative_sizes, prepend=0).tolist()
                raise ValueError(
                    f"the dataset's parts start at {starts}, but the samplers' lengths suggest "
                    f"{self.offsets}: pass dataset_lengths={lengths}"
                )

    def __len__(self) -> int:
        pairs = zip(self.samplers, self.batch_sizes, strict=True)
        return min(len(sampler) // size for sampler, size in pairs)

    def __iter__(self) -> Iterator[list[int]]:
        if self._doubtful_part is not None:
            raise ValueError(
                f"samplers[{self._doubtful_part}] does not tell how long its dataset is, so the "
                "next offset is unknown: pass "
                "dataset_lengths=[len(part) for part in dataset.datasets]"
            )
        batch_count = len(self)
        columns = [self._draw_indices(part, batch_count) for part in range(len(self.samplers))]
        return map(np.ndarray.tolist, np.concatenate(columns, axis=1))

    def __copy__(self) -> Self:
        """Copy the samplers too, since they hold the epoch."""
        clone = object.__new__(type(self))
        vars(clone).update(vars(self), samplers=[copy.copy(sampler) for sampler in self.samplers])
        return clone

    def _draw_indices(self, part: int, batch_count: int) -> np.ndarray:
        """Return the indices from `samplers[part]`, with a row for each batch."""
        size, offset = self.batch_sizes[part], self.offsets[part]
        indices = np.fromiter(self.samplers[part], np.int64, batch_count * size)
        if batch_count and part + 1 < len(self.offsets):
            length = self.offsets[part + 1] - offset
            if indices.max() >= length:
                raise ValueError(
                    f"samplers[{part}] gave index {indices.max()}, but its dataset is assumed to "
                    f"hold {length} items: pass the true lengths as dataset_lengths"
                )
        return (indices + offset).reshape(batch_count, size)


def _check_per_sampler(name: str, values: Any, count: int, minimum: int) -> list[int]:
    if not isinstance(values, list | tuple) or len(values) != count:
        raise make_value_error(name, f"a list or tuple as long as samplers ({count})", values)
    return [check_integer(f"{name}[{part}]", value, minimum) for part, value in enumerate(values)]


def _unwrap_sampler(sampler: Any) -> Any:
    return _unwrap_sampler(sampler.sampler) if hasattr(sampler, "sampler") else sampler


def _get_dataset_length(sampler: Any) -> int | None:
    """Return the length of the dataset that `sampler` references, or None."""
    sampler = _unwrap_sampler(sampler)
    # The attributes in which torch's samplers store their data, or one weight per item.
    for name in ("data_source", "dataset", "weights"):
        if hasattr(sampler, name):
            return len(getattr(sampler, name))
    return None
