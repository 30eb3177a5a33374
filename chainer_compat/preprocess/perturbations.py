"""Waveform augmentations: speed, volume, dropped bands, noise and reverberation.

In ESPnet each step has its own generator, which every worker copies and no snapshot stores. These
steps make the same draws from NumPy's global generator, which the loader seeds for each batch.
"""

import functools
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType

import numpy as np

from chainer_compat.preprocess import files, resampling
from chainer_compat.preprocess.step import CallInfo, PreprocessError, UtteranceStep, require_ndim

logger = logging.getLogger(__name__)

Generator = np.random.RandomState | ModuleType


class _Perturbation(UtteranceStep):
    is_augmentation = True

    lower: float
    upper: float
    seed: int | None

    def get_generator(self, call: CallInfo) -> Generator:
        """Return NumPy's global generator, except in a feature script, where `seed` applies."""
        if self.seed is not None and call.is_single_array and call.train is None:
            return self._seeded_generator
        return np.random

    @functools.cached_property
    def _seeded_generator(self) -> np.random.RandomState:
        return np.random.RandomState(self.seed)


class _RatioPerturbation(_Perturbation):
    """A step whose ratio is drawn from `lower` to `upper`, or read from `utt2ratio`."""

    utt2ratio: files.Path | None

    def prepare_step(self) -> None:
        self._ratios = None if self.utt2ratio is None else files.read_numbers(self.utt2ratio)

    def get_ratio(self, uttid: str | None, call: CallInfo) -> float:
        if self._ratios is None:
            return self.get_generator(call).uniform(self.lower, self.upper)
        return files.get_table_entry(uttid, self._ratios, self.utt2ratio)


@dataclass(eq=False)
class SpeedPerturbation(_RatioPerturbation):
    """`speed_perturbation`: resample, which changes tempo and pitch together, as sox's speed does.

    With `keep_length`, both ends are then trimmed or zero-padded. `old_librosa` selects the filters
    that librosa had until 2022.
    """

    lower: float = 0.9
    upper: float = 1.1
    utt2ratio: files.Path | None = None
    keep_length: bool = True
    res_type: str = "kaiser_best"
    seed: int | None = None
    old_librosa: bool = False

    def process_utterance(self, x: np.ndarray, uttid: str | None, call: CallInfo) -> np.ndarray:
        require_ndim(x, (1, 2), "(samples,) or (samples, channels)")
        speed = self.get_ratio(uttid, call)
        if not 0.01 <= speed <= 100:
            raise PreprocessError(f"speed must be from 0.01 to 100, not {speed}")
        x = x.astype(np.float32)
        if speed == 1 or not x.size:
            return x
        y = np.apply_along_axis(self._resample, 0, x, speed)
        if not self.keep_length:
            return y
        margin = abs(len(y) - len(x)) // 2
        if len(y) > len(x):
            return y[margin : margin + len(x)]
        padded = np.zeros_like(x)
        padded[margin : margin + len(y)] = y
        return padded

    def _resample(self, samples: np.ndarray, speed: float) -> np.ndarray:
        filters = resampling.OLD_FILTERS if self.old_librosa else resampling.FILTERS
        if self.res_type in filters:
            return resampling.resample(samples, speed, filters[self.res_type])
        try:
            import librosa
        except ImportError:
            raise PreprocessError(
                f"res_type {self.res_type!r} needs librosa; {' and '.join(filters)} do not"
            ) from None
        return librosa.resample(samples, orig_sr=speed, target_sr=1, res_type=self.res_type)


@dataclass(eq=False)
class VolumePerturbation(_RatioPerturbation):
    """`volume_perturbation`: change the level, by decibels or, without `dbunit`, by a factor."""

    lower: float = -1.6
    upper: float = 1.6
    utt2ratio: files.Path | None = None
    dbunit: bool = True
    seed: int | None = None

    def process_utterance(self, x: np.ndarray, uttid: str | None, call: CallInfo) -> np.ndarray:
        return x.astype(np.float32) * _to_gain(self.get_ratio(uttid, call), self.dbunit)


