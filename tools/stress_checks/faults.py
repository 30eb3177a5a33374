"""Fault injection: each failure gives a prompt, clear error, and the run can be resumed."""

import os
import resource
import shutil
import signal
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from tests.corpora import write_corpus
from tools.stress_checks.job import DIMENSIONS, TrainingJob, assert_no_orphans

AT_ITERATION = 16
TIMEOUT_SECONDS = 15


def kill_worker(_: Path) -> None:
    psutil.Process().children()[0].kill()


def send_sigint(_: Path) -> None:
    os.killpg(0, signal.SIGINT)


def limit_file_size(_: Path) -> None:
    # As on a full disk, a write fails partway through the file. This way needs no privileges.
    resource.setrlimit(resource.RLIMIT_FSIZE, (8000, 8000))


def remove_feature_file(corpus: Path) -> None:
    (corpus / "feats.3.ark").unlink()


EXPECTED_MESSAGES: dict[Callable[[Path], None], tuple[str, ...]] = {
    kill_worker: ("DataLoader worker",),
    send_sigint: ("KeyboardInterrupt",),
    limit_file_size: ("could not write", "snapshot.iter.18"),
    remove_feature_file: ("utterance utt", "feats.3.ark"),
}


def run_check(directory: Path, seed: int) -> None:
    corpus = directory / "corpus"
    write_corpus(corpus, "compressed ark", count=44, dim=DIMENSIONS, seed=seed)
    shutil.copytree(corpus, directory / "backup")
    unbroken = TrainingJob(corpus / "data.json", directory / "unbroken")
    unbroken.run_to_completion()

    for fault, words in EXPECTED_MESSAGES.items():
        for persistent in (False, True):

            def inject_fault(trainer, fault=fault) -> None:
                if trainer.updater.iteration == AT_ITERATION:
                    fault(corpus)

            output_directory = directory / f"{fault.__name__}{persistent}"
            job = TrainingJob(
                corpus / "data.json",
                output_directory,
                persistent=persistent,
                extension=inject_fault,
            )
            start = time.monotonic()
            process = job.start()
            process.join(TIMEOUT_SECONDS)
            seconds = time.monotonic() - start
            status = process.exitcode
            process.kill()
            assert status == 1, f"{fault.__name__}: status {status}\n{job.read_stderr()}"
            assert all(word in job.read_stderr() for word in words), job.read_stderr()
            assert_no_orphans({process.pid})

            shutil.copytree(directory / "backup", corpus, dirs_exist_ok=True)
            job.extension = None
            job.run_to_completion()
            job.assert_same_results(unbroken)
            print(f"{fault.__name__}, {persistent=}: stopped after {seconds:.1f} s, and resumed")
