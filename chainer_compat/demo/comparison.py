"""Comparing an uninterrupted run of the recipe with one that is stopped and resumed."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from chainer_compat.demo.corpus import write_corpus
from chainer_compat.demo.recipe import SNAPSHOT_INTERVAL, TrainingResult

RESUME_ITERATION = 4 * SNAPSHOT_INTERVAL
STOP_ITERATION = RESUME_ITERATION + 3


@dataclass
class Comparison:
    epoch_losses: list[float]
    stopped_at_epoch: float
    resumed_from: str
    weights_equal: bool
    losses_equal: bool

    @property
    def passed(self) -> bool:
        has_loss_decreased = self.epoch_losses[-1] < self.epoch_losses[0]
        return has_loss_decreased and self.weights_equal and self.losses_equal


def compare_runs(train_model: Callable[..., TrainingResult], directory: Path) -> Comparison:
    torch.set_num_threads(1)  # For so small a model, more threads only wait for each other.
    manifest = write_corpus(directory)
    snapshot = directory / "resumed" / f"snapshot.iter.{RESUME_ITERATION}"
    torch.manual_seed(1)
    expected = train_model(manifest, directory / "uninterrupted", num_workers=0)
    torch.manual_seed(1)
    stopped = train_model(manifest, snapshot.parent, num_workers=0, stop_iteration=STOP_ITERATION)
    # With another seed and another worker count, only the snapshot can make the runs agree.
    torch.manual_seed(2)
    resumed = train_model(manifest, snapshot.parent, num_workers=2, snapshot_path=snapshot)
    return Comparison(
        epoch_losses=resumed.epoch_losses,
        stopped_at_epoch=stopped.epoch_detail,
        resumed_from=snapshot.name,
        weights_equal=all(torch.equal(w, resumed.weights[n]) for n, w in expected.weights.items()),
        losses_equal=resumed.epoch_losses == expected.epoch_losses,
    )