@dataclass(eq=False)
class BandpassPerturbation(_Perturbation):
    """`bandpass_perturbation`: zero each index along `axes` whose normal draw is below a ratio.

    ESPnet ignores negative axes, so the default keeps or zeroes the entire utterance.
    """

    lower: float = 0.0
    upper: float = 0.75
    seed: int | None = None
    axes: Sequence[int] = (-1,)

    def prepare_step(self) -> None:
        if all(axis < 0 for axis in self.axes):
            logger.warning(
                "bandpass_perturbation ignores negative axes, as it does in ESPnet, and so zeroes "
                "entire utterances; to drop bins of (frames, bins), give axes: [1]"
            )

    def process_utterance(self, x: np.ndarray, uttid: str | None, call: CallInfo) -> np.ndarray:
        require_ndim(x, (2, 3), "(frames, bins) or (frames, channels, bins)")
        generator = self.get_generator(call)
        ratio = generator.uniform(self.lower, self.upper)
        shape = [size if axis in self.axes else 1 for axis, size in enumerate(x.shape)]
        return x * (generator.standard_normal(shape) > ratio)


@dataclass(eq=False)
class NoiseInjection(_RatioPerturbation):
    """`noise_injection`: add white noise, or the utterance's recording in `utt2noise`.

    The ratio is the RMS of the noise relative to that of the utterance.
    """

    utt2noise: files.Path | None = None
    lower: float = -20
    upper: float = -5
    utt2ratio: files.Path | None = None
    filetype: str = "list"
    dbunit: bool = True
    seed: int | None = None

    def prepare_step(self) -> None:
        super().prepare_step()
        self._noises = self.utt2noise and files.RecordingTable(self.utt2noise, self.filetype)

    def process_utterance(self, x: np.ndarray, uttid: str | None, call: CallInfo) -> np.ndarray:
        x = x.astype(np.float32)
        generator = self.get_generator(call)
        level = _to_gain(self.get_ratio(uttid, call), self.dbunit) * _compute_rms(x)
        if not isinstance(self._noises, files.RecordingTable):
            return x + generator.normal(0, 1, x.shape) * level
        if uttid is None:
            uttid = self._noises.uttids[generator.randint(len(self._noises.uttids))]
        noise = self._noises.read_recording(uttid).astype(np.float32)
        if not noise.any():
            raise PreprocessError(f"the noise in {self.utt2noise} is silent")
        if noise.shape[1:] not in ((), x.shape[1:]):
            raise PreprocessError(f"noise of shape {noise.shape} does not match shape {x.shape}")
        # A longer noise is cropped at a random offset, and a shorter noise is tiled around one.
        length_difference = len(noise) - len(x)
        offset = generator.randint(abs(length_difference)) if length_difference else 0
        indices = np.arange(len(x)) + (offset if length_difference > 0 else -offset)
        scaled_noise = noise[indices % len(noise)] * (level / _compute_rms(noise))
        return (x.T + scaled_noise.T).T


@dataclass(eq=False)
class RIRConvolve(UtteranceStep):
    """`rir_convolve`: convolve one channel with the utterance's room impulse response.

    A response with several channels gives (samples, channels).
    """

    is_augmentation = True

    utt2rir: files.Path
    filetype: str = "list"

    def prepare_step(self) -> None:
        self._responses = files.RecordingTable(self.utt2rir, self.filetype)

    def process_utterance(self, x: np.ndarray, uttid: str | None, call: CallInfo) -> np.ndarray:
        require_ndim(x, (1,), "one channel, (samples,)")
        response = self._responses.read_recording(uttid)
        if not x.size or not response.size:
            raise PreprocessError("the recording or its impulse response is empty")
        # Transpose to (channels, samples). ESPnet requires files that are stored in that order.
        if response.ndim == 2 and len(response) > response.shape[1]:
            response = response.T
        shorter, longer = sorted((len(x), response.shape[-1]))
        size = 1 << (shorter + longer - 2).bit_length()
        spectrum = np.fft.rfft(x.astype(np.float64), size) * np.fft.rfft(response, size)
        start = (shorter - 1) // 2
        return np.fft.irfft(spectrum, size).T[start : start + longer].astype(np.float32, order="C")


def _to_gain(ratio: float, is_decibels: bool) -> float:
    return 10 ** (ratio / 20) if is_decibels else ratio


def _compute_rms(x: np.ndarray) -> float:
    return float(np.sqrt(np.square(x).mean())) if x.size else 0.0
