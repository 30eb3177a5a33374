"""The loader alone: its cost per batch, resuming, epoch turnover, transport and workers' memory."""

import copy
import json
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import cycle, islice, product
from pathlib import Path

import numpy as np
import psutil
import torch
from espnet.utils import dataset as espnet_dataset
from espnet.utils.training.batchfy import make_batchset as espnet_make_batchset
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from chainer_compat import (
    ChainerDataLoader,
    PadConverter,
    TransformDataset,
    load_manifest,
    make_batchset,
)
from tests.corpora import write_corpus
from tests.corpus.support import make_espnet_converter
from tools.benchmarks.bench_corpus import LENGTHS, group_batches, make_contenders
from tools.benchmarks.harness import compare_times, report_costs

GET_FIRST = ChainerDataLoader.get_first_element


def run_suite(directory: Path) -> None:
    time_batch_overhead()
    for size in (10_000, 1_000_000):
        time_resume(size)
    time_epoch_turnover()
    time_transport()
    time_short_epochs(directory)
    for utterances in (20_000, 200_000):
        measure_worker_memory(directory, utterances)


def drain_batches(loader, batches: int) -> None:
    for _ in range(batches):
        loader.next()


def time_batch_overhead() -> None:
    for size, workers in ((1, 0), (32, 0), (1, 2)):
        batches = 2_000 if workers else 20_000
        options = {"dataset": range(batches * size), "batch_size": size, "num_workers": workers}
        compare_times(
            f"trivial dataset, batches of {size}, {workers} workers",
            {
                "ours": lambda o=options, n=batches: drain_batches(ChainerDataLoader(**o), n),
                "DataLoader": lambda o=options: sum(1 for _ in DataLoader(**o)),
            },
            min_ratio=1 / 8,
        )


def time_resume(size: int) -> None:
    options = {"dataset": range(size), "batch_size": 32, "shuffle": True}
    for percent in (1, 99):
        loader, peer = ChainerDataLoader(**options), StatefulDataLoader(**options)
        peer_iterator = iter(peer)
        for _ in range(len(loader) * percent // 100):
            next(loader), next(peer_iterator)

        def load_first_batch(kind, state, start):
            loader = kind(**options)
            loader.load_state_dict(copy.deepcopy(state))
            return next(start(loader))

        loader_state, peer_state = loader.state_dict(), peer.state_dict()
        compare_times(
            f"first batch after resuming at {percent}% of {size:,}",
            {
                "ours": lambda s=loader_state: load_first_batch(ChainerDataLoader, s, lambda x: x),
                "torchdata": lambda s=peer_state: load_first_batch(StatefulDataLoader, s, iter),
            },
        )


def compare_with_espnet(case: str, dataset, batches: int, **options) -> None:
    options = {"dataset": dataset, "collate_fn": GET_FIRST, "num_workers": 2, **options}
    compare_times(
        case,
        {
            "ours": lambda: drain_batches(ChainerDataLoader(**options), batches),
            "ESPnet": lambda: drain_batches(espnet_dataset.ChainerDataLoader(**options), batches),
        },
        rounds=3,
    )


def time_epoch_turnover() -> None:
    for persistent in (False, True):
        case = f"20 epochs of 4 batches, 2 {'persistent ' * persistent}workers"
        compare_with_espnet(case, range(4), 80, persistent_workers=persistent)


def time_transport() -> None:
    for frames, batches in ((50, 600), (1500, 150)):
        dataset = TransformDataset([(32, frames, 83)] * batches, torch.ones)
        compare_with_espnet(f"2 workers sending tensors of 32x{frames}x83", dataset, batches)


def time_short_epochs(directory: Path) -> None:
    """Real features in epochs so short that starting the workers shows."""
    for format, (length, (frames, count)) in product(("plain ark", "HDF5"), LENGTHS.items()):
        with tempfile.TemporaryDirectory(dir=directory) as corpus:
            distinct = group_batches(write_corpus(Path(corpus), format, count, frames))
            batches = list(islice(cycle(distinct), 100))
            epochs = make_contenders(batches, PadConverter(), make_espnet_converter(), workers=2)
            compare_times(
                f"{format}, {length}, 2 workers, epochs of 100 batches", epochs, min_ratio=5
            )


def write_manifest(path: Path, utterances: int) -> None:
    rng = np.random.default_rng(0)
    entries = {}
    for number, frames in enumerate(rng.integers(200, 1600, utterances).tolist()):
        tokens = rng.integers(1, 5000, frames // 25).tolist()
        feat = f"/data/dump/train/feats.{number % 32}.ark:{number * 70_001}"
        target = {
            "name": "target1",
            "shape": [len(tokens), 5002],
            "text": " ".join(f"W{t}" for t in tokens),
            "token": " ".join(f"▁W{t}" for t in tokens),
            "tokenid": " ".join(map(str, tokens)),
        }
        entries[f"speaker{number % 997}-{number:07d}"] = {
            "input": [{"feat": feat, "name": "input1", "shape": [frames, 83]}],
            "output": [target],
            "utt2spk": f"speaker{number % 997}",
        }
    path.write_text(json.dumps({"utts": entries}))


def read_entries(batch) -> int:
    """Access the fields of `batch` that LoadInputsAndTargets reads, without loading features."""
    fields = [
        (uttid, stream["name"], stream.get("feat"), stream.get("tokenid"))
        for uttid, entry in batch
        for stream in (*entry["input"], *entry["output"])
    ]
    return len(fields)


def measure_epoch(path: Path, kind: str) -> tuple[float, float, float]:
    """Return a worker's private gain and all processes' gain in MB, and the seconds to start."""
    entries = load_manifest(path) if kind == "manifest" else json.loads(path.read_bytes())["utts"]
    if kind == "ESPnet":
        dataset = espnet_dataset.TransformDataset(espnet_make_batchset(entries, 32), read_entries)
        loader_class = espnet_dataset.ChainerDataLoader
    else:
        dataset = TransformDataset(make_batchset(entries, 32), read_entries)
        loader_class = ChainerDataLoader
    loader = loader_class(
        dataset=dataset,
        shuffle=True,
        collate_fn=GET_FIRST,
        num_workers=2,
        multiprocessing_context="fork",
    )
    main = psutil.Process()
    alone = main.memory_full_info().pss
    start = time.perf_counter()
    loader.next()
    started = time.perf_counter() - start
    workers = main.children()
    before = sum(worker.memory_full_info().uss for worker in workers)
    drain_batches(loader, loader.len - 2)
    gained = sum(worker.memory_full_info().uss for worker in workers) - before
    together = sum(process.memory_full_info().pss for process in (main, *workers))
    return gained / len(workers) / 1e6, (together - alone) / 1e6, started


def measure_worker_memory(directory: Path, utterances: int) -> None:
    path = directory / "data.json"
    write_manifest(path, utterances)
    results = {}
    for kind in ("ESPnet", "manifest", "plain dicts"):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            results[kind] = pool.submit(measure_epoch, path, kind).result()
    for kind, target in (("manifest", 10), ("plain dicts", 4)):
        gain, total, start = (
            {"ours": loader, "ESPnet": peer}
            for loader, peer in zip(results[kind], results["ESPnet"], strict=True)
        )
        report_costs(f"a worker's gain, {utterances:,} from {kind}", gain, "MB", target)
        report_costs("  gain of all three processes", total, "MB")
        report_costs("  time to an epoch's first batch", start)
