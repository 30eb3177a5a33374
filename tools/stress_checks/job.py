"""A small training run under Chainer's Trainer, started by a fork so that it costs no imports."""

import contextlib
import multiprocessing
import os
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch
from torch.utils.data import RandomSampler

import chainer_compat
from chainer_compat import (
    ChainerDataLoader,
    LoadInputsAndTargets,
    PadConverter,
    ShufflingEnabler,
    Transform,
    TransformDataset,
    load_manifest,
    load_snapshot,
    make_batchset,
    samplers,
)

chainer_compat.enable()

import chainer  # noqa: E402

DIMENSIONS = 40
# Making the first optimizer imports much of torch; do that once, before forking.
torch.optim.Adam([torch.zeros(1)])


def _make_sampler_options(manifest, sampler: Callable[[list[int]], object]) -> dict:
    utterances = list(manifest.items())
    lengths = [entry["input"][0]["shape"][0] for _, entry in utterances]
    transform = Transform(PadConverter(), LoadInputsAndTargets())
    return {"dataset": utterances, "batch_sampler": sampler(lengths), "collate_fn": transform}


def _make_batch_list_options(manifest, sampler=None) -> dict:
    batches = make_batchset(manifest, 4, shortest_first=True)
    return {
        "dataset": TransformDataset(batches, Transform(PadConverter(), LoadInputsAndTargets())),
        "sampler": sampler and sampler(batches),
        "collate_fn": ChainerDataLoader.get_first_element,
    }


BATCHINGS = {
    "manifest": _make_batch_list_options,
    "plain dicts": lambda manifest: _make_batch_list_options(dict(manifest)),
    "RandomSampler": lambda manifest: _make_batch_list_options(manifest, RandomSampler),
    "SortedBucketingSampler": lambda manifest: _make_sampler_options(
        manifest, lambda lengths: samplers.SortedBucketingSampler(lengths, 4, shuffle=True)
    ),
    "CustomBatchSampler": lambda manifest: _make_sampler_options(
        manifest,
        lambda lengths: samplers.CustomBatchSampler(
            {"xlen": lengths, "ylen": lengths}, False, 800, "frame", sort_stop_epoch=2
        ),
    ),
}


class _Updater(chainer.training.StandardUpdater):
    def __init__(self, loader: ChainerDataLoader) -> None:
        self.model = torch.nn.Sequential(torch.nn.Dropout(0.2), torch.nn.Linear(DIMENSIONS, 2))
        # A lost, repeated or damaged batch shows here even if the weights should hide it.
        self.model.register_buffer("journal", torch.zeros(1000, dtype=torch.float64))
        optimizer = torch.optim.Adam(self.model.parameters())
        super().__init__(loader, optimizer)

    def update_core(self) -> None:
        xs, _, ys = self.get_iterator("main").next()
        self.model.journal[self.iteration] = xs.double().sum() + ys.sum()
        optimizer = self.get_optimizer("main")
        optimizer.zero_grad()
        self.model(xs).square().mean().backward()
        optimizer.step()


@dataclass
class TrainingJob:
    """Trains from the newest snapshot in `output_directory`, or else from iteration 0."""

    manifest: Path
    output_directory: Path
    batching: str = "manifest"
    workers: int = 2
    persistent: bool = False
    epochs: int = 6
    extension: Callable[[object], None] | None = None

    def start(self) -> multiprocessing.Process:
        self.output_directory.mkdir(exist_ok=True)
        process = multiprocessing.get_context("fork").Process(target=self._train)
        process.start()
        return process

    def run_to_completion(self) -> None:
        process = self.start()
        process.join(120)
        assert process.exitcode == 0, self.read_stderr()

    def read_stderr(self) -> str:
        return (self.output_directory / "stderr").read_text()

    def list_snapshots(self) -> list[Path]:
        return sorted(
            self.output_directory.glob("snapshot.*"), key=lambda path: int(path.suffix[1:])
        )

    def assert_same_results(self, other: "TrainingJob") -> None:
        actual, expected = (torch.load(job.output_directory / "weights") for job in (self, other))
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
        assert [path.name for path in self.list_snapshots()] == [
            path.name for path in other.list_snapshots()
        ]
        for path in self.list_snapshots():
            load_snapshot(path)

    def _train(self) -> None:
        os.setsid()
        with (self.output_directory / "stderr").open("w") as file:
            os.dup2(file.fileno(), sys.stderr.fileno())
        torch.manual_seed(len(self.list_snapshots()))
        loader = ChainerDataLoader(
            **BATCHINGS[self.batching](load_manifest(self.manifest)),
            num_workers=self.workers,
            persistent_workers=self.persistent and self.workers > 0,
        )
        trainer = chainer.training.Trainer(
            _Updater(loader), (self.epochs, "epoch"), str(self.output_directory)
        )
        trainer.extend(ShufflingEnabler([loader]), trigger=(2, "epoch"))
        trainer.extend(
            chainer_compat.torch_snapshot(filename="snapshot.iter.{.updater.iteration}"),
            trigger=(3, "iteration"),
        )
        if self.extension is not None:
            trainer.extend(self.extension, name="extra")
        for newest in self.list_snapshots()[-1:]:
            chainer_compat.torch_resume(newest, trainer)
        trainer.run()
        torch.save(trainer.updater.model.state_dict(), self.output_directory / "weights")


def assert_no_orphans(jobs: set[int], seconds: float = 20) -> None:
    """Wait up to `seconds` for the workers of the terminated processes `jobs` to exit."""
    deadline = time.monotonic() + seconds
    while orphans := [p for p in psutil.process_iter() if _is_running_in(p, jobs)]:
        if time.monotonic() > deadline:
            for process in orphans:
                process.kill()
            raise AssertionError(f"processes were left behind: {orphans}")
        time.sleep(0.2)


def _is_running_in(process: psutil.Process, sessions: set[int]) -> bool:
    with contextlib.suppress(ProcessLookupError, psutil.NoSuchProcess):
        return os.getsid(process.pid) in sessions and process.status() != psutil.STATUS_ZOMBIE
    return False
