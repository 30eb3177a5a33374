"""neural_sp's CustomBatchSampler."""

import copy
import random
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice, pairwise
from typing import Any, Self

import numpy as np

from chainer_compat.samplers import validation
from chainer_compat.samplers.seeded import SeededSampler, draw_permutation, make_epoch_generator
from chainer_compat.samplers.table import SUMMED_COLUMNS, LabelBatches, UtteranceFrame
from chainer_compat.samplers.validation import check_bool, check_integer, resolve_replicas_and_rank


@dataclass(frozen=True)
class _BucketCache:
    """Not a tuple, since a loader would save a tuple that changes as sampler state."""

    key: tuple[int, int | None]  # num_replicas, and the epoch if the rows are shuffled
    buckets: LabelBatches


class CustomBatchSampler(SeededSampler[list[int]]):
    """Split a table's rows, without sorting them, into batches of row labels.

    An iteration that follows an abandoned one starts at the next batch and wraps around, so
    `next(iter(loader))` yields successive batches, as neural_sp's validation step expects. The
    attribute `offset` counts the rows, over all ranks, that the latest iteration has yielded.

    Args:
        dataset: A DataFrame or a mapping of columns, or an object with either as `df`.
        distributed: Shard each batch among the ranks of the default process group.
        batch_size: One rank's batch size, in the unit of `batch_size_type`.
        batch_size_type: "seq", "frame" (the sum of `xlen`) or "token" (the sum of `ylen`).
        dynamic_batching: With "seq", shrink the batches of long utterances.
        shuffle_bucket: Shuffle the batches and their rows. Overrides the next two arguments.
        discourse_aware: Batch conversations in parallel, turn by turn. Overrides the next argument.
        longform_max_n_frames: If positive, group rows until their frames exceed this number.
        seed: The base seed, to which the epoch is added.
        resume_epoch: The initial epoch.
        sort_stop_epoch: From this epoch on, shuffle the rows before splitting them.

    Example:
        >>> table = {"xlen": [120, 290, 310, 450, 980], "ylen": [5, 9, 12, 15, 40]}
        >>> list(CustomBatchSampler(table, batch_size=1000, batch_size_type="frame"))
        [[0, 1, 2], [3], [4]]
    """

    def __init__(
        self,
        dataset: Any,
        distributed: bool = False,
        batch_size: int = 1,
        batch_size_type: str = "seq",
        dynamic_batching: bool = False,
        shuffle_bucket: bool = False,
        discourse_aware: bool = False,
        longform_max_n_frames: float = 0,
        seed: int = 1,
        resume_epoch: int = 0,
        sort_stop_epoch: float | None = None,
    ) -> None:
        super().__init__(seed, check_integer("resume_epoch", resume_epoch))
        self.df = getattr(dataset, "df", dataset)
        distributed = check_bool("distributed", distributed)
        self.num_replicas, self.rank = resolve_replicas_and_rank() if distributed else (1, 0)
        self.batch_size = batch_size
        self.batch_size_type = batch_size_type
        self.dynamic_batching = check_bool("dynamic_batching", dynamic_batching)
        self.shuffle_bucket = check_bool("shuffle_bucket", shuffle_bucket)
        self.discourse_aware = check_bool("discourse_aware", discourse_aware)
        max_frames = validation.check_limit("longform_max_n_frames", longform_max_n_frames)
        self.longform_max_n_frames = max_frames
        if sort_stop_epoch is not None:
            validation.check_limit("sort_stop_epoch", sort_stop_epoch)
        self.sort_stop_epoch = sort_stop_epoch
        self.reset()

    def reset(
        self,
        batch_size: int | None = None,
        batch_size_type: str | None = None,
        epoch: int | None = None,
    ) -> None:
        """Reread the table and zero `offset`. A size or type applies until the next reset."""
        size = self.batch_size if batch_size is None else batch_size
        size = check_integer("batch_size", size, minimum=1)
        size_type = self.batch_size_type if batch_size_type is None else batch_size_type
        if size_type not in ("seq", *SUMMED_COLUMNS):
            raise validation.make_value_error(
                "batch_size_type", "'seq', 'frame' or 'token'", size_type
            )
        self._size, self._kind = size, size_type
        self._last_cut: _BucketCache | None = None
        self.set_epoch(self.epoch if epoch is None else epoch)
        self._get_buckets()  # Raises now if the table does not match the options.

    def set_epoch(self, epoch: int) -> None:
        """Set the `epoch`, and return to its first batch."""
        super().set_epoch(epoch)
        self.offset = self._first = 0
        self._round = object()  # Iterators from before this call must not change `_first`.
        self._unsampled: list[list[int]] = []

    def for_rank(self, num_replicas: int, rank: int) -> Self:
        """Return a copy at the same epoch that serves `rank` of `num_replicas`."""
        clone = copy.copy(self)
        clone.num_replicas, clone.rank = resolve_replicas_and_rank(num_replicas, rank)
        clone.set_epoch(self.epoch)
        return clone

    def sample_index(self) -> tuple[list[int], bool]:
        """Return the next batch of all ranks together, and whether it is the epoch's last.

        After the last batch, the same epoch starts again.
        """
        if not self._unsampled:
            self._unsampled = list(self._iter_global_batches())[::-1]
            self.offset = 0
        if not self._unsampled:
            raise ValueError("dataset is empty, so there is no batch to sample")
        batch = self._unsampled.pop()
        self.offset += len(batch)
        return batch, not self._unsampled

    def __len__(self) -> int:
        return len(self._get_buckets().bounds) - 1

    def __iter__(self) -> Iterator[list[int]]:
        return self._iter_shards(self._iter_global_batches(), self._round)

    def skip_batches(self, batches: int) -> None:
        """Start the next iteration `batches` batches later."""
        self._first = (self._first + batches) % len(self)

    def _iter_shards(self, batches: Iterator[list[int]], token: object) -> Iterator[list[int]]:
        rank, replicas = self.rank, self.num_replicas
        skipped = list(islice(batches, self._first))
        row_count = 0
        for yielded_count, batch in enumerate(chain(batches, skipped), 1):
            self.offset = row_count = row_count + len(batch)
            try:
                # If the only batch has fewer rows than ranks, the extra ranks repeat a row.
                yield batch[rank::replicas] or [batch[rank % len(batch)]]
            except GeneratorExit:
                if token is self._round:
                    self.skip_batches(yielded_count)
                raise

    def _iter_global_batches(self) -> Iterator[list[int]]:
        labels, bounds = self._get_buckets()
        if not (self.shuffle_bucket or self._has_stopped_sorting()):
            return (labels[start:stop].tolist() for start, stop in pairwise(bounds.data))
        generator = random.Random(self.seed + self.epoch)
        spans = list(pairwise(bounds.data))
        generator.shuffle(spans)
        return (generator.sample(labels[start:end].tolist(), end - start) for start, end in spans)

    def _has_stopped_sorting(self) -> bool:
        return self.sort_stop_epoch is not None and self.epoch >= self.sort_stop_epoch

    def _get_buckets(self) -> LabelBatches:
        key = (self.num_replicas, self.epoch if self._has_stopped_sorting() else None)
        if self._last_cut is None or self._last_cut.key != key:
            self._last_cut = _BucketCache(key, self._make_buckets(UtteranceFrame(self.df)))
        return self._last_cut.buckets

    def _make_buckets(self, table: UtteranceFrame) -> LabelBatches:
        if self._has_stopped_sorting():
            rows = draw_permutation(len(table), make_epoch_generator(self.seed, self.epoch))
        elif self.shuffle_bucket or not (self.discourse_aware or self.longform_max_n_frames):
            rows = np.arange(len(table))
        elif self.discourse_aware:
            return table.make_discourse_buckets(self._size, self.num_replicas)
        elif self._size == self.num_replicas == 1:
            return table.make_longform_buckets(self.longform_max_n_frames)
        else:
            raise ValueError(
                "longform_max_n_frames needs batch_size=1 and one process, not "
                f"batch_size={self._size} and {self.num_replicas}"
            )
        return table.make_sized_buckets(
            rows, self._size, self._kind, self.dynamic_batching, self.num_replicas
        )
