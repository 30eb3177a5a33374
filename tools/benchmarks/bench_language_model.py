"""How long ESPnet 0.9.6's language model trainer leaves the GPU idle, against `--keep all`."""

import json
import shutil
import statistics
import string
import subprocess
import sys
import time
from itertools import pairwise
from pathlib import Path

import numpy as np

from tests.legacy import recipes
from tools.benchmarks.harness import report_costs

SENTENCE_COUNT = 2_000_000
ROUNDS = 3
# The vocabulary size and the mean tokens in a sentence. LibriSpeech's sentences have 20 words.
TEXTS = {"subwords": (5000, 25), "characters": (28, 105)}
CONTENDERS = {"ours": [], "espnet": ["--keep", "all"]}
OPTIONS = (
    "--backend pytorch --ngpu 0 --opt sgd --batchsize 1024 --maxlen 0 "
    "--model-module tools.benchmarks.language_model_driver:SleepingModel "
    "--dict {0}/dict --train-label {0}/train.txt --valid-label {0}/valid.txt --outdir {0}/out"
)
# The description, the unit and the minimum ratio of each figure.
FIGURES = {
    "first_step": ("time to the first step", "s", 2),
    "cpu_seconds": ("CPU time by then", "s", None),
    "peak_megabytes": ("peak memory by then", "MB", 2.5),
    "gap_milliseconds": ("between steps of 1,024", "ms", 5),
}


def run_suite(directory: Path) -> None:
    for unit, (vocabulary_size, mean_length) in TEXTS.items():
        write_texts(directory, vocabulary_size, mean_length)
        _compare_trainers(f"LM, {unit}", directory)


def write_texts(directory: Path, vocabulary_size: int, mean_length: int) -> None:
    """Write a dictionary, and sentences whose tokens follow Zipf's law."""
    rng = np.random.default_rng(0)
    tokens = dict.fromkeys(["<space>", "'", *string.ascii_uppercase])
    while len(tokens) < vocabulary_size:  # As in sentencepiece, rarer tokens are longer.
        size = 1 + rng.poisson(np.log10(len(tokens)) * 1.3)
        letters = "".join(rng.choice(list(string.ascii_uppercase), size))
        tokens["▁" * (rng.random() < 0.75) + letters] = None
    lines = (f"{token} {token_id}\n" for token_id, token in enumerate(["<unk>", *tokens], 1))
    (directory / "dict").write_text("".join(lines), encoding="utf-8")
    weights = 1 / np.arange(2, vocabulary_size + 2)
    pool = rng.choice(np.array(list(tokens), object), 2**20, p=weights / weights.sum())
    for name, count in (("train", SENTENCE_COUNT), ("valid", 5000)):
        with open(directory / f"{name}.txt", "w", encoding="utf-8") as file:
            for _ in range(count // 5000):
                ends = np.cumsum(1 + rng.gamma(2, mean_length / 2, 5000).astype(int)).tolist()
                words = pool[rng.integers(len(pool), size=ends[-1])].tolist()
                file.writelines(" ".join(words[a:b]) + "\n" for a, b in pairwise([0, *ends]))


def _compare_trainers(case: str, directory: Path) -> None:
    rounds = [
        {name: run_trainer(flags, directory) for name, flags in CONTENDERS.items()}
        for _ in range(ROUNDS)
    ]
    for key, (description, unit, min_ratio) in FIGURES.items():
        costs = {name: statistics.median(r[name][key] for r in rounds) for name in CONTENDERS}
        report_costs(f"{case}: {description}", costs, unit, min_ratio)
    # The imports alone limit the first three ratios.
    floor = run_trainer([], directory, "--train-label {0}/valid.txt")
    for key, (description, unit, _) in list(FIGURES.items())[:3]:
        report_costs(f"{case}, tiny text: {description}", {"ours": floor[key]}, unit)


def run_trainer(flags: list[str], directory: Path, options: str = "") -> dict[str, float]:
    """Return the `FIGURES` of one run. Its time includes the start of Python and the imports."""
    shutil.rmtree(directory / "out", ignore_errors=True)
    (directory / "out").mkdir()
    command = [*recipes.RUN_COMMAND, *flags, sys.executable, "-m", "espnet.bin.lm_train"]
    command += [word.format(directory) for word in f"{OPTIONS} {options}".split()]
    environment = recipes.build_environment(directory, "0.9.6")
    start = time.time()
    finished = subprocess.run(command, env=environment, capture_output=True, text=True)
    if finished.returncode:
        raise RuntimeError(finished.stderr[-3000:])
    results = json.loads((directory / "out" / "timings.json").read_text())
    return results | {"first_step": results["first_step"] - start}
