import numpy as np

from chainer_compat.preprocess import Transformation

ESPNET_SPEC_AUGMENT = [
    {"type": "time_warp", "max_time_warp": 5, "inplace": True, "mode": "PIL"},
    {"type": "freq_mask", "F": 30, "n_mask": 2, "inplace": True, "replace_with_zero": False},
    {"type": "time_mask", "T": 40, "n_mask": 2, "inplace": True, "replace_with_zero": False},
]


def make_transformation(*steps):
    return Transformation({"process": list(steps)})


def make_features(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng(seed).normal(2, 3, shape).astype(dtype)


def make_recording(samples, *channels, seed=0):
    """Return a tone over noise that swells and fades, as 16-bit samples."""
    noise = np.random.default_rng(seed).normal(0, 300, (*channels, samples))
    times = np.arange(samples)
    return ((noise + 6000 * np.sin(times * 0.13)) * (1.1 + np.cos(times / 300))).T.astype(np.int16)


def compute_cmvn_statistics(x):
    """Return Kaldi's CMVN statistics of some frames."""
    x = x.astype(np.float64)
    return np.array([[*x.sum(0), len(x)], [*np.square(x).sum(0), 0]])
