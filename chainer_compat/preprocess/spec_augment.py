"""SpecAugment: a time warp, frequency masks and time masks.

The random draws depend only on shapes. A step therefore makes all draws of a batch at once, with
ESPnet's generators and order, and defers the arithmetic until each utterance is consumed.
"""

import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from chainer_compat.preprocess.bicubic_resize import Lengths, plan_resizes
from chainer_compat.preprocess.step import CallInfo, LazyStep, PreprocessError, tag_utterance_errors

TIME, FREQUENCY = 0, 1
# Up to this size, a float32 sum has a relative error below 1e-6 and BLAS starts no threads.
MAX_FLOAT32_SUM_SIZE = 1 << 18
_ONES = np.ones(MAX_FLOAT32_SUM_SIZE, np.float32)

Warp = tuple[Lengths, Lengths]
"""The old and new length of the segments before and after the warp point."""
Arrays = Iterable[np.ndarray]


class _SpecAugmentStep(LazyStep):
    is_augmentation = True
    min_ndim, needs_floats = 2, True

    @property
    def kwargs(self) -> dict[str, Any]:
        """The step's options, which a recipe may edit between epochs, as in ESPnet."""
        return vars(self)

    def validate_batch(self, batch: list[np.ndarray], call: CallInfo) -> None:
        if call.train is None:
            raise PreprocessError(
                "SpecAugment applies in training only, so pass train=True or train=False "
                "(to LoadInputsAndTargets, in preprocess_args)"
            )
        for x, uttid in zip(batch, call.uttids, strict=True):
            if x.ndim < self.min_ndim or (self.needs_floats and x.dtype.kind != "f"):
                message = f"expected (frames, bins) in floating point, not {x.dtype}{list(x.shape)}"
                with tag_utterance_errors(uttid):
                    raise PreprocessError(message)

    def __call__(self, x: np.ndarray, train: bool) -> np.ndarray:  # type: ignore[override]
        return super().__call__(x, train=train)


@dataclass(eq=False)
class TimeWarp(_SpecAugmentStep):
    """`time_warp`: move a random frame by up to `max_time_warp`, and stretch both sides to fit."""

    max_time_warp: int = 80
    inplace: bool = False
    mode: str = "PIL"

    def prepare_step(self) -> None:
        self.require_at_least(0, "max_time_warp")
        _check_warp_mode(self.mode)

    def process_lazily(self, batch: list[np.ndarray], xs: Arrays, call: CallInfo) -> Arrays:
        self.validate_batch(batch, call)
        warps = [_draw_warp(len(x), self.max_time_warp) for x in batch]
        return _apply_warps(xs, warps, self.inplace, call.owned)


@dataclass(eq=False)
class FreqMask(_SpecAugmentStep):
    """`freq_mask`: set `n_mask` bands of fewer than `F` bins to zero or to the mean."""

    needs_floats = False

    F: int = 30
    n_mask: int = 2
    replace_with_zero: bool = True
    inplace: bool = False

    def prepare_step(self) -> None:
        self.require_at_least(0, "F", "n_mask")

    def process_lazily(self, batch: list[np.ndarray], xs: Arrays, call: CallInfo) -> Arrays:
        self.validate_batch(batch, call)
        masks = _draw_masks(batch, FREQUENCY, self.F, self.n_mask)
        inplace = self.inplace or call.owned
        return _apply_masks(xs, FREQUENCY, masks, self.replace_with_zero, inplace)


@dataclass(eq=False)
class TimeMask(_SpecAugmentStep):
    """`time_mask`: set `n_mask` spans of fewer than `T` frames to zero or to the mean."""

    min_ndim, needs_floats = 1, False

    T: int = 40
    n_mask: int = 2
    replace_with_zero: bool = True
    inplace: bool = False

    def prepare_step(self) -> None:
        self.require_at_least(0, "T", "n_mask")

    def process_lazily(self, batch: list[np.ndarray], xs: Arrays, call: CallInfo) -> Arrays:
        self.validate_batch(batch, call)
        masks = _draw_masks(batch, TIME, self.T, self.n_mask)
        return _apply_masks(xs, TIME, masks, self.replace_with_zero, self.inplace or call.owned)


