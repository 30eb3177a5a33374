"""SIGKILL at random moments: every run ends as an unbroken one, with no process or batch left."""

import itertools
import random
import signal
import time
from pathlib import Path

from chainer_compat import load_snapshot
from tests.corpora import write_corpus
from tools.stress_checks.job import BATCHINGS, DIMENSIONS, TrainingJob, assert_no_orphans

KILL_COUNT = 200
FORMATS = ("compressed ark", "plain ark", "HDF5", "gzip HDF5", "scp", "npz")
SHARED_MEMORY = Path("/dev/shm")


def run_check(directory: Path, seed: int) -> None:
    rng = random.Random(seed)
    for name in FORMATS:
        write_corpus(directory / name, name, count=44, dim=DIMENSIONS, seed=seed)
    shared_before = set(SHARED_MEMORY.glob("*"))
    started: set[int] = set()
    kills = 0
    settings = zip(itertools.count(), itertools.cycle(FORMATS), itertools.cycle(BATCHINGS))
    while kills < KILL_COUNT:
        number, corpus, batching = next(settings)
        manifest = directory / corpus / "data.json"
        unbroken = TrainingJob(manifest, directory / f"unbroken{number}", batching, workers=0)
        start = time.monotonic()
        unbroken.run_to_completion()
        seconds = time.monotonic() - start

        job = TrainingJob(manifest, directory / f"killed{number}", batching)
        for attempt in itertools.count():
            job.workers, job.persistent = rng.randrange(4), rng.random() < 0.5
            process = job.start()
            started.add(process.pid)
            # The wait grows, so that a run on a slow machine gets through as well.
            time.sleep(rng.uniform(0, seconds * (0.5 + attempt / 20)))
            process.kill()
            process.join()
            if process.exitcode != -signal.SIGKILL:
                break
            kills += 1
            for path in job.list_snapshots():
                load_snapshot(path)
        assert process.exitcode == 0, job.read_stderr()
        job.assert_same_results(unbroken)

    assert_no_orphans(started)
    left = set(SHARED_MEMORY.glob("*")) - shared_before
    # Python makes each of a queue's semaphores as a file and unlinks it at once. A kill can fall
    # between the two, with any DataLoader.
    semaphores = {path for path in left if path.name.startswith("sem.")}
    assert left == semaphores, f"left behind: {left - semaphores}"
    print(f"{len(semaphores)} of Python's semaphore files were left in {SHARED_MEMORY}")
    print(f"{kills} kills over {number + 1} runs, each of which ended as the unbroken one")
