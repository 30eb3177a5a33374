"""Steps between recordings, their spectra and log mel filterbanks.

A recording is (samples,) or (samples, channels), and its spectra are (frames, bins) or
(frames, channels, bins).
"""

import functools
import logging
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

from chainer_compat.preprocess import fourier
from chainer_compat.preprocess.fourier import MelFilters, Window
from chainer_compat.preprocess.step import CallInfo, PreprocessError, UtteranceStep, require_ndim

logger = logging.getLogger(__name__)

MEL_FLOOR = 1e-10
# This many samples of frames, and their spectra, fit in the CPU cache.
SAMPLES_PER_BLOCK = 1 << 16
_SPECTRA_SHAPES = "(frames, bins) or (frames, channels, bins)"


class _StftStep(UtteranceStep):
    makes_new_arrays = True

    n_fft: int
    n_shift: int
    win_length: int | None
    window: Window
    center = True
    pad_mode = "reflect"

    def prepare_step(self) -> None:
        self.require_at_least(1, "n_fft", "n_shift")
        window = fourier.make_padded_window(self.window, self.win_length, self.n_fft)
        # NumPy's FFT stays in float32 only with norm="forward"; the factor `n_fft` undoes that
        # scaling. The window is tiled because one long multiplication is faster than a broadcast.
        block_frames = max(SAMPLES_PER_BLOCK // self.n_fft, 1)
        self._windows = np.tile((window * self.n_fft).astype(np.float32), (block_frames, 1))
        self._framing = self.n_fft, self.n_shift, self.pad_mode if self.center else None
        self._bins = self.n_fft // 2 + 1

    def compute_features(
        self, x: np.ndarray, width: int, dtype: DTypeLike, write_block: Callable[..., object]
    ) -> np.ndarray:
        """Return `width` features per frame, which `write_block(spectra, out)` computes."""
        require_ndim(x, (1, 2), "(samples,) or (samples, channels)")

        def process_channel(samples: np.ndarray) -> np.ndarray:
            frames = fourier.split_frames(samples, *self._framing)
            features = np.empty((len(frames), width), dtype)
            for start in range(0, len(frames), len(self._windows)):
                block = slice(start, start + len(self._windows))
                windowed = frames[block].copy()
                windowed *= self._windows[: len(windowed)]
                write_block(np.fft.rfft(windowed, norm="forward"), features[block])
            return features

        return _map_channels(process_channel, x, has_channels=x.ndim == 2)


@dataclass(eq=False)
class Stft(_StftStep):
    """`stft`: the complex spectra of frames that are `n_shift` samples apart."""

    n_fft: int
    n_shift: int
    win_length: int | None = None
    window: Window = "hann"
    center: bool = True
    pad_mode: str = "reflect"

    def process_utterance(self, x: np.ndarray, uttid: str | None, call: CallInfo) -> np.ndarray:
        return self.compute_features(x, self._bins, np.complex64, np.positive)


@dataclass(eq=False)
class Spectrogram(_StftStep):
    """`spectrogram`: the magnitudes of `stft`."""

    n_fft: int
    n_shift: int
    win_length: int | None = None
    window: Window = "hann"

    def process_utterance(self, x: np.ndarray, uttid: str | None, call: CallInfo) -> np.ndarray:
        return self.compute_features(x, self._bins, np.float32, np.abs)


@dataclass(eq=False)
class LogMelSpectrogram(_StftStep):
    """`fbank`: log10 of the magnitudes in `n_mels` mel bands, from 0 to half of `fs`.

    ESPnet accepts `fmin`, `fmax` and `eps` and ignores them, and so does this step.
    """

    fs: float
    n_mels: int
    n_fft: int
    n_shift: int
    win_length: int | None = None
    window: Window = "hann"
    fmin: float | None = None
    fmax: float | None = None
    eps: float = MEL_FLOOR
    old_librosa: bool = False

    def prepare_step(self) -> None:
        self.require_at_least(1, "fs", "n_mels")
        super().prepare_step()
        frequencies = fourier.compute_bin_frequencies(self.fs, self.n_fft, self.old_librosa)
        self._filters = MelFilters(frequencies, self.n_mels, 0, self.fs / 2)
        if self.fmin or self.fmax not in (None, self.fs / 2) or self.eps != MEL_FLOOR:
            logger.warning(
                "fbank ignores fmin, fmax and eps, as it does in ESPnet; "
                "to limit the band, use stft and then stft2fbank"
            )

    def process_utterance(self, x: np.ndarray, uttid: str | None, call: CallInfo) -> np.ndarray:
        return _take_log10(self.compute_features(x, self.n_mels, np.float32, self._write_mels))

    def _write_mels(self, spectra: np.ndarray, out: np.ndarray) -> None:
        self._filters.apply_filters(np.abs(spectra), out)


@dataclass(eq=False)
class Stft2LogMelSpectrogram(UtteranceStep):
    """`stft2fbank`: log10 of the magnitudes of spectra in mel bands from `fmin` to `fmax`.

    ESPnet accepts `eps` here and ignores it.
    """

    fs: float
    n_mels: int
    n_fft: int
    fmin: float | None = None
    fmax: float | None = None
    eps: float = MEL_FLOOR
    old_librosa: bool = False

    def prepare_step(self) -> None:
        self.require_at_least(1, "fs", "n_mels", "n_fft")
        fmax = self.fs / 2 if self.fmax is None else self.fmax
        frequencies = fourier.compute_bin_frequencies(self.fs, self.n_fft, self.old_librosa)
        self._filters = MelFilters(frequencies, self.n_mels, self.fmin or 0, fmax)
        if self.eps != MEL_FLOOR:
            logger.warning("stft2fbank ignores eps, as it does in ESPnet")

    def process_utterance(self, x: np.ndarray, uttid: str | None, call: CallInfo) -> np.ndarray:
        require_ndim(x, (2, 3), _SPECTRA_SHAPES)
        if x.shape[-1] != (bins := self.n_fft // 2 + 1):
            raise PreprocessError(f"n_fft {self.n_fft} is for {bins} bins, not {x.shape[-1]}")
        magnitudes = np.abs(x).reshape(-1, bins)
        mels = np.empty((len(magnitudes), self.n_mels), np.result_type(magnitudes, np.float32))
        self._filters.apply_filters(magnitudes, mels)
        return _take_log10(mels).reshape(*x.shape[:-1], self.n_mels)


@dataclass(eq=False)
class IStft(UtteranceStep):
    """`istft`: the inverse of `stft`."""

    n_shift: int
    win_length: int | None = None
    window: Window = "hann"
    center: bool = True

    def prepare_step(self) -> None:
        self.require_at_least(1, "n_shift")

    def process_utterance(self, x: np.ndarray, uttid: str | None, call: CallInfo) -> np.ndarray:
        require_ndim(x, (2, 3), _SPECTRA_SHAPES)
        n_fft = 2 * (x.shape[-1] - 1)
        window = fourier.make_padded_window(self.window, self.win_length, n_fft)
        invert = functools.partial(fourier.overlap_add, window=window, shift=self.n_shift)
        samples = _map_channels(invert, x, has_channels=x.ndim == 3)
        if self.center:
            samples = samples[n_fft // 2 : -n_fft // 2]
        return samples.astype(np.result_type(x.real, np.float32))


def _map_channels(
    process_channel: Callable[[np.ndarray], np.ndarray], x: np.ndarray, has_channels: bool
) -> np.ndarray:
    if not has_channels:
        return process_channel(x)
    return np.stack([process_channel(channel) for channel in x.swapaxes(0, 1)], axis=1)


def _take_log10(mels: np.ndarray) -> np.ndarray:
    return np.log10(mels.clip(MEL_FLOOR, np.inf, out=mels), out=mels)
