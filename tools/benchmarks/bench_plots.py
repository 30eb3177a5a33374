"""The time for which the trainer of ESPnet 0.9.6 is idle at the end of an epoch with plots."""

import json
from itertools import pairwise
from pathlib import Path

from tests.legacy import recipes
from tools.benchmarks.harness import report_costs
from tools.benchmarks.trainer_runs import run_driver

STEP_SECONDS = 0.1
STEPS = 20
FIGURES = 72  # Three utterances and 24 layers. TensorBoard receives as many again.


def run_suite(directory: Path) -> None:
    sizes = (("train", STEPS), ("valid", 3))
    recipes.write_corpora(directory, sizes, frames=(300, 600), features=83, token_counts=(10, 20))
    costs = {
        name: _measure_idle_seconds(directory / name, flags)
        for name, flags in (("ours", ()), ("espnet", ("--keep", "all")))
    }
    images = [
        {path.name: path.read_bytes() for path in (directory / name).glob("att_ws/*")}
        for name in costs
    ]
    if len(images[0]) != FIGURES or images[0] != images[1]:
        raise RuntimeError(f"both runs must write the same {FIGURES} images")
    report_costs("An epoch's attention plots, TensorBoard's included", costs, min_ratio=20)


def _measure_idle_seconds(output_directory: Path, flags: tuple[str, ...]) -> float:
    """Return all the time between steps, from one epoch's last step to the next epoch's last.

    That includes validation, the loss plots, the snapshot, and steps delayed by the drawing. It
    excludes the wait for the last plots at the exit, which occurs once in a run.
    """
    data = output_directory.parent
    options = (
        "--model-module __main__:Sleeper --backend pytorch --ngpu 0 --epochs 2"
        f" --batch-size 1 --num-save-ctc 0 --outdir {output_directory} --dict {data}/dict"
        f" --train-json {data}/asr_train.json --valid-json {data}/asr_valid.json"
        f" --tensorboard-dir {output_directory}/tensorboard --report-interval-iters {STEPS}"
    )
    run_driver("plots_driver", options.split(), flags, data)
    steps = json.loads((output_directory / "steps.json").read_text())[STEPS - 1 :]
    return sum(start - end for (_, end), (start, _) in pairwise(steps))
