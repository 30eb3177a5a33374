"""Resuming from every checkpoint that Lightning and Ignite can write."""

import contextlib
import copy

import pytest
import pytorch_lightning as lightning
import torch
from ignite.engine import Engine, Events
from lightning_fabric.utilities.data import _replace_dunder_methods
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.utilities.data import _update_dataloader
from torch.utils.data import DataLoader, DistributedSampler

from chainer_compat.samplers import make_dataloader
from tests.loader.support import NoisyDataset, get_indices, make_loader

pytestmark = pytest.mark.filterwarnings("ignore")

each_loader = pytest.mark.parametrize(
    "build_loader",
    [
        lambda: make_loader(6, shuffle=True, batch_size=2),
        lambda: make_dataloader(NoisyDataset(6), shuffle=True, batch_size=2, collate_fn=list),
        lambda: make_loader(6, batch_sampler=[[0, 1], [2, 3], [4, 5]]),
    ],
    ids=["ChainerDataLoader", "SaveableDataLoader", "sampler without set_epoch"],
)


class Recorder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.batches = []

    def training_step(self, batch, _):
        self.batches.append(batch)
        return self.weight + 1

    def validation_step(self, batch, _):
        pass

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


@each_loader
@pytest.mark.parametrize(
    ("checkpoint_options", "options", "validates"),
    [
        ({"every_n_train_steps": 1}, {}, False),
        ({}, {}, False),
        ({"save_on_train_epoch_end": False}, {}, True),
        ({}, {"limit_train_batches": 2}, False),
    ],
    ids=["each step", "each epoch", "after validation", "shortened epochs"],
)
def test_lightning_resumes_exactly_from_every_checkpoint(
    build_loader, checkpoint_options, options, validates, tmp_path
):
    def run_fit(checkpoint=None):
        torch.manual_seed(0)
        model = Recorder()
        callback = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, **checkpoint_options)
        lightning.Trainer(
            accelerator="cpu",
            max_epochs=3,
            logger=False,
            callbacks=[] if checkpoint else [callback],
            enable_checkpointing=not checkpoint,
            enable_progress_bar=False,
            enable_model_summary=False,
            **options,
        ).fit(model, build_loader(), make_loader(2) if validates else None, ckpt_path=checkpoint)
        return model.batches

    uninterrupted = run_fit()
    assert len({str(batch) for batch in uninterrupted}) == 3 * options.get("limit_train_batches", 3)
    checkpoints = {int(path.stem.removeprefix("step=")): path for path in tmp_path.iterdir()}
    assert len(checkpoints) >= 3
    for step, path in checkpoints.items():
        assert run_fit(path) == uninterrupted[step:], step


@pytest.mark.parametrize("in_hook", [False, True], ids=["passed to fit", "train_dataloader"])
def test_lightning_rebuilds_loader_for_rank_with_assigned_collate_fn(in_hook):
    with _replace_dunder_methods(DataLoader, "dataset") if in_hook else contextlib.nullcontext():
        loader = make_loader(8, batch_size=2, seed=5)
        loader.collate_fn = tuple
    sampler = DistributedSampler(loader.dataset, num_replicas=2, rank=1, shuffle=False)
    rebuilt = _update_dataloader(loader, sampler)
    batches = list(rebuilt)
    assert get_indices(batches) == [1, 3, 5, 7]
    assert {type(batch) for batch in batches} == {tuple}
    if in_hook:
        assert rebuilt.state_dict()["seed"] == 5


@each_loader
@pytest.mark.parametrize("event", [Events.ITERATION_COMPLETED, Events.EPOCH_COMPLETED])
def test_ignite_resumes_exactly_from_every_checkpoint(build_loader, event):
    def run_engine(saved=None):
        batches, states, loader = [], {}, build_loader()
        engine = Engine(lambda _, batch: batches.append(batch))

        @engine.on(event)
        def save_state():
            states[len(batches)] = copy.deepcopy((engine.state_dict(), loader.state_dict()))

        if saved:
            engine.load_state_dict(saved[0])
            loader.load_state_dict(saved[1])
        engine.run(loader, max_epochs=3)
        return batches, states

    uninterrupted, states = run_engine()
    assert len(uninterrupted) == 9
    del states[9]
    for step, saved in states.items():
        assert run_engine(saved)[0] == uninterrupted[step:], step
