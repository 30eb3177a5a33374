"""Short-time Fourier transforms and mel filters, with librosa's conventions."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from chainer_compat.preprocess.step import PreprocessError

Window = str | float | Sequence[float]

MELS_PER_BAND = 16

# Cosine-sum windows under SciPy's names, since importing `scipy.signal` is slow.
_COSINE_WINDOWS = {
    ("hann", "han", "hanning"): (0.5, -0.5),
    ("hamming", "hamm", "ham"): (0.54, -0.46),
    ("blackman", "black", "blk"): (0.42, -0.5, 0.08),
    ("boxcar", "box", "ones", "rect", "rectangular"): (1.0,),
}


def make_padded_window(window: Window, length: int | None, n_fft: int) -> np.ndarray:
    """Return a periodic `window` of `length` samples, centred in `n_fft` samples."""
    length = n_fft if length is None else length
    if not 0 < length <= n_fft:
        raise PreprocessError(f"win_length must be from 1 to n_fft ({n_fft}), not {length}")
    is_array = isinstance(window, list | np.ndarray)
    values = np.asarray(window, float) if is_array else _make_named_window(window, length)
    if values.shape != (length,):
        raise PreprocessError(f"the window has {values.size} values, and win_length is {length}")
    margin = n_fft - length
    return np.pad(values, (margin // 2, margin - margin // 2))


def _make_named_window(window: Window, length: int) -> np.ndarray:
    for names, terms in _COSINE_WINDOWS.items():
        if window in names:
            angles = np.outer(np.arange(length) * (2 * np.pi / length), range(len(terms)))
            return np.cos(angles) @ terms if length > 1 else np.ones(1)
    try:
        from scipy.signal import get_window

        return get_window(window, length)
    except ImportError:
        known = ", ".join(names[0] for names in _COSINE_WINDOWS)
        raise PreprocessError(f"the window {window!r} needs SciPy; {known} do not") from None
    except ValueError as error:
        raise PreprocessError(f"unknown window {window!r}: {error}") from error


def split_frames(samples: np.ndarray, size: int, shift: int, pad_mode: Any) -> np.ndarray:
    """Return the overlapping frames of one channel, as a view of shape (frames, size)."""
    if not len(samples):
        raise PreprocessError("the recording is empty")
    if samples.dtype.kind == "f" and not np.isfinite(samples).all():
        raise PreprocessError("the recording has samples that are not finite")
    margin = size // 2
    if pad_mode == "reflect" and len(samples) > margin:  # `np.pad` would copy twice.
        parts = samples[margin:0:-1], samples, samples[-2 : -margin - 2 : -1]
        samples = np.concatenate(parts, dtype=np.float32)
    elif pad_mode is not None:
        samples = np.pad(samples.astype(np.float32), margin, pad_mode)
    if len(samples) < size:
        raise PreprocessError(f"{len(samples)} samples are fewer than n_fft ({size})")
    shape = (len(samples) - size) // shift + 1, size
    samples = np.ascontiguousarray(samples, np.float32)
    return np.ndarray(shape, np.float32, samples, 0, (4 * shift, 4))


def overlap_add(spectra: np.ndarray, window: np.ndarray, shift: int) -> np.ndarray:
    """Invert the STFT: return the samples whose frames have the given `spectra`."""
    frames = np.fft.irfft(spectra) * window
    indices = (np.arange(len(frames))[:, None] * shift + np.arange(len(window))).ravel()
    samples = np.bincount(indices, frames.ravel())
    gain = np.bincount(indices, np.tile(window**2, len(frames)))
    return np.divide(samples, gain, out=samples, where=gain > np.finfo(np.float32).tiny)


def compute_bin_frequencies(rate: float, n_fft: int, old_librosa: bool) -> np.ndarray:
    """Until 2022, librosa put the last bin at half the rate even where `n_fft` is odd."""
    return np.arange(n_fft // 2 + 1) * rate / (n_fft - n_fft % 2 if old_librosa else n_fft)


class MelFilters:
    """Triangular filters of equal area on Slaney's mel scale, for bins at `frequencies`."""

    def __init__(self, frequencies: np.ndarray, n_mels: int, fmin: float, fmax: float) -> None:
        if not 0 <= fmin < fmax:
            raise PreprocessError(f"fmin ({fmin}) must be at least 0 and below fmax ({fmax})")
        corners = _to_hertz(np.linspace(_to_mel(fmin), _to_mel(fmax), n_mels + 2))
        triangles = [np.interp(frequencies, corners[i : i + 3], (0, 1, 0)) for i in range(n_mels)]
        weights = (np.transpose(triangles) * 2 / (corners[2:] - corners[:-2])).astype(np.float32)
        # Neighbouring filters cover a narrow band, so most of the full product would be zeros.
        self._bands = []
        for first in range(0, n_mels, MELS_PER_BAND):
            mels = slice(first, first + MELS_PER_BAND)
            covered = np.flatnonzero(weights[:, mels].any(axis=1))
            bins = slice(covered[0], covered[-1] + 1) if len(covered) else slice(0)
            self._bands.append((bins, mels, weights[bins, mels].copy()))

    def apply_filters(self, magnitudes: np.ndarray, out: np.ndarray) -> None:
        for bins, mels, weights in self._bands:
            np.matmul(magnitudes[..., bins], weights, out=out[..., mels])


# Slaney's scale has 15 mels up to 1 kHz, evenly, and then 27 for each factor of 6.4.
def _to_mel(hertz: float) -> float:
    return 15 * hertz / 1000 if hertz < 1000 else 15 + 27 * np.log(hertz / 1000) / np.log(6.4)


def _to_hertz(mels: np.ndarray) -> np.ndarray:
    return 1000 * np.where(mels < 15, mels / 15, 6.4 ** ((mels - 15) / 27))
