"""Preprocessing alone, on batches of 32 that are already in memory, with torch on one thread.

lhotse gets the same settings and its own kind of input: a padded tensor for SpecAugment, and
float32 samples for fbank. Its masks share one mean, and its fbank is Kaldi's, so the work is alike
but not the same. It also copies the batch, where the upstream config works in place. For fbank, its
time is that of the quicker of its two calls.
"""

import functools
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from lhotse import Fbank, FbankConfig
from lhotse.dataset import SpecAugment

from chainer_compat.preprocess import Transformation
from tests.corpora import LONG_FRAMES, SAMPLE_RATE, SHORT_FRAMES
from tests.originals import load_espnet_module
from tests.preprocess.support import ESPNET_SPEC_AUGMENT, make_features, make_recording
from tools.benchmarks.harness import compare_times, measure_median_seconds, report_costs

BATCH_SIZE = 32
ROUNDS = 15
FRAMING = {"n_fft": 512, "n_shift": 160, "win_length": 400}
FBANK = {"type": "fbank", "fs": SAMPLE_RATE, "n_mels": 80, **FRAMING}


def make_contenders(steps: list[dict], xs: list[np.ndarray]) -> dict[str, Callable]:
    config = {"process": steps}
    espnet_transformation = load_espnet_module("transform.transformation").Transformation(config)
    calls = {
        name: functools.partial(transform, [x.copy() for x in xs], train=True)
        for name, transform in [("ours", Transformation(config)), ("ESPnet", espnet_transformation)]
    }
    for call in calls.values():
        call()  # ESPnet's side imports and compiles on its first call.
    return calls


def bench_spec_augment(length: str, xs: list[np.ndarray], max_time_warp: int) -> None:
    warp, *masks = ESPNET_SPEC_AUGMENT
    calls = make_contenders([warp | {"max_time_warp": max_time_warp}, *masks], xs)
    padded = torch.nn.utils.rnn.pad_sequence(list(map(torch.from_numpy, xs)), batch_first=True)
    lhotse = SpecAugment(max_time_warp, 2, 30, 2, 40, max_frames_mask_fraction=1, p=1)
    calls = {"lhotse": lambda: lhotse(padded), **calls}
    compare_times(
        f"SpecAugment, warp of {max_time_warp}, {length}", calls, min_ratio=2, rounds=ROUNDS
    )


def bench_fbank(length: str, xs: list[np.ndarray]) -> None:
    lhotse = Fbank(FbankConfig(sampling_rate=SAMPLE_RATE, num_mel_bins=80))
    samples = [x.astype(np.float32) / 32768 for x in xs]
    calls = {
        "batch": lambda: lhotse.extract_batch(samples, SAMPLE_RATE),
        "each": lambda: [lhotse.extract(x, SAMPLE_RATE) for x in samples],
    }
    times = measure_median_seconds(calls | make_contenders([FBANK], xs), ROUNDS)
    fastest = min(times.pop(contender) for contender in calls)
    report_costs(f"fbank, {length}", {"lhotse": fastest, **times}, min_ratio=2)


def run_suite(directory: Path) -> None:
    torch.set_num_threads(1)
    for length, (min_frames, max_frames) in {"short": SHORT_FRAMES, "long": LONG_FRAMES}.items():
        # A batch holds utterances of about one length.
        frames = [(min_frames + max_frames) // 2 + n for n in range(BATCH_SIZE)]
        matrices = [make_features(n, 83, seed=n) for n in frames]
        recordings = [make_recording(n * SAMPLE_RATE // 100, seed=n) for n in frames]
        for max_time_warp in (5, 80):
            bench_spec_augment(length, matrices, max_time_warp)
        bench_fbank(length, recordings)
        for steps, xs in [
            ([{"type": "delta"}], matrices),
            ([{"type": "utterance_cmvn", "norm_vars": True}], matrices),
            ([FBANK | {"n_fft": 1024, "n_shift": 256, "win_length": None}], recordings),
            ([{"type": "stft", **FRAMING}], recordings),
            ([{"type": "noise_injection"}], recordings),
        ]:
            size = f", n_fft {steps[0]['n_fft']}" if "n_fft" in steps[0] else ""
            compare_times(
                f"{steps[0]['type']}{size}, {length}", make_contenders(steps, xs), rounds=ROUNDS
            )
        bench_speed(length, recordings[:4])


def bench_speed(length: str, xs: list[np.ndarray]) -> None:
    """ESPnet's step crashes, so the peer is the call of librosa that it would make."""
    import librosa

    transformation = Transformation({"process": [{"type": "speed_perturbation", "lower": 1.1}]})

    def resample_with_librosa() -> object:
        floats = (x.astype(np.float32) for x in xs)
        return [
            librosa.resample(x, orig_sr=1.1, target_sr=1, res_type="kaiser_best") for x in floats
        ]

    resample_with_librosa()
    compare_times(
        f"speed_perturbation, {length}",
        {"ours": lambda: transformation(xs), "librosa": resample_with_librosa},
    )
