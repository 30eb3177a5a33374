"""The idle time between steps in the trainers of ESPnet 0.9.6, with no flag or import changed.

The model sleeps for its step, as the CPU does while a GPU computes. A figure is the mean time from
the end of the optimizer's step to the next forward pass of the same epoch, so it includes the
trainer's own work. The first step, in which torch imports modules, is excluded. ESPnet's side runs
under `--keep all`.
"""

import json
import statistics
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from tests.corpora import SHORT_FRAMES
from tests.legacy import recipes
from tests.preprocess.support import ESPNET_SPEC_AUGMENT
from tools.benchmarks.harness import report_costs
from tools.benchmarks.trainer_runs import run_driver

STEP_SECONDS, VALIDATION_STEP_SECONDS = 0.1, 0.03
BATCH_SIZE, STEPS, VALIDATION_STEPS, EPOCHS = 32, 24, 6, 2
ARK_COUNT = 32
READ_SPEECH_FRAMES = (200, 1500)


class Case(NamedTuple):
    task: str
    steps: list[dict]
    frames: tuple[int, int] = READ_SPEECH_FRAMES
    converter: str = "upstream"


HEADLINE = "compressed arks, SpecAugment"
CASES = {
    HEADLINE: Case("asr", ESPNET_SPEC_AUGMENT),
    "short utterances, SpecAugment": Case("asr", ESPNET_SPEC_AUGMENT, SHORT_FRAMES),
    "deltas, the recipe's own converter": Case("asr", [{"type": "delta"}], converter="own"),
    "ST, SpecAugment": Case("st", ESPNET_SPEC_AUGMENT),
    "MT": Case("mt", []),
    "TTS": Case("tts", []),
}


class StepTimes(NamedTuple):
    is_training: bool
    start: float
    forward_end: float
    end: float


class IdleMilliseconds(NamedTuple):
    training: float
    with_update: float  # From the end of the forward pass, so with the backward pass and optimizer.
    validation: float


def run_suite(directory: Path) -> None:
    for title, case in CASES.items():
        ours = measure_idle_time(directory, case)
        espnet = measure_idle_time(directory, case, flags=("--keep", "all"))
        costs = {"ours": ours.training, "ESPnet": espnet.training}
        report_costs(f"Between steps: {title}", costs, "ms", 40 if title == HEADLINE else None)
        if title == HEADLINE:
            workers = measure_idle_time(directory, case, ("--keep", "all"), "--n-iter-processes 2")
            costs = {"ours": ours.training, "ESPnet": workers.training}
            report_costs("The same, against ESPnet with two workers", costs, "ms", 3)
            runs = {"ours": ours, "ESPnet": espnet, "with two workers": workers}
            costs = {name: run.with_update for name, run in runs.items()}
            report_costs("The same, if backward and the optimizer count as idle", costs, "ms")
            costs = {name: run.validation for name, run in runs.items()}
            report_costs("The same, between validation steps of 30 ms", costs, "ms")


def measure_idle_time(
    directory: Path, case: Case, flags: tuple[str, ...] = (), options: str = ""
) -> IdleMilliseconds:
    """Train `case` with the `flags` of `chainer-compat run`, and further trainer `options`."""
    data = _write_corpus(directory, case.frames)
    output_directory = data / f"run{len(list(data.glob('run*')))}"
    options += (
        f" --model-module __main__:{case.task.upper()}Sleeper --backend pytorch --ngpu 0"
        f" --epochs {EPOCHS} --batch-size {BATCH_SIZE} --maxlen-in 2000 --maxlen-out 2000"
        f" --num-save-attention 0 --outdir {output_directory}"
        f" --train-json {data}/{case.task}_train.json --valid-json {data}/{case.task}_valid.json"
    )
    options += "" if case.task == "tts" else f" --dict {data}/dict"
    options += " --num-save-ctc 0" if case.task in ("asr", "st") else ""
    if case.steps:
        (data / "preprocess.json").write_text(json.dumps({"process": case.steps}))
        options += f" --preprocess-conf {data}/preprocess.json"
    run_driver("idle_driver", [case.task, case.converter, *options.split()], flags, data)
    steps = json.loads((output_directory / "steps.json").read_text())
    if len(steps) != EPOCHS * (STEPS + VALIDATION_STEPS):
        raise RuntimeError(f"expected {EPOCHS} whole epochs, got {len(steps)} steps")
    pairs = list(pairwise(StepTimes(*step) for step in steps[1:]))
    training = [(a, b) for a, b in pairs if a.is_training and b.is_training]
    validation = [(a, b) for a, b in pairs if not (a.is_training or b.is_training)]
    return IdleMilliseconds(
        1e3 * statistics.mean(b.start - a.end for a, b in training),
        1e3 * statistics.mean(b.start - a.forward_end for a, b in training),
        1e3 * statistics.mean(b.start - a.end for a, b in validation),
    )


def _write_corpus(directory: Path, frames: tuple[int, int]) -> Path:
    data = directory / "-".join(map(str, frames))
    if not data.exists():
        data.mkdir()
        sizes = (("train", STEPS * BATCH_SIZE), ("valid", VALIDATION_STEPS * BATCH_SIZE))
        token_counts = frames[0] // 20 + 1, frames[1] // 20
        recipes.write_corpora(data, sizes, frames, features=83, token_counts=token_counts)
        for path in data.glob("*_*.json"):
            _spread_over_arks(path)
    return data


def _spread_over_arks(manifest_path: Path) -> None:
    """Make the entries refer to `ARK_COUNT` links to their ark, as if it were split by job."""
    manifest = json.loads(manifest_path.read_text())
    for index, entry in enumerate(manifest["utts"].values()):
        for item in entry["input"]:
            ark, offset = item["feat"].split(":")
            if not (link := Path(f"{ark}.{index % ARK_COUNT}")).exists():
                link.hardlink_to(ark)
            item["feat"] = f"{link}:{offset}"
    manifest_path.write_text(json.dumps(manifest))
