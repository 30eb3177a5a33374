"""Reading and padding features, beside ESPnet's loader, reader and converter.

Every contender reads the same batches of 32 from a warm page cache. ESPnet's side is its
`ChainerDataLoader`, `LoadInputsAndTargets` and ASR `CustomConverter`; the kaldi-native-io side is
the same with the reader swapped. Workers are not persistent, so each epoch pays for their start.

Between batches we keep only open HDF5 files and the keys of scp and npz files. Workers begin every
epoch without those. Rows marked "first epoch" take them from our side, while ESPnet keeps its own.
"""

import functools
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import kaldi_native_io
import numpy as np

import chainer_compat
from tests.corpora import FORMATS, LONG_FRAMES, SHORT_FRAMES, write_corpus, write_mode_corpus
from tests.corpus.support import make_espnet_converter
from tests.originals import load_espnet_module
from tools.benchmarks.harness import compare_times

BATCH_SIZE = 32
MAIN_FORMATS = {"compressed ark": 6, "plain ark": 2, "HDF5": 2.5}
# Each length's frames, and the utterances that are written for a main format.
LENGTHS = {"short": (SHORT_FRAMES, 4096), "long": (LONG_FRAMES, 1024)}
# Batches in an epoch with workers. A real epoch has thousands, over which their start is spread.
WORKER_EPOCH = {"short": 512, "long": 128}
# Other formats get a quarter of the utterances, or this many times fewer.
SLOW_FORMATS = {
    "text ark": 128,
    "gzip HDF5": 16,
    "compressed npz": 16,
    "FLAC": 16,
    "FLAC in HDF5": 16,
}

ESPnetLoad = load_espnet_module("utils.io_utils").LoadInputsAndTargets


class NativeLoad(ESPnetLoad):
    def _get_from_loader(self, filepath: str, filetype: str) -> np.ndarray:
        return kaldi_native_io.FloatMatrix.read(filepath).numpy()


def group_batches(utterances: dict[str, dict]) -> list[list]:
    """Group by length, as recipes do."""
    items = sorted(utterances.items(), key=lambda u: (u[1]["input"] or u[1]["output"])[0]["shape"])
    return [items[start : start + BATCH_SIZE] for start in range(0, len(items), BATCH_SIZE)]


def get_first(batch: list) -> Any:
    return batch[0]


def make_epoch_runner(
    api: Any, converter: Any, load: Any, batches: list, workers: int = 0
) -> Callable:
    """Return a function that runs the next epoch of one loader."""
    dataset = api.TransformDataset(batches, api.Transform(converter, load))
    loader = api.ChainerDataLoader(
        dataset=dataset, batch_size=1, shuffle=True, num_workers=workers, collate_fn=get_first
    )

    def run_epoch() -> None:
        for _ in batches:
            loader.next()

    return run_epoch


def make_contenders(
    batches: list, converter: Any, espnet_convert: Any, workers: int = 0, **options: Any
) -> dict[str, Callable]:
    load = chainer_compat.LoadInputsAndTargets(**options)
    espnet_load = ESPnetLoad(**options)
    return {
        "ours": make_epoch_runner(chainer_compat, converter, load, batches, workers),
        "ESPnet": make_epoch_runner(
            load_espnet_module("utils.dataset"), espnet_convert, espnet_load, batches, workers
        ),
    }


def invalidate_before_epochs(epochs: dict[str, Callable], directory: Path) -> dict[str, Callable]:
    """Touch the files in `directory` before each of our epochs, which invalidates our caches."""

    def run_cold() -> None:
        for path in directory.glob("feats.*"):
            os.utime(path)
        epochs["ours"]()

    return epochs | {"ours": run_cold}


def read_bytes(directory: Path) -> None:
    """Copy every ark out of the page cache, which no reader can avoid."""
    block = bytearray(1 << 18)
    for path in directory.glob("*.ark"):
        with open(path, "rb", buffering=0) as file:
            while file.readinto(block):
                pass


