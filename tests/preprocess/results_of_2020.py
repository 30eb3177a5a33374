"""The cases in `results_of_2020.npz`, and the script that generates that file with ESPnet 0.9.6.

    python -m tests.preprocess.results_of_2020 PYTHON [ESPNET_CHECKOUT]

PYTHON is a Python 3.7 with the versions in `LIBRARY_VERSIONS`, and h5py, kaldiio and PyYAML.
"""

import contextlib
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import kaldiio
import numpy as np
import soundfile

from tests.preprocess.oracle import Oracle
from tests.preprocess.oracle_server import decode_array, encode_array
from tests.preprocess.support import ESPNET_SPEC_AUGMENT, compute_cmvn_statistics
from tests.releases import install_release

RESULTS_PATH = Path(__file__).with_suffix(".npz").absolute()
LIBRARY_VERSIONS = {"numpy": "1.18.5", "librosa": "0.7.2", "resampy": "0.2.2", "PIL": "6.2.2"}

# Unlike `default_rng`, RandomState gives the same values in every NumPy release.
_generator = np.random.RandomState(0)
FEATURES = _generator.normal(2, 3, (45, 32)).astype(np.float32)
NARROW_FEATURES = FEATURES[:20, :5]
STEREO = _generator.randint(-3000, 3000, (600, 2)).astype(np.int16)
MONO = STEREO[:, 0]
SPECTRA = _generator.normal(0, 3, (12, 33, 2)).astype(np.float32).view(np.complex64)[..., 0]

FRAMING = {"n_fft": 64, "n_shift": 48}
FBANK = {"type": "fbank", "fs": 8000, "n_mels": 23, "n_fft": 256, "n_shift": 80}
SPEED = {"type": "speed_perturbation", "lower": 0.7, "upper": 1.4}
CMVN = {"type": "cmvn", "stats": "cmvn.mat", "norm_vars": True}


class Case(NamedTuple):
    steps: list[dict]
    x: np.ndarray
    tolerance: float = 2e-6
    uttids: list[str] | None = None

    def make_request(self):
        return [encode_array(self.x)], self.uttids, {"train": True}, 0


CASES = {
    "identity": Case([{"type": "identity"}], NARROW_FEATURES),
    "warp_and_masks": Case(ESPNET_SPEC_AUGMENT, FEATURES),
    "wide_warp": Case([{"type": "time_warp", "max_time_warp": 20}], FEATURES[:, :5]),
    "spec_augment": Case(
        [{"type": "spec_augment", "max_time_warp": 9, "max_freq_width": 9, "max_time_width": 9}],
        FEATURES,
    ),
    "delta": Case([{"type": "delta"}], NARROW_FEATURES),
    "cmvn": Case([CMVN], NARROW_FEATURES),
    "reverse_cmvn": Case([CMVN | {"reverse": True}], NARROW_FEATURES),
    "utterance_cmvn": Case([{"type": "utterance_cmvn", "norm_vars": True}], NARROW_FEATURES, 1e-5),
    "stft": Case([{"type": "stft", "win_length": 50, **FRAMING}], MONO),
    "uncentred_stft": Case([{"type": "stft", "center": False, **FRAMING}], MONO),
    "istft": Case([{"type": "istft", "n_shift": 16, "window": "hamming"}], SPECTRA, 1e-5),
    "spectrogram": Case([{"type": "spectrogram", "window": "blackman", **FRAMING}], STEREO),
    "fbank": Case([FBANK], MONO, 2e-4),
    "odd_fbank": Case([FBANK | {"n_fft": 255}], MONO, 2e-4),
    "stft2fbank": Case(
        [{"type": "stft2fbank", "fs": 8000, "n_mels": 9, "n_fft": 65, "fmin": 80, "fmax": 3600}],
        SPECTRA,
        2e-4,
    ),
    "channel_selector": Case([{"type": "channel_selector"}], STEREO),
    "kaiser_best": Case([SPEED], MONO, 1e-5),
    "kaiser_fast": Case(
        [SPEED | {"res_type": "kaiser_fast", "upper": 0.9, "keep_length": False}], MONO, 1e-5
    ),
    "volume_and_noise": Case([{"type": "volume_perturbation"}, {"type": "noise_injection"}], MONO),
    "bandpass": Case([{"type": "bandpass_perturbation", "axes": [1]}], SPECTRA),
    "rir_convolve": Case([{"type": "rir_convolve", "utt2rir": "utt2rir"}], MONO, uttids=["a"]),
}


def write_input_files():
    """Write the files that `CASES` name to the current directory."""
    kaldiio.save_mat("cmvn.mat", compute_cmvn_statistics(FEATURES[:, :5]))
    soundfile.write("rir.wav", STEREO[:41, 1] // 100, 8000)
    Path("utt2rir").write_text("a rir.wav\n")


def generate_results(python, checkout=None):
    for module, version in LIBRARY_VERSIONS.items():
        check = f"from {module} import __version__ as v; assert v == {version!r}, v"
        subprocess.run([python, "-I", "-c", check], check=True)
    python, checkout = (
        Path(python).absolute(),
        Path(checkout or install_release("0.9.6")).absolute(),
    )
    arrays = {}
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        write_input_files()
        oracle = Oracle(python, checkout, is_old=False)
        with oracle.process:
            for name, case in CASES.items():
                [result], draws = oracle.request_result(case.steps, *case.make_request())
                arrays[name], arrays[f"{name}_draws"] = decode_array(result), np.array(draws)
    np.savez_compressed(RESULTS_PATH, **arrays)


if __name__ == "__main__":
    generate_results(*sys.argv[1:])
