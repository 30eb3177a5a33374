"""ESPnet1's `make_batchset` and `batchfy_*` functions, which group utterances into batches."""

from chainer_compat.batching.batchset import (
    BATCH_COUNT_CHOICES,
    BATCH_SORT_KEY_CHOICES,
    batchfy_by_bin,
    batchfy_by_frame,
    batchfy_by_seq,
    batchfy_shuffle,
    make_batchset,
)

__all__ = [
    "BATCH_COUNT_CHOICES",
    "BATCH_SORT_KEY_CHOICES",
    "batchfy_by_bin",
    "batchfy_by_frame",
    "batchfy_by_seq",
    "batchfy_shuffle",
    "make_batchset",
]
