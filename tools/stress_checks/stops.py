"""SIGTERM and SIGUSR1 at random moments under --auto-resume: every run ends as an unbroken one."""

import collections
import contextlib
import itertools
import os
import random
import signal
import time
from pathlib import Path

from chainer_compat.training.auto_resume.latest_snapshot import LATEST_FILENAME
from chainer_compat.training.snapshot.reader import Snapshot
from tests.legacy import recipes
from tests.legacy.test_espnet_resume import OPTIONS

STOP_COUNT = 100
TRAINERS = ("asr_rnn", "lm", "tts", "asr_transformer")
# Plots of attention make validation slow, as it is in real runs.
PLOTS = {"asr_rnn": "--num-save-attention 1 --epochs 4"}


def run_check(directory: Path, seed: int) -> None:
    rng = random.Random(seed)
    recipes.write_corpora(directory, sizes=(("train", 20), ("valid", 16)))
    options = {name: f"{OPTIONS[name]} {PLOTS.get(name, '')}" for name in TRAINERS}
    seconds, phases = {}, collections.Counter()
    with contextlib.closing(recipes.EspnetServer(directory)) as plain:
        plain.train("lm", directory / "warm-up")
        for name in TRAINERS:
            start = time.monotonic()
            plain.train(name, directory / name, options[name])
            seconds[name] = time.monotonic() - start

    with contextlib.closing(recipes.EspnetServer(directory, flags=["--auto-resume"])) as espnet:
        for number, name in enumerate(itertools.cycle(TRAINERS), 1):
            output_directory = directory / f"stopped{number}"
            for attempt in itertools.count():
                pid = espnet.start_training(name, output_directory, options[name])
                # The wait grows, so that a run on a slow machine gets through as well.
                time.sleep(0.01 + rng.uniform(0, seconds[name] * (0.3 + attempt / 40)))
                is_saving = rng.random() < 0.25 and wait_for_write(output_directory, pid)
                stop = rng.choice([signal.SIGTERM, signal.SIGUSR1])
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(pid, stop)
                status, output = espnet.wait(), (output_directory / "output").read_text()
                if status == 0:
                    break
                assert status in (128 + stop, -stop), f"{name} ended with {status}:\n{output}"
                assert "Traceback" not in output, output
                phases["saving" if is_saving else classify_stop(output_directory, status)] += 1
            assert recipes.read_results(output_directory) == recipes.read_results(
                directory / name
            ), f"{name}, run {number}"
            assert not list(output_directory.glob("replaced.*")), f"{name} did some work twice"
            if phases.total() >= STOP_COUNT:
                break
    print(f"{phases.total()} stops over {number} runs, each of which ended as the unbroken one")
    print(", ".join(f"{count} during {name}" for name, count in phases.most_common()))
    assert len(phases) == 4


def wait_for_write(output_directory: Path, pid: int) -> bool:
    deadline = time.monotonic() + 1
    while time.monotonic() < deadline:
        if any(output_directory.glob(f".partial-*-{pid}-*")):
            return True
        time.sleep(0.001)
    return False


def classify_stop(output_directory: Path, status: int) -> str:
    if status < 0:  # The signal's default action, before there is anything to save.
        return "start-up or exit"
    is_unfinished = (output_directory / LATEST_FILENAME).exists() and Snapshot.read(
        output_directory / LATEST_FILENAME
    ).metadata.pending_iteration
    return "validation" if is_unfinished else "a step"
