"""The recipe under Chainer's Trainer, with an updater in ESPnet1's style."""

from pathlib import Path
from typing import Any

import torch

import chainer_compat
from chainer_compat.demo import recipe

chainer_compat.enable()

import chainer  # noqa: E402
from chainer import training  # noqa: E402


class Updater(training.StandardUpdater):
    def __init__(self, model: recipe.Recognizer, loader: Any, optimizer: Any) -> None:
        super().__init__(loader, optimizer)
        self.model = model

    def update_core(self) -> None:
        optimizer = self.get_optimizer("main")
        loss = self.model(*self.get_iterator("main").next())
        chainer.report({"main/loss": loss.item()})
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


def train_model(
    manifest: Path,
    output_directory: Path,
    num_workers: int,
    stop_iteration: int | None = None,
    snapshot_path: Path | None = None,
) -> recipe.TrainingResult:
    model = recipe.Recognizer()
    loader = recipe.make_loader(manifest, num_workers)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

    limit = (recipe.EPOCHS, "epoch") if stop_iteration is None else (stop_iteration, "iteration")
    trainer = training.Trainer(Updater(model, loader, optimizer), limit, out=str(output_directory))
    log = training.extensions.LogReport()
    trainer.extend(log)
    enabler = chainer_compat.ShufflingEnabler([loader])
    trainer.extend(enabler, trigger=(recipe.SORTED_EPOCHS, "epoch"))
    snapshot = chainer_compat.torch_snapshot(filename="snapshot.iter.{.updater.iteration}")
    trainer.extend(snapshot, trigger=(recipe.SNAPSHOT_INTERVAL, "iteration"))
    if snapshot_path is not None:
        chainer_compat.torch_resume(snapshot_path, trainer)
    trainer.run()
    losses = [row["main/loss"] for row in log.log]
    return recipe.TrainingResult(model.state_dict(), losses, loader.epoch_detail)
