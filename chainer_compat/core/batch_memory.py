"""Memory for batches, and the context that a loader provides to the code that reads a batch.

Recipes wrap their reader in a lambda, so the allocator and the next batch are passed in context
variables. A worker's allocator returns shared memory, so a batch read into it is never copied.
"""

import math
import sys
import threading
from collections.abc import Callable
from contextvars import ContextVar
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

# The alignment of torch's own tensors. The last bit of a BLAS result can depend on alignment.
ALIGNMENT = 64
# Enough for a source and a target, before and after padding, while the previous batch is alive.
MAX_BLOCKS = 6
_MIN_BLOCK_BYTES, _MAX_BLOCK_BYTES = 1 << 18, 1 << 28


class _BlockPool(threading.local):
    def __init__(self) -> None:
        self.blocks: list[np.ndarray] = []


_pool = _BlockPool()


def allocate_aligned(size: int) -> np.ndarray:
    """Return `size` aligned, uninitialised bytes that are private to this process."""
    return _slice_aligned(np.empty(size + ALIGNMENT, np.uint8), size)


def allocate_recycled(size: int) -> np.ndarray:
    """Like `allocate_aligned`, but reuse the block of an earlier batch if it is unreferenced.

    `free` returns a large block to the kernel, which zeroes every page again for the next batch.
    That takes up to a third of the loading time.
    """
    if not _MIN_BLOCK_BYTES <= size <= _MAX_BLOCK_BYTES:
        return allocate_aligned(size)
    blocks = _pool.blocks
    # Every view references its block, and so does every tensor made from a view.
    counts = _count_references(blocks)
    free = sorted((len(blocks[i]), i) for i, count in enumerate(counts) if count == _UNUSED_COUNT)
    for length, index in free:
        if length >= size + ALIGNMENT:
            return _slice_aligned(blocks[index], size)
    if free or len(blocks) == MAX_BLOCKS:
        del blocks[free[0][1] if free else 0]
    blocks.append(np.empty(size + ALIGNMENT, np.uint8))
    return _slice_aligned(blocks[-1], size)


def _slice_aligned(block: np.ndarray, size: int) -> np.ndarray:
    start = -block.ctypes.data % ALIGNMENT
    return block[start : start + size]


def _count_references(blocks: list[np.ndarray]) -> list[int]:
    return list(map(sys.getrefcount, blocks))


(_UNUSED_COUNT,) = _count_references([np.empty(1)])

allocator: ContextVar[Callable[[int], np.ndarray]] = ContextVar(
    "allocator", default=allocate_recycled
)

# With `num_workers=0`, the getter returns the `(id, entry)` pairs of the next batch, so that they
# can be prefetched during the training step. The list may be empty.
next_batch_getter: ContextVar[Callable[[], list[Any]]] = ContextVar("next_batch", default=list)


def allocate_batch_array(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Return an uninitialised array from `allocator`, for data that is returned in a batch."""
    dtype = np.dtype(dtype)
    return allocator.get()(math.prod(shape) * dtype.itemsize).view(dtype).reshape(shape)


def allocate_arrays(shapes: list[tuple[int, ...]], dtype: np.dtype) -> list[np.ndarray]:
    """Return uninitialised arrays of these `shapes`, as consecutive views of one private block."""
    ends = list(accumulate(map(math.prod, shapes), initial=0))
    values = allocate_recycled(ends[-1] * dtype.itemsize).view(dtype)
    return [values[ends[n] : ends[n + 1]].reshape(shape) for n, shape in enumerate(shapes)]
