"""The costs of snapshots, beside ESPnet's own.

First, the idle time and the disk space of ESPnet 0.9.6's trainer, for 40M parameters with Adam.
Then the peak memory and time of a direct save and a resume of 100M parameters. There, both best
models differ from the current weights, which is when our snapshot is largest.
"""

import json
import multiprocessing
import shutil
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import pairwise
from pathlib import Path

from tools.benchmarks.harness import report_costs

STEP_SECONDS = 0.2
STEPS = 40
# Each epoch's validation loss and accuracy: both improve, then one, then the other, then neither.
SCORES = ((4.0, 0.5), (3.0, 0.4), (3.5, 0.6), (3.6, 0.55))


def report_trainer_costs(directory: Path) -> None:
    from tests.legacy import recipes
    from tools.benchmarks.trainer_runs import run_driver

    recipes.write_corpora(directory, (("train", STEPS), ("valid", 1)))
    idle_seconds, megabytes = {}, {}
    for name, flags in (("ours", ()), ("espnet", ("--keep", "all"))):
        output_directory = directory / name
        options = (
            f"--model-module __main__:Sleeper --backend pytorch --ngpu 0 --epochs {len(SCORES) + 1}"
            f" --opt adam --batch-size 1 --num-save-ctc 0 --num-save-attention 0"
            f" --outdir {output_directory} --dict {directory}/dict"
            f" --train-json {directory}/asr_train.json --valid-json {directory}/asr_valid.json"
        )
        run_driver("snapshots_driver", options.split(), flags, directory)
        times = json.loads((output_directory / "times.json").read_text())
        idle_seconds[name] = _compute_idle_seconds(times["steps"], times["saves"])
        files = [*output_directory.glob("snapshot.*"), *output_directory.glob("*.best")]
        megabytes[name] = sum(path.stat().st_size for path in files) / 2**20
        shutil.rmtree(output_directory)
    for case, first_epoch, min_ratio in (
        ("An epoch's snapshot and best models, 40M parameters", 0, 2),
        ("The same, after the first epoch", 1, None),
    ):
        costs = {name: statistics.mean(each[first_epoch:]) for name, each in idle_seconds.items()}
        report_costs(case, costs, min_ratio=min_ratio)
    report_costs("Their size on disk, after four epochs", megabytes, "MB", min_ratio=0.9)


def _compute_idle_seconds(step_times: list[float], save_times: list[float]) -> list[float]:
    """Return, for each save, the time that it adds until the next epoch's last step starts.

    That includes the steps that a background write delays. The first epoch has no write, and gives
    the duration of an undisturbed step.
    """
    period = statistics.median(end - start for start, end in pairwise(step_times[:STEPS]))
    last_steps = step_times[2 * STEPS - 1 :: STEPS]
    return [
        end - start - (STEPS - 1) * period
        for start, end in zip(save_times, last_steps, strict=True)
    ]


def _measure_cost(function):
    """Return the seconds that `work` takes, and the process's peak memory in MB meanwhile."""
    Path("/proc/self/clear_refs").write_text("5")
    start = time.perf_counter()
    function()
    seconds, status = time.perf_counter() - start, Path("/proc/self/status").read_text()
    return seconds, int(status.partition("VmHWM:")[2].split()[0]) / 1024


def _measure_task(contender, task, output_directory, keeps_gradients):
    import chainer_compat

    chainer_compat.enable(keep="snapshots" if contender == "ESPnet" else "")
    import chainer
    import torch
    from espnet.asr.asr_utils import snapshot_object, torch_resume, torch_snapshot

    model = torch.nn.Sequential(*[torch.nn.Linear(1000, 1000) for _ in range(100)])
    optimizer = torch.optim.Adam(model.parameters())
    optimizer.target = chainer.Chain()
    optimizer.serialize = optimizer.target.serialize

    class Updater(chainer.training.StandardUpdater):
        def update_core(self):
            optimizer.zero_grad()
            model(self.get_iterator("main").next()).square().mean().backward()
            optimizer.step()
            if not keeps_gradients:
                optimizer.zero_grad()

    updater = Updater(chainer_compat.ChainerDataLoader(torch.ones(1, 1000)), optimizer)
    updater.model = model
    trainer = chainer.training.Trainer(updater, (3, "epoch"), out=str(output_directory))
    if task == "resume":
        return _measure_cost(
            lambda: (torch_resume(str(output_directory / "snapshot.ep.3"), trainer), trainer.run())
        )
    for epoch, name in enumerate(["model.loss.best", "model.acc.best"], 1):
        when = chainer.training.triggers.ManualScheduleTrigger(epoch, "epoch")
        trainer.extend(snapshot_object(model, name), trigger=when)
    trainer.run()
    return _measure_cost(lambda: torch_snapshot()(trainer))


def _measure_in_new_process(*arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measure_task, *arguments).result()


def run_suite(directory):
    report_trainer_costs(directory)
    for keeps_gradients in (False, True):
        costs = {"save": {}, "resume": {}}
        for contender in ("ours", "ESPnet"):
            for task, by_contender in costs.items():
                by_contender[contender] = _measure_in_new_process(
                    contender, task, directory / contender, keeps_gradients
                )
            shutil.rmtree(directory / contender)
        for task, by_contender in costs.items():
            case = f"{task}{', gradients in place' * keeps_gradients}"
            peaks = {contender: peak for contender, (_, peak) in by_contender.items()}
            report_costs(f"{case}: peak memory", peaks, "MB", min_ratio=1 / 1.15)
            report_costs(
                f"{case}: time",
                {contender: seconds for contender, (seconds, _) in by_contender.items()},
            )
