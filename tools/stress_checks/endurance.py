"""200 epochs with workers: memory, open files, mappings and threads stay flat."""

from pathlib import Path

import psutil

from chainer_compat import ChainerDataLoader, load_manifest
from tests.corpora import write_corpus
from tools.stress_checks.job import BATCHINGS

EPOCHS, WARM_UP_EPOCHS = 200, 40
ALLOWED_GROWTH = {"MB": 10, "open files": 8, "mappings": 30, "threads": 4}


def measure_usage() -> dict[str, float]:
    main = psutil.Process()
    processes = [main, *main.children()]
    return {
        "MB": round(sum(process.memory_info().rss for process in processes) / 1e6),
        "open files": sum(process.num_fds() for process in processes),
        "mappings": sum(len(process.memory_maps(grouped=False)) for process in processes),
        "threads": sum(process.num_threads() for process in processes),
    }


def run_check(directory: Path, seed: int) -> None:
    for corpus, batching in (("compressed ark", "plain dicts"), ("HDF5", "manifest")):
        write_corpus(directory / corpus, corpus, count=100, seed=seed)
        manifest = load_manifest(directory / corpus / "data.json")
        for persistent in (False, True):
            options = {"num_workers": 2, "persistent_workers": persistent, "seed": seed}
            with ChainerDataLoader(**BATCHINGS[batching](manifest), **options) as loader:
                loader.start_shuffle()
                readings = []
                for epoch in (WARM_UP_EPOCHS, EPOCHS):
                    while loader.epoch < epoch:
                        next(loader)
                    readings.append(measure_usage())
            early, late = readings
            changes = ", ".join(f"{name} {early[name]} to {late[name]}" for name in early)
            print(f"{corpus}, {persistent=}, epochs {WARM_UP_EPOCHS} to {EPOCHS}: {changes}")
            assert all(late[name] - early[name] <= limit for name, limit in ALLOWED_GROWTH.items())
