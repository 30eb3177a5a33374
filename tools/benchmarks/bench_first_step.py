"""The time and memory to the first step of ESPnet 0.9.6's ASR trainer, against `--keep all`."""

import json
import shutil
import statistics
import string
import subprocess
import sys
import time
from itertools import pairwise
from pathlib import Path

import kaldiio
import numpy as np

from tests.legacy import recipes
from tests.releases import install_release
from tools.benchmarks.harness import report_costs

# The training and validation utterances, and the minimum ratio. The first corpus has the size of
# AN4, and the second that of LibriSpeech's train_960 and dev.
CORPORA = [(850, 100, 1), (280_000, 5_500, 3)]
ROUNDS = 3
VOCABULARY_SIZE = 5000
FEATURE_COUNT = 83
CONTENDERS = {"ours": [], "espnet": ["--keep", "all"]}
# The batching of the recipe's conf/train.yaml.
OPTIONS = (
    "--backend pytorch --ngpu 0 --batch-size 64 --maxlen-in 512 --maxlen-out 150 "
    "--model-module tools.benchmarks.first_step_driver:ExitingModel --num-save-attention 0 "
    "--num-save-ctc 0 --dict {0}/dict --train-json {0}/train.json --valid-json {0}/valid.json "
    "--outdir {0}/out"
)
FLOOR_PROGRAM = "from tools.benchmarks.first_step_driver import *; report_and_exit()"
# The description and the unit of each figure.
FIGURES = {
    "first_step": ("time to the first step", "s"),
    "peak_megabytes": ("peak memory by then", "MB"),
}


def run_suite(directory: Path) -> None:
    for training_count, validation_count, min_ratio in CORPORA:
        write_corpus(directory, {"train": training_count, "valid": validation_count})
        if not (directory / "bytecode").exists():  # A user's modules are compiled already.
            for flags in CONTENDERS.values():
                run_trainer(flags, directory)
        rounds = [
            {name: run_trainer(flags, directory) for name, flags in CONTENDERS.items()}
            for _ in range(ROUNDS)
        ]
        for key, (description, unit) in FIGURES.items():
            costs = {name: statistics.median(r[name][key] for r in rounds) for name in CONTENDERS}
            report_costs(f"{training_count:,} utterances: {description}", costs, unit, min_ratio)
    floor = _measure([*recipes.RUN_COMMAND, sys.executable, "-c", FLOOR_PROGRAM], directory)
    for key, (description, unit) in FIGURES.items():
        report_costs(f"`import torch` alone: {description}", {"ours": floor[key]}, unit)


def write_corpus(directory: Path, utterance_counts: dict[str, int]) -> None:
    """Write a dictionary of subwords, and a data.json for each split as data2json.sh formats it.

    Utterances of equal length share one matrix, which keeps the archive small.
    """
    rng = np.random.default_rng(0)
    tokens = dict.fromkeys(["'", *string.ascii_uppercase])
    while len(tokens) < VOCABULARY_SIZE:  # As in sentencepiece, rarer tokens are longer.
        size = 1 + rng.poisson(np.log10(len(tokens)) * 1.3)
        letters = "".join(rng.choice(list(string.ascii_uppercase), size))
        tokens["▁" * (rng.random() < 0.75) + letters] = None
    vocabulary = np.array(list(tokens), object)
    lines = (f"{token} {token_id}\n" for token_id, token in enumerate(["<unk>", *tokens], 1))
    (directory / "dict").write_text("".join(lines), encoding="utf-8")
    weights = 1 / np.arange(2, VOCABULARY_SIZE + 2)
    pool = rng.choice(VOCABULARY_SIZE, 2**20, p=weights / weights.sum())
    token_ids = np.array([str(index + 2) for index in range(VOCABULARY_SIZE)], object)

    feats = {}
    with open(directory / "feats.ark", "wb") as ark:
        for length in range(200, 1700, 5):
            feats[length] = f"{ark.name}:{ark.tell() + len('key ')}"
            matrix = rng.normal(size=(length, FEATURE_COUNT)).astype(np.float32)
            kaldiio.save_ark(ark, {"key": matrix}, compression_method=2)

    for split, count in utterance_counts.items():
        # LibriSpeech's utterances average 12.3 seconds and 33 words.
        lengths = 200 + 5 * (rng.beta(2.6, 1.2, count) * 299).astype(int)
        ends = np.cumsum(1 + rng.poisson(lengths / 30)).tolist()
        indices = pool[rng.integers(len(pool), size=ends[-1])]
        all_tokens, all_ids = vocabulary[indices].tolist(), token_ids[indices].tolist()
        utterances = {}
        for row, (start, end) in enumerate(pairwise([0, *ends])):
            speaker, length = f"{row // 120}-{100_000 + row // 40}", int(lengths[row])
            source = {"feat": feats[length], "name": "input1", "shape": [length, FEATURE_COUNT]}
            target = {
                "name": "target1",
                "shape": [end - start, VOCABULARY_SIZE + 3],
                "text": "".join(all_tokens[start:end]).replace("▁", " ").strip(),
                "token": " ".join(all_tokens[start:end]),
                "tokenid": " ".join(all_ids[start:end]),
            }
            entry = {"input": [source], "output": [target], "utt2spk": speaker}
            utterances[f"{speaker}-{row % 40:04d}"] = entry
        text = json.dumps({"utts": utterances}, indent=4, ensure_ascii=False, sort_keys=True)
        (directory / f"{split}.json").write_text(text, encoding="utf-8")


def run_trainer(flags: list[str], directory: Path) -> dict[str, float]:
    """Return the `FIGURES` of one run. Its time includes the start of Python and the imports."""
    shutil.rmtree(directory / "out", ignore_errors=True)
    script = install_release("0.9.6") / "espnet/bin/asr_train.py"
    options = [word.format(directory) for word in OPTIONS.split()]
    return _measure([*recipes.RUN_COMMAND, *flags, sys.executable, script, *options], directory)


def _measure(command: list, directory: Path) -> dict[str, float]:
    environment = recipes.build_environment(Path(__file__).parents[2], "0.9.6")
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    environment.setdefault("PYTHONPYCACHEPREFIX", str(directory / "bytecode"))
    start = time.time()
    finished = subprocess.run(command, env=environment, capture_output=True, text=True)
    if finished.returncode:
        raise RuntimeError(finished.stderr[-3000:])
    results = json.loads(finished.stdout.splitlines()[-1])
    return results | {"first_step": results["first_step"] - start}
