"""A small torch model and its data, for trainers whose optimizers are not adapted to Chainer."""

import torch

from chainer_compat import ChainerDataLoader
from tests.training.recipe import chainer

BATCH_SIZE = 4


class Regressor(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.hidden, self.output = torch.nn.Linear(3, 4), torch.nn.Linear(4, 1)

    def forward(self, x, y):
        loss = (self.output(self.hidden(x).tanh()).squeeze(1) - y).pow(2).mean()
        chainer.report({"loss": loss}, self)
        return loss


def make_dataset():
    inputs = torch.randn(12, 3, generator=torch.Generator().manual_seed(0))
    return list(zip(inputs, inputs.sum(1), strict=True))


def make_loader(**options):
    return ChainerDataLoader(dataset=make_dataset(), batch_size=BATCH_SIZE, **options)


def make_updater(optimizer, loader=None, **attributes):
    """Return a subclass of `StandardUpdater` that sets `attributes` after the base constructor."""

    class Updater(chainer.training.StandardUpdater):
        def __init__(self):
            super().__init__(loader or make_loader(), optimizer)
            vars(self).update(attributes)

    return Updater()


def make_trainer(updater, output_directory, stop=(2, "epoch")):
    trainer = chainer.training.Trainer(updater, stop, out=str(output_directory))
    trainer.extend(chainer.training.extensions.LogReport(trigger=(1, "iteration")))
    return trainer


def get_log_values(trainer, key):
    return [entry[key] for entry in trainer.get_extension("LogReport").log if key in entry]


def get_weights(model):
    return [parameter.tolist() for parameter in model.parameters()]
