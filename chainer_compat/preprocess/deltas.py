"""Delta features.

A frame and its derivatives are weighted sums of nearby frames, with the same weights except at the
ends. A block of frames is therefore one small matrix product, written directly to the output.
"""

import functools
from dataclasses import dataclass

import numpy as np

from chainer_compat.preprocess import step
from chainer_compat.preprocess.step import CallInfo, PreprocessError, PreprocessStep

BLOCK_FRAMES = 2
MAX_CONTEXT_FRAMES = 100


@dataclass(eq=False)
class AddDeltas(PreprocessStep):
    """`delta`: append `order` derivatives, each a regression over `window` frames either side."""

    makes_new_arrays = True

    window: int = 2
    order: int = 2

    def prepare_step(self) -> None:
        self.require_at_least(1, "window")
        self.require_at_least(0, "order")
        if self.window * self.order > MAX_CONTEXT_FRAMES:
            raise PreprocessError(f"window * order must be at most {MAX_CONTEXT_FRAMES}")

    def process_batch(self, xs: list[np.ndarray], call: CallInfo) -> list[np.ndarray]:
        for x, uttid in zip(xs, call.uttids, strict=True):
            with step.tag_utterance_errors(uttid):
                step.require_ndim(x, (2, 3), "(frames, bins)")
        shapes = [(len(x), (self.order + 1) * x.shape[1], *x.shape[2:]) for x in xs]
        dtype = np.result_type(np.float16, *{x.dtype for x in xs})
        results = call.allocate(shapes, dtype)
        for x, result in zip(xs, results, strict=True):
            if x.size:
                frames = np.ascontiguousarray(x, dtype).reshape(len(x), -1)
                self._write_deltas(frames, result.reshape(-1, frames.shape[1]))
        return results

    def _write_deltas(self, frames: np.ndarray, out: np.ndarray) -> None:
        """Write `order + 1` rows of `out` for each of `frames`."""
        length, bins = frames.shape
        rows, context = self.order + 1, self.window * self.order
        width = min(BLOCK_FRAMES + 2 * context, length)
        weights = _compute_weights(width, self.window, self.order, frames.dtype)
        tail = 0
        if length > width:
            blocks = (length - 2 * context) // BLOCK_FRAMES
            head, tail = context * rows, (context + blocks * BLOCK_FRAMES) * rows
            strides = BLOCK_FRAMES * frames.strides[0], frames.strides[0], frames.itemsize
            windows = np.ndarray((blocks, width, bins), frames.dtype, frames, 0, strides)
            middle = out[head:tail].reshape(blocks, -1, bins)
            np.matmul(weights[:head], frames[:width], out=out[:head])
            np.matmul(weights[head : head + BLOCK_FRAMES * rows], windows, out=middle)
        np.matmul(weights[len(weights) - len(out) + tail :], frames[-width:], out=out[tail:])


@functools.lru_cache(maxsize=32)
def _compute_weights(length: int, window: int, order: int, dtype: np.dtype) -> np.ndarray:
    """Return the matrix that maps `length` frames to their output rows, with edge padding."""
    frames = np.eye(length)
    distances = range(-window, window + 1)
    slope = np.zeros((length, length))
    for distance in distances:
        slope += distance * frames.take(np.arange(length) + distance, axis=0, mode="clip")
    slope /= sum(d * d for d in distances)
    powers = [np.linalg.matrix_power(slope, n) for n in range(order + 1)]
    return np.stack(powers, axis=1).reshape(-1, length).astype(dtype)
