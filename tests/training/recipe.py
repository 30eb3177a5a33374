"""A tiny recipe in ESPnet's style, with every kind of state that a resume can lose."""

import importlib
import json
import random
import tarfile
from pathlib import Path

import numpy as np
import torch

import chainer_compat
from chainer_compat.training import snapshot_object

BATCH_COUNT = 5
LOSS = "validation/main/loss"


class _LazyChainer:
    """Chainer cannot be imported before the fixture `enabled` has run."""

    def __getattr__(self, name):
        if name.startswith("_"):  # pytest inspects what a test file has imported.
            raise AttributeError(name)
        return getattr(importlib.import_module("chainer"), name)


chainer = _LazyChainer()


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(
            torch.nn.Linear(3, 8),
            torch.nn.BatchNorm1d(8),
            torch.nn.Dropout(0.3),
            torch.nn.Linear(8, 1),
        )
        self.reporter = chainer.Chain()

    def forward(self, x):
        scale = 1 + random.gauss(0, 0.1) + 0.1 * np.random.randn()
        loss = (self.layers(x) - scale * x.sum(1, keepdim=True)).pow(2).mean()
        chainer.report({"loss": loss.item()}, self.reporter)
        return loss


def make_updater(*arguments):
    class Updater(chainer.training.StandardUpdater):
        """Accumulates across the ends of epochs, as ESPnet's TTS updater does."""

        def __init__(self, model, loader, optimizer, accum_grad):
            super().__init__(loader, optimizer)
            self.model, self.accum_grad, self.forward_count = model, accum_grad, 0
            self.device = torch.device("cpu")
            self.scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 4, 0.9)
            self.seen = []

        def update(self):
            index, batch = self.get_iterator("main").next()
            self.seen.append(index)
            self.model(batch).backward()
            self.forward_count += 1
            if self.forward_count == self.accum_grad:
                self.get_optimizer("main").step()
                self.get_optimizer("main").zero_grad()
                self.scheduler.step()
                self.forward_count = 0
                self.iteration += 1

    return Updater(*arguments)


def make_evaluator(*arguments):
    class Evaluator(chainer.training.extensions.Evaluator):
        def evaluate(self):
            iterator, summary = self.get_iterator("main"), chainer.DictSummary()
            iterator.reset()
            self.model.eval()
            for _, batch in iterator:
                with torch.no_grad(), chainer.report_scope(observation := {}):
                    self.model(batch)
                summary.add(observation)
            self.model.train()
            return summary.compute_mean()

    return Evaluator(*arguments)


def load_augmented_batch(index):
    clean = torch.from_numpy(np.random.default_rng(index).normal(size=(6, 3))).float()
    return index, clean + 0.3 * torch.randn(6, 3)


def make_loader(indices):
    return chainer_compat.ChainerDataLoader(
        dataset=chainer_compat.TransformDataset(list(indices), load_augmented_batch),
        collate_fn=chainer_compat.ChainerDataLoader.get_first_element,
    )


def make_trainer(output_directory, epochs=6, accum_grad=2, seed=1, batches=BATCH_COUNT):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    model = Model()
    optimizer = torch.optim.Adadelta(model.parameters(), eps=1e-2)
    optimizer.target = model.reporter
    optimizer.serialize = model.reporter.serialize
    updater = make_updater(model, make_loader(range(batches)), optimizer, accum_grad)
    return chainer.training.Trainer(updater, (epochs, "epoch"), out=str(output_directory))


def add_extensions(trainer, sortagrad=2, patience=0, exclude=(), valid=(100, 101)):
    """Register ESPnet's usual extensions, with the snapshots ahead of the best model as in TTS."""
    from chainer.training import extensions, triggers
    from espnet.asr import asr_utils

    model, epochs = trainer.updater.model, trainer.stop_trigger.period
    evaluator = make_evaluator(make_loader(valid), model.reporter)
    evaluator.model = model

    def make_rollback_trigger():
        return asr_utils.CompareValueTrigger(LOSS, lambda best, current: best < current)

    best = f"{trainer.out}/model.loss.best"
    registrations = {
        "evaluator": (evaluator, (1, "epoch")),
        "iteration snapshots": (
            chainer_compat.torch_snapshot(filename="snapshot.iter.{.updater.iteration}"),
            (1, "iteration"),
        ),
        "epoch snapshots": (chainer_compat.torch_snapshot(), (1, "epoch")),
        "worst model": (snapshot_object(model, "worst"), triggers.MaxValueTrigger(LOSS)),
        "best model": (snapshot_object(model, "model.loss.best"), triggers.MinValueTrigger(LOSS)),
        "rollback": (
            asr_utils.restore_snapshot(model, best, asr_utils.torch_load),
            make_rollback_trigger(),
        ),
        "eps decay": (asr_utils.adadelta_eps_decay(0.5), make_rollback_trigger()),
        "log": (extensions.LogReport(trigger=(2, "iteration")), None),
        "sortagrad": (
            chainer_compat.ShufflingEnabler([trainer.updater.get_iterator("main")]),
            (sortagrad, "epoch"),
        ),
    }
    for name, (extension, trigger) in registrations.items():
        if name not in exclude:
            trainer.extend(extension, trigger=trigger)
    if patience:
        trainer.stop_trigger = triggers.EarlyStoppingTrigger(
            monitor=LOSS, patience=patience, max_trigger=(epochs, "epoch")
        )
    return trainer


def train(output_directory, resume=None, epochs=6, accum_grad=2, batches=BATCH_COUNT, **options):
    # A different seed shows that a resume does not depend on the initial random state.
    trainer = make_trainer(
        output_directory, epochs, accum_grad, seed=2 if resume else 1, batches=batches
    )
    if resume:
        chainer_compat.torch_resume(resume, trainer)
    add_extensions(trainer, **options).run()
    return trainer


def to_bytes(weights):
    return {name: tensor.numpy().tobytes() for name, tensor in weights.items()}


def read_log(output_directory):
    entries = json.loads(Path(output_directory, "log").read_text())
    return [{k: v for k, v in entry.items() if k != "elapsed_time"} for entry in entries]


def collect_results(trainer):
    return {
        "weights": to_bytes(trainer.updater.model.state_dict()),
        "best": to_bytes(torch.load(Path(trainer.out, "model.loss.best"))),
        "worst": to_bytes(torch.load(Path(trainer.out, "worst"))),
        "log": read_log(trainer.out),
        "end": trainer.updater.epoch_detail,
    }


def extract_espnet_run(run, destination):
    """Unpack the output directory of a run on ESPnet 0.9.6, Chainer 6.0, torch 1.4 and NumPy 1.18.

    "toy" is this recipe with a plot and no accumulation, on ESPnet's loader. "asr_rnn", "tts"
    and "lm" are the first epochs of those in tests/legacy/test_espnet_resume.py.
    """
    with tarfile.open(Path(__file__).with_name("espnet_0.9.6.tar.xz")) as archive:
        members = [member for member in archive if member.name.startswith(f"{run}/")]
        archive.extractall(destination, members, filter="data")
    return destination / run