def bench_main_format(directory: Path, format: str, length: str) -> None:
    frames, count = LENGTHS[length]
    distinct = group_batches(write_corpus(directory, format, count, frames))
    pad, espnet_convert = chainer_compat.PadConverter(), make_espnet_converter()
    repeated = distinct * (WORKER_EPOCH[length] // len(distinct))
    cases = [
        ("no workers", pad, distinct, 0, MAIN_FORMATS[format], 5),
        ("two workers", pad, repeated, 2, 5, 3),
    ]
    if format == "compressed ark":
        cases.append(("own converter", espnet_convert, distinct, 0, 3, 5))
    for case, converter, batches, workers, target, rounds in cases:
        epochs = make_contenders(batches, converter, espnet_convert, workers)
        if "ark" in format:
            api = load_espnet_module("utils.dataset")
            epochs["kaldi-native-io"] = make_epoch_runner(
                api, espnet_convert, NativeLoad(), batches, workers
            )
        if (format, workers) == ("plain ark", 0):
            epochs["the bytes alone"] = functools.partial(read_bytes, directory)
        compare_times(f"{format}, {length}, {case}", epochs, target, rounds)
    if format == "HDF5":
        epochs = invalidate_before_epochs(make_contenders(distinct, pad, espnet_convert), directory)
        compare_times(f"{format}, {length}, no workers, first epoch", epochs, MAIN_FORMATS[format])


def bench_other_format(directory: Path, format: str, length: str) -> None:
    frames, count = LENGTHS[length]
    count //= SLOW_FORMATS.get(format, 4)
    batches = group_batches(write_corpus(directory, format, count, frames))
    if format == "WAV in an ark":  # ESPnet's converter cannot take the pairs that its reader gives.
        epochs = make_contenders(batches, get_first, get_first)
    else:
        epochs = make_contenders(batches, chainer_compat.PadConverter(), make_espnet_converter())
    case = f"{format}, {length}"
    if FORMATS[format][0] in ("scp", "npz", "hdf5", "sound.hdf5"):
        case, epochs = f"{case}, first epoch", invalidate_before_epochs(epochs, directory)
    compare_times(case, epochs, 1, 1 if format == "text ark" else 5)


def bench_mode(directory: Path, mode: str, length: str) -> None:
    frames, count = LENGTHS[length]
    batches = group_batches(write_mode_corpus(directory, mode, count // 4, frames))
    options = {"mode": mode, "use_speaker_embedding": mode in ("tts", "vc")}
    compare_times(
        f"mode {mode}, {length}, no converter",
        make_contenders(batches, get_first, get_first, **options),
        1,
    )
    if mode == "asr":
        for case, converter in [
            ("PadConverter", chainer_compat.PadConverter()),
            ("own converter", make_espnet_converter()),
        ]:
            epochs = make_contenders(
                batches, converter, make_espnet_converter(), keep_all_data_on_mem=True
            )
            compare_times(f"kept in memory, {length}, {case}", epochs, 1)


def bench_check(directory: Path, count: int) -> None:
    """Time the whole command, beside a script that only reads each feature and looks for NaN."""
    write_corpus(directory, "compressed ark", count)
    manifest = str(directory / "data.json")
    script = (
        "import json, kaldiio, numpy\n"
        f"for entry in json.load(open({json.dumps(manifest)}))['utts'].values():\n"
        "    assert numpy.isfinite(kaldiio.load_mat(entry['input'][0]['feat'])).all()"
    )

    def make_command_runner(*arguments: str) -> Callable:
        command = [sys.executable, *arguments]
        return lambda: subprocess.run(command, check=True, stdout=subprocess.DEVNULL)

    check = ("-m", "chainer_compat", "check", manifest)
    compare_times(
        f"check, {count:,} utterances",
        {
            "ours": make_command_runner(*check),
            "kaldiio script": make_command_runner("-c", script),
            "ours with --jobs 2": make_command_runner(*check, "--jobs", "2"),
        },
        rounds=3,
    )


def run_suite(directory: Path) -> None:
    others = [format for format in FORMATS if format not in MAIN_FORMATS]
    for bench, subjects in [
        (bench_main_format, MAIN_FORMATS),
        (bench_other_format, others),
        (bench_mode, ("asr", "tts", "mt", "vc")),
    ]:
        for subject in subjects:
            for length in LENGTHS:
                bench(directory / "corpus", subject, length)
                shutil.rmtree(directory / "corpus")
    for count in (1_000, 10_000):
        bench_check(directory / f"check{count}", count)