@dataclass(eq=False)
class SpecAugment(_SpecAugmentStep):
    """`spec_augment`: a time warp, then frequency masks, then time masks."""

    resize_mode: str = "PIL"
    max_time_warp: int = 80
    max_freq_width: int = 27
    n_freq_mask: int = 2
    max_time_width: int = 100
    n_time_mask: int = 2
    inplace: bool = True
    replace_with_zero: bool = True

    def prepare_step(self) -> None:
        self.require_at_least(0, "max_time_warp", "max_freq_width", "max_time_width")
        self.require_at_least(0, "n_freq_mask", "n_time_mask")
        _check_warp_mode(self.resize_mode)

    def process_lazily(self, batch: list[np.ndarray], xs: Arrays, call: CallInfo) -> Arrays:
        self.validate_batch(batch, call)
        warps, frequency_masks, time_masks = [], [], []
        for x in batch:
            warps.append(_draw_warp(len(x), self.max_time_warp))
            frequency_masks += _draw_masks([x], FREQUENCY, self.max_freq_width, self.n_freq_mask)
            time_masks += _draw_masks([x], TIME, self.max_time_width, self.n_time_mask)
        xs = _apply_warps(xs, warps, self.inplace, call.owned)
        inplace = self.inplace or call.owned
        xs = _apply_masks(xs, FREQUENCY, frequency_masks, self.replace_with_zero, inplace)
        return _apply_masks(xs, TIME, time_masks, self.replace_with_zero, inplace=True)


def _check_warp_mode(mode: str) -> None:
    if mode != "PIL":
        raise PreprocessError(f"unknown warp mode {mode!r}; use PIL or sparse_image_warp")


def _draw_warp(frames: int, limit: int) -> Warp | None:
    if not limit or frames <= 2 * limit:
        return None
    center = random.randrange(limit, frames - limit)
    target = random.randrange(center - limit, center + limit) + 1
    return (center, target), (frames - center, frames - target)


def _draw_masks(xs: Sequence[np.ndarray], axis: int, limit: int, count: int) -> list[list[slice]]:
    """Draw `count` masks along `axis` for each of `xs`.

    ESPnet draws two widths below `limit` for a mask. The first (`margin`) bounds the start, and
    cancels the mask if it is 0; the second is the actual width. A mask whose `margin` is not
    smaller than the axis is skipped.
    """
    if not limit:
        return [[] for _ in xs]
    batch_masks = []
    batch_widths = np.random.randint(0, limit, (len(xs), count, 2)).tolist()
    for x, widths in zip(xs, batch_widths, strict=True):
        size = x.shape[axis]
        masks = []
        for margin, width in widths:
            if margin < size:
                start = random.randrange(size - margin)
                if margin and width:
                    masks.append(slice(start, start + width))
        batch_masks.append(masks)
    return batch_masks


def _apply_warps(
    xs: Arrays, warps: list[Warp | None], inplace: bool, owned: bool
) -> Iterator[np.ndarray]:
    plans = iter(plan_resizes([side for warp in warps if warp for side in warp]))
    for x, warp in zip(xs, warps, strict=True):
        if warp is None:
            yield x
            continue
        # Pillow computes in float32, so a result that is not in place has that dtype.
        frames = np.ascontiguousarray(x, np.float32)
        may_overwrite = frames is not x or (x.flags.writeable and (inplace or owned))
        result = frames if may_overwrite else np.empty_like(frames)
        center, target = warp[0]
        left, right = next(plans), next(plans)
        old, new = frames.reshape(len(x), -1), result.reshape(len(x), -1)
        before, after = left.gather_windows(old[:center]), right.gather_windows(old[center:])
        left.write_frames(before, new[:target])
        right.write_frames(after, new[target:])
        if inplace and result is not x and x.flags.writeable:
            x[...] = result
            result = x
        yield result


def _apply_masks(
    xs: Arrays, axis: int, masks: list[list[slice]], with_zero: bool, inplace: bool
) -> Iterator[np.ndarray]:
    for x, utterance_masks in zip(xs, masks, strict=True):
        result = x if inplace and x.flags.writeable else x.copy()
        _fill_masks(result, axis, utterance_masks, with_zero)
        yield result


def _fill_masks(x: np.ndarray, axis: int, masks: list[slice], with_zero: bool) -> None:
    """Fill `masks` along `axis` of `x` in order. Each mean includes the earlier masks' values."""
    if not (masks and x.size):
        return
    if with_zero or x.dtype != np.float32 or x.ndim != 2 or x.size > MAX_FLOAT32_SUM_SIZE:
        for mask in masks:
            x.swapaxes(TIME, axis)[mask] = 0 if with_zero else x.mean()
    elif axis == TIME:
        total = float(np.einsum("i->", x.ravel()))
        for mask in masks:
            region, mean = x[mask], total / x.size
            total += mean * region.size - float(region.sum())
            region.fill(mean)
    else:
        sums = _ONES[: len(x)].dot(x).tolist()
        for mask in masks:
            x[:, mask] = mean = sum(sums) / x.size
            sums[mask] = [mean * len(x)] * len(sums[mask])
