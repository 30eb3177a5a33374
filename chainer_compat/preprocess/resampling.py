"""Band-limited resampling by any ratio, with the results of librosa's Kaiser filters."""

import functools
import math
from typing import NamedTuple

import numpy as np

SAMPLES_PER_BLOCK = 1024


class SincFilter(NamedTuple):
    """A sinc function under a Kaiser window, kept as a table and read by linear interpolation."""

    zero_crossings: int
    entries_per_crossing: int
    rolloff: float
    beta: float
    accumulates_time: bool = False
    """Whether sample times are a cumulative sum, which rounds differently from a product."""


# librosa takes these from resampy, which changed them under the same names in its version 0.3.
FILTERS = {
    "kaiser_best": SincFilter(50, 8192, 0.9173473712608761, 12.98458525),
    "kaiser_fast": SincFilter(24, 512, 0.8682120388377784, 9.90322449),
}
OLD_FILTERS = {
    "kaiser_best": SincFilter(64, 512, 0.9475937167399596, 14.76965646, accumulates_time=True),
    "kaiser_fast": SincFilter(16, 512, 0.85, 8.55550464, accumulates_time=True),
}


def resample(samples: np.ndarray, speed: float, sinc: SincFilter) -> np.ndarray:
    """Return the float32 `samples` of one channel, resampled to play `speed` times as fast."""
    ratio = 1 / speed
    result = np.zeros(math.ceil(len(samples) * ratio), np.float32)
    times = np.arange(int(len(samples) * ratio)) * (1 / ratio)
    if sinc.accumulates_time:
        times[1:] = np.full_like(times[1:], 1 / ratio).cumsum()
    cutoff = min(ratio, 1)  # A higher speed needs a lower cutoff, to avoid aliasing.
    table = _PhaseTable(sinc, cutoff)
    taps = table.taps
    # Row n of `earlier` holds the samples from n backwards, and row n of `later` those after n.
    padded = np.pad(samples, taps)
    earlier = np.lib.stride_tricks.sliding_window_view(padded[::-1].copy(), taps)[::-1][1:]
    later = np.lib.stride_tricks.sliding_window_view(padded, taps)[taps + 1 :]
    for start in range(0, len(times), SAMPLES_PER_BLOCK):
        block = times[start : start + SAMPLES_PER_BLOCK]
        indices = block.astype(np.intp)
        phase = cutoff * (block - indices)
        values = table.apply_filter(earlier[indices], phase)
        values += table.apply_filter(later[indices], cutoff - phase)
        result[start : start + len(block)] = values
    return result


class _PhaseTable:
    """One half of a filter, with a row of weights for each phase between two samples."""

    def __init__(self, sinc: SincFilter, cutoff: float) -> None:
        values, slopes = _compute_half_filter(sinc)
        self._entries = sinc.entries_per_crossing
        stride = int(cutoff * self._entries)
        self.taps = len(values) // stride
        offsets = np.arange(stride + 1)[:, None] + stride * np.arange(self.taps)
        is_used = offsets + stride <= len(values)
        gain = is_used * np.float32(cutoff)
        self._values = values.take(offsets, mode="clip") * gain
        self._slopes = slopes.take(offsets, mode="clip") * gain

    def apply_filter(self, neighbours: np.ndarray, phase: np.ndarray) -> np.ndarray:
        fraction, row = np.modf(phase * self._entries)
        rows = row.astype(np.intp)
        value = np.einsum("ij,ij->i", neighbours, self._values[rows])
        return value + fraction * np.einsum("ij,ij->i", neighbours, self._slopes[rows])


@functools.cache
def _compute_half_filter(sinc: SincFilter) -> tuple[np.ndarray, np.ndarray]:
    position = np.linspace(0, 1, sinc.zero_crossings * sinc.entries_per_crossing + 1)
    window = np.i0(sinc.beta * np.sqrt(1 - position**2)) / np.i0(sinc.beta)
    values = window * sinc.rolloff * np.sinc(sinc.rolloff * sinc.zero_crossings * position)
    return values.astype(np.float32), np.diff(values, append=values[-1]).astype(np.float32)
