"""A run.sh that is stopped and resubmitted gives the results of an uninterrupted run.

It runs egs/mini_an4/asr1 in a copy of the checkout, and needs what `tools/recipes` needs.
"""

import contextlib
import os
import random
import signal
import subprocess
import time
from pathlib import Path

from tests.legacy import recipes
from tools.recipe_runs import copy_checkout

RECIPE = "egs/mini_an4/asr1"
# A file whose creation triggers the stop, the kill function and the signal. Slurm
# signals every process, but with `--signal=B:USR1` only the first.
STOPS = (
    ("exp/make_fbank/test/*.log", os.killpg, signal.SIGTERM),
    ("exp/train_rnnlm_*/snapshot.ep.1", os.kill, signal.SIGUSR1),
    ("exp/*/results/snapshot.ep.1", os.killpg, signal.SIGTERM),
    ("exp/*/decode_*/log/*.log", os.killpg, signal.SIGUSR1),
)


def run_check(directory: Path, seed: int, checkout: Path) -> None:
    rng = random.Random(seed)
    for name in ("unbroken", "stopped"):
        copy_checkout(checkout.resolve(), directory / name, {RECIPE})
        for config in ("conf/train.yaml", "conf/lm.yaml"):  # So short a run would have no log.
            path = directory / name / RECIPE / config
            text = path.read_text()
            path.unlink()  # It may be a link out of the copy.
            path.write_text(f"{text}\nreport-interval-iters: 1\n")
    unbroken, stopped = directory / "unbroken" / RECIPE, directory / "stopped" / RECIPE
    for marker, kill, number in STOPS:
        job = submit_job(stopped, "--auto-resume")
        while not any(stopped.glob(marker)):
            assert job.poll() is None, read_output(stopped)
            time.sleep(0.005)
        time.sleep(rng.uniform(0, 0.05))
        kill(job.pid, number)
        assert job.wait() == 128 + number, read_output(stopped)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(job.pid, signal.SIGKILL)  # As Slurm does.
            raise AssertionError("a process outlived the job")
        logs = "".join(path.read_text() for path in stopped.glob("exp/*/train.log"))
        assert ("Stopped by" in logs) == ("snapshot" in marker), logs[-3000:]
        print(f"stopped by {number.name} after {marker}", flush=True)
    assert submit_job(stopped, "--auto-resume").wait() == 0, read_output(stopped)
    assert submit_job(unbroken).wait() == 0, read_output(unbroken)
    expected = read_results(unbroken)
    assert len(expected) == 4 and read_results(stopped) == expected
    print("the weights, logs, best models and scores are those of the unbroken run")


def submit_job(recipe: Path, *flags: str) -> subprocess.Popen:
    with (recipe / "output").open("w") as file:
        streams = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file}
        command = [*recipes.RUN_COMMAND, *flags, "./run.sh"]
        return subprocess.Popen(command, cwd=recipe, process_group=0, **streams)


def read_output(recipe: Path) -> str:
    paths = (recipe / "output", *recipe.glob("exp/*/train.log"))
    return "\n".join(path.read_text()[-2000:] for path in paths)


def read_results(recipe: Path) -> dict:
    trained = [path.parent for path in recipe.glob("exp/**/snapshot.ep.1")]
    found = {path: recipes.read_results(path) for path in trained}
    found |= {path: path.read_text() for path in recipe.glob("exp/*/decode_*/result.txt")}
    return {path.relative_to(recipe): value for path, value in found.items()}
