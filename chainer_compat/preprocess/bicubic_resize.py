"""Resize segments of frames along time, with the result of Pillow's bicubic resize.

Each output frame is a weighted sum of a few input frames. A block of output frames reads one short
window of the input, so it is a small matrix product, and one NumPy call computes all blocks.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

BLOCK_FRAMES = 4
# The weights for this many frames fit in the CPU cache while they are computed.
FRAMES_PER_CHUNK = 6000

Lengths = tuple[int, int]
"""A segment's old and new length."""


class ResizePlan(NamedTuple):
    """The interpolation weights for one segment. All frame arrays are contiguous float32."""

    starts: np.ndarray
    """The first input frame of each block's window."""
    weights: np.ndarray
    """Of shape (blocks, BLOCK_FRAMES, window)."""

    def gather_windows(self, frames: np.ndarray) -> np.ndarray:
        """Copy each block's window, so that `frames` can be overwritten with the output."""
        count, bins = frames.shape
        width = self.weights.shape[2]
        window_dtype = _get_void_dtype(4 * width * bins)
        windows = np.ndarray(count - width + 1, window_dtype, frames, 0, 4 * bins)
        return np.ndarray((len(self.starts), width, bins), np.float32, windows[self.starts])

    def write_frames(self, windows: np.ndarray, out: np.ndarray) -> None:
        block_count, remainder = divmod(len(out), BLOCK_FRAMES)
        blocks = out[: block_count * BLOCK_FRAMES].reshape(block_count, BLOCK_FRAMES, out.shape[1])
        np.matmul(self.weights[:block_count], windows[:block_count], out=blocks)
        if remainder:
            np.matmul(self.weights[-1, :remainder], windows[-1], out=out[-remainder:])


@functools.lru_cache
def _get_void_dtype(size: int) -> np.dtype:
    """NumPy copies a window faster as one item of `size` bytes than as rows of floats."""
    return np.dtype((np.void, size))


def plan_resizes(lengths: Sequence[Lengths]) -> list[ResizePlan]:
    """Return a plan for each pair in `lengths`. One call is much faster than a call per pair."""
    by_width = defaultdict(list)
    for pair in lengths:
        by_width[_compute_window_width(*pair)].append(pair)
    plans: dict[Lengths, ResizePlan] = {}
    for width, same_width in by_width.items():
        for pairs in _iter_chunks(same_width):
            plans.update(zip(pairs, _plan_chunk(pairs, width), strict=True))
    return [plans[pair] for pair in lengths]


def _iter_chunks(pairs: list[Lengths]) -> Iterator[list[Lengths]]:
    first = frames = 0
    for end, (_, new) in enumerate(pairs, 1):
        frames += new
        if frames >= FRAMES_PER_CHUNK or end == len(pairs):
            yield pairs[first:end]
            first, frames = end, 0


def _compute_window_width(old: int, new: int) -> int:
    # The kernel extends two frames to each side, times the factor by which the segment shrinks.
    support = (min(BLOCK_FRAMES, new) - 1) * old / new + 4 * max(old / new, 1)
    return min(4 * math.ceil(support / 4), old)  # Rounded up so that most widths are equal.


def _plan_chunk(pairs: Sequence[Lengths], width: int) -> list[ResizePlan]:
    old, new = np.array(pairs, np.float64).T
    blocks = np.ceil(new / BLOCK_FRAMES).astype(np.intp)
    first_blocks = blocks.cumsum() - blocks
    rows = blocks * BLOCK_FRAMES
    scale = old / new
    spread = np.maximum(scale, 1)

    # Each output frame's position in the input. The last block is padded with its last frame.
    centres = np.arange(rows.sum(), dtype=np.float64)
    centres += (0.5 - first_blocks * BLOCK_FRAMES).repeat(rows)
    np.minimum(centres, (new - 0.5).repeat(rows), out=centres)
    centres *= scale.repeat(rows)
    starts = np.floor(centres[::BLOCK_FRAMES] + (0.5 - 2 * spread).repeat(blocks))
    starts = np.minimum(np.maximum(starts, 0), (old - width).repeat(blocks))
    centres -= starts.repeat(BLOCK_FRAMES)

    distances = np.arange(0.5, width, dtype=np.float32)[:, None] - centres.astype(np.float32)
    distances *= (1 / spread).astype(np.float32).repeat(rows)
    weights = _evaluate_cubic_kernel(distances)
    weights *= 1 / weights.sum(axis=0)
    by_block = weights.reshape(width, -1, BLOCK_FRAMES).transpose(1, 2, 0)
    starts = starts.astype(np.intp)
    return [
        ResizePlan(starts[first : first + count], by_block[first : first + count])
        for first, count in zip(first_blocks.tolist(), blocks.tolist(), strict=True)
    ]


def _evaluate_cubic_kernel(distances: np.ndarray) -> np.ndarray:
    """Return twice Keys' cubic kernel (a = -0.5), and overwrite `distances`.

    That is g(2 - |d|) - g(2 - 2|d|) / 2, where g(u) = u²(u - 1) above 0 and is 0 below.
    """
    zeros = np.zeros(distances.shape[1], np.float32)  # `maximum` is slow with a scalar.
    near = np.abs(distances, out=distances)
    far = 2 - near
    np.maximum(far, zeros, out=far)
    np.maximum(np.subtract(1, near, out=near), zeros, out=near)
    kernel = far - 1
    kernel *= np.square(far, out=far)
    correction = np.multiply(near, -4, out=far)
    correction += 2
    correction *= np.square(near, out=near)
    kernel += correction
    return kernel
