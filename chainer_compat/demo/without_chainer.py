"""The recipe in a plain PyTorch loop."""

import itertools
import statistics
from pathlib import Path

import torch

from chainer_compat.demo import recipe
from chainer_compat.porting import TrainingLog, resume_loop, save_loop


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
    log, iteration = TrainingLog(model), 0
    if snapshot_path is not None:
        iteration, _ = resume_loop(snapshot_path, model, optimizer, loader, log=log)

    with loader:
        while loader.epoch < recipe.EPOCHS and iteration != stop_iteration:
            if loader.epoch >= recipe.SORTED_EPOCHS:
                loader.start_shuffle()
            loss = model(*next(loader))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            iteration += 1
            log.add_entry(loader.epoch, iteration, {"main/loss": loss.item()})
            if iteration % recipe.SNAPSHOT_INTERVAL == 0:
                path = output_directory / f"snapshot.iter.{iteration}"
                save_loop(path, model, optimizer, loader, iteration, log=log)

    losses = [entry["main/loss"] for entry in log.entries]
    epochs = itertools.batched(losses[: loader.epoch * len(loader)], len(loader))
    means = [statistics.mean(epoch_losses) for epoch_losses in epochs]
    return recipe.TrainingResult(model.state_dict(), means, loader.epoch_detail)
