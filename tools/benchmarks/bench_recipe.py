"""Start-up under `chainer-compat run`, and whole ESPnet epochs with and without our loader."""

import json
import shutil
import statistics
import subprocess
import sys
from functools import partial
from itertools import pairwise
from pathlib import Path

from chainer_compat.legacy.options import build_environment
from tests.legacy import recipes
from tools.benchmarks.harness import compare_times, report_costs

WEIGHTLESS = "--model-module __main__:Weightless"
TRANSFORMER = (
    "--model-module espnet.nets.pytorch_backend.e2e_asr_transformer:E2E --opt noam "
    "--elayers 2 --eunits 64 --dlayers 1 --dunits 64 --adim 16 --aheads 2"
)
# The trainer's options, and the utterances in an epoch.
CASES = {
    "weightless model, no workers": (WEIGHTLESS, 4000),
    "weightless model, 2 workers": (f"{WEIGHTLESS} --n-iter-processes 2", 4000),
    "small transformer on the CPU": (TRANSFORMER, 256),
}
BATCH_SIZE = 32
EPOCHS = 3


def run_suite(directory: Path) -> None:
    _time_startup()
    for case, (options, utterances) in CASES.items():
        data = directory / str(utterances)
        if not data.exists():
            data.mkdir()
            sizes = (("train", utterances), ("valid", utterances // 8))
            recipes.write_corpora(data, sizes, frames=(200, 1200), features=83)
        costs = {
            contender: _time_epoch(contender, options, data, utterances)
            for contender in ("ours", "espnet")
        }
        report_costs(f"ESPnet epoch, {case}", costs)


def _time_startup() -> None:
    def start(*command: str, **options: dict[str, str]) -> partial[int]:
        return partial(subprocess.check_call, command, **options)

    idle = (sys.executable, "-c", "pass")
    contenders = {"ours": start(*idle, env=build_environment({})), "plain Python": start(*idle)}
    compare_times("start of each Python under run", contenders, rounds=41)
    contenders = {"ours": start(*recipes.RUN_COMMAND, "true"), "plain Python": start(*idle)}
    compare_times("start of run itself, once a recipe", contenders, rounds=11)


def _time_epoch(contender: str, options: str, data: Path, utterances: int) -> float:
    """The median epoch as the trainer's log has it: with validation, plots and snapshots."""
    output_directory = data / "out"
    shutil.rmtree(output_directory, ignore_errors=True)
    options += (
        f" --backend pytorch --ngpu 0 --epochs {EPOCHS + 1} --batch-size {BATCH_SIZE}"
        " --maxlen-in 2000 --num-save-attention 0 --num-save-ctc 0"
        f" --report-interval-iters {utterances // BATCH_SIZE}"
        f" --outdir {output_directory} --dict {data}/dict"
        f" --train-json {data}/asr_train.json --valid-json {data}/asr_valid.json"
    )
    command = [sys.executable, "-m", "tools.benchmarks.recipe_driver", contender, *options.split()]
    finished = subprocess.run(
        command, env=recipes.build_environment(data), capture_output=True, text=True
    )
    if finished.returncode:
        raise RuntimeError(finished.stderr)
    times = [entry["elapsed_time"] for entry in json.loads((output_directory / "log").read_text())]
    return statistics.median(end - start for start, end in pairwise(times))
