"""What an unchanged recipe's loading gains under `chainer-compat run`, beside ESPnet without it.

Each side loads as ESPnet's ASR trainer does up to 0.10: no workers, shuffled batches of 32, and
`lambda data: converter([load(data)])`, with every name taken from the trainer's module. Each has a
process of its own, since the state of the heap matters, and they take turns. With the "upstream
converter" the trainer's is unedited; the recipe's "own converter" is one that we cannot see into.
A figure is the time spent waiting for a batch.
"""

import contextlib
import importlib
import json
import multiprocessing
import os
import shutil
import statistics
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch  # noqa: F401  # Imported once, for the three processes.

import chainer_compat
from tests.corpora import SHORT_FRAMES, write_corpus
from tests.preprocess.support import ESPNET_SPEC_AUGMENT
from tools.benchmarks.harness import report_costs

CONTENDERS = ("upstream converter", "own converter", "ESPnet")
BATCH_SIZE = 32
ROUNDS = 5
# Frames of 10 ms. Read speech, such as LibriSpeech's, lies in the second range.
LENGTHS = {"read speech": (200, 1500), "short turns": SHORT_FRAMES}
FBANK = [
    {"type": "fbank", "fs": 16000, "n_mels": 80, "n_fft": 512, "n_shift": 160, "win_length": 400},
    {"type": "utterance_cmvn"},
]


class Case(NamedTuple):
    format: str
    steps: list[dict]
    utterances: int
    target: float | None
    step_seconds: float = 0
    is_cold: bool = False


CASES = {
    "compressed ark, SpecAugment": Case("compressed ark", ESPNET_SPEC_AUGMENT, 1024, 5),
    "compressed ark, deltas": Case("compressed ark", [{"type": "delta"}], 1024, 4.5),
    "WAV, fbank, CMVN, SpecAugment": Case("WAV", FBANK + ESPNET_SPEC_AUGMENT, 256, 2.3),
    "compressed ark, cold disk": Case("compressed ark", [], 1536, 5.5, 0.03, is_cold=True),
    "plain ark": Case("plain ark", [], 1024, 1.8),
    "compressed ark": Case("compressed ark", [], 1024, None),
}


_loaders: dict[Path, Any] = {}


def create_loader(contender: str, directory: Path, steps: list[dict]) -> None:
    """Create the loader of `contender`, in that contender's process."""
    warnings.simplefilter("ignore")
    if not _loaders:
        # ESPnet cannot start without the patches; everything else is its own.
        chainer_compat.enable(keep=["all"] if contender == "ESPnet" else None)
    with contextlib.redirect_stdout(None):
        trainer = importlib.import_module("espnet.asr.pytorch_backend.asr")

    class OwnConverter(trainer.CustomConverter):
        def __call__(self, batch: list) -> Any:
            return super().__call__(batch)

    converter = OwnConverter() if contender == "own converter" else trainer.CustomConverter()
    load_tr = trainer.LoadInputsAndTargets(
        preprocess_conf={"process": steps} if steps else None, preprocess_args={"train": True}
    )
    utterances = json.loads((directory / "data.json").read_bytes())["utts"]
    batches = trainer.make_batchset(utterances, BATCH_SIZE)
    _loaders[directory] = trainer.ChainerDataLoader(
        dataset=trainer.TransformDataset(batches, lambda data: converter([load_tr(data)])),
        batch_size=1,
        num_workers=0,
        shuffle=True,
        collate_fn=lambda items: items[0],
    )


def evict_page_cache(directory: Path) -> None:
    """Drop a corpus from the page cache."""
    for path in directory.iterdir():
        with path.open("rb") as file:
            os.fsync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure_wait_milliseconds(directory: Path, case: Case) -> float:
    """Return the mean wait for a batch over one epoch."""
    if case.is_cold:
        evict_page_cache(directory)
    waits = []
    for _ in range(_loaders[directory].len):
        start_time = time.perf_counter()
        batch = _loaders[directory].next()  # noqa: F841  # A trainer holds it until the next arrives.
        waits.append(time.perf_counter() - start_time)
        if case.step_seconds:
            time.sleep(case.step_seconds)
    return statistics.mean(waits) * 1e3


def time_case(
    directory: Path, title: str, case: Case, pools: dict[str, ProcessPoolExecutor]
) -> None:
    for started in [
        pool.submit(create_loader, contender, directory, case.steps)
        for contender, pool in pools.items()
    ]:
        started.result()
    samples: dict[str, list[float]] = {contender: [] for contender in pools}
    for contender in CONTENDERS * ROUNDS:
        samples[contender].append(
            pools[contender].submit(measure_wait_milliseconds, directory, case).result()
        )
    for contender in CONTENDERS[:2]:
        # The target for plain arks is set for the upstream converter alone.
        target = None if (case.format, contender) == ("plain ark", "own converter") else case.target
        costs = {"ours": samples[contender], "ESPnet": samples["ESPnet"]}
        medians = {contender: statistics.median(each) for contender, each in costs.items()}
        report_costs(f"{title}, {contender}", medians, "ms", target)


def run_suite(directory: Path) -> None:
    fork = multiprocessing.get_context("fork")
    for name, case in CASES.items():
        with contextlib.ExitStack() as stack:
            pools = {
                contender: stack.enter_context(ProcessPoolExecutor(1, fork))
                for contender in CONTENDERS
            }
            for length, frames in LENGTHS.items():
                write_corpus(directory / length, case.format, case.utterances, frames, shards=32)
                time_case(directory / length, f"{name}, {length}", case, pools)
                shutil.rmtree(directory / length)
