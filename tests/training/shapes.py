"""Small torch trainers in Chainer's style, whose updaters reach their models in different ways."""

import functools
import types

import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler, StepLR

from tests.training.recipe import chainer, make_loader

STEP_COUNT = 9
ACCUM_GRAD = 2
# What the updaters of the shapes "global" and "module attribute" train.
global_step = None
shared = types.ModuleType("shared")


class Net(nn.Module):
    """Has tied weights, both kinds of buffer, dropout and a bfloat16 parameter."""

    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3)
        self.last.weight = self.first.weight
        self.gain = nn.Parameter(torch.rand(3, dtype=torch.bfloat16))
        self.register_buffer("offset", torch.zeros(3), persistent=False)

    def forward(self, x):
        hidden = nn.functional.dropout(self.norm(self.first(x)), 0.2) + self.offset
        self.offset = 0.5 * hidden.detach().mean(0)
        return (self.last(hidden) * self.gain - x).pow(2).mean()


class Warmup(LRScheduler):
    """Holds a function and another scheduler, which `LRScheduler.state_dict` returns as well."""

    def __init__(self, optimizer):
        self.after, self.rule = StepLR(optimizer, 2, 0.7), lambda step: min(step + 1, 2) / 2
        super().__init__(optimizer)

    def get_lr(self):
        if self.last_epoch > 1:
            self.after.step()
            return self.after.get_last_lr()
        return [rate * self.rule(self.last_epoch) for rate in self.base_lrs]


class Step:
    """Trains one `Net` with gradient accumulation, a scheduler, a scaler and a moving average."""

    def __init__(self):
        self.net = Net()
        self.optimizer = torch.optim.Adam(self.net.parameters(), 0.05)
        self.scheduler = Warmup(self.optimizer)
        self.scaler = torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=2)
        self.average = {}

    def __call__(self, batch, iteration):
        run_step(batch, iteration, **vars(self))

    def get_state(self):
        states = [getattr(self, name).state_dict() for name in ("net", "optimizer", "scaler")]
        gradients = [parameter.grad for parameter in self.net.parameters()]
        epochs = self.scheduler.last_epoch, self.scheduler.after.last_epoch
        return states, gradients, epochs, self.net.offset, self.average


def run_step(batch, iteration, net, optimizer, scheduler, scaler, average):
    scaler.scale(net(batch)).backward()
    if (iteration + 1) % ACCUM_GRAD == 0:
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        scheduler.step()
        average["bias"] = net.last.bias.detach().lerp(average.get("bias", torch.zeros(3)), 0.9)


def _make_updater(optimizers, update, **attributes):
    class Updater(chainer.training.StandardUpdater):
        def update_core(self):
            update(self, self.get_iterator("main").next()[1])

    updater = Updater(make_loader(range(4)), optimizers)
    vars(updater).update(attributes)
    return updater


def _build_named(name, step, _):
    def update(updater, batch):
        parts = updater.get_optimizer("main"), updater.scheduler, updater.scaler, updater.average
        run_step(batch, updater.iteration, getattr(updater, name), *parts)

    attributes = {key: getattr(step, key) for key in ("scheduler", "scaler", "average")}
    return _make_updater(step.optimizer, update, **attributes, **{name: step.net})


def _build_gan(first, second):
    def update(updater, batch):
        for name in ("gen", "dis"):
            parts = updater.get_optimizer(name), *getattr(updater, f"{name}_parts")
            run_step(batch, updater.iteration, getattr(updater, name), *parts)

    attributes = {}
    for name, step in (("gen", first), ("dis", second)):
        attributes[name] = step.net
        attributes[f"{name}_parts"] = step.scheduler, step.scaler, step.average
    return _make_updater({"gen": first.optimizer, "dis": second.optimizer}, update, **attributes)


def _build_helpers(first, second):
    def update(updater, batch):
        for step in updater.helpers.steps["all"]:
            step(batch, updater.iteration)

    return _make_updater({}, update, helpers=types.SimpleNamespace(steps={"all": [first, second]}))


def _build_closure(step, _):
    return _make_updater(step.optimizer, lambda updater, batch: step(batch, updater.iteration))


def _build_global(step, _):
    global global_step
    global_step = step
    return _make_updater(step.optimizer, lambda u, batch: global_step(batch, u.iteration))


def _build_module_attribute(step, _):
    shared.step = step
    return _make_updater(step.optimizer, lambda u, batch: shared.step(batch, u.iteration))


def _build_loss_func(step, _):
    net = step.net
    return chainer.training.StandardUpdater(
        make_loader(range(4)),
        step.optimizer,
        converter=lambda batch, device: batch[1],
        loss_func=lambda batch: net(batch),
    )


SHAPES = {
    "model": functools.partial(_build_named, "model"),
    "net": functools.partial(_build_named, "net"),
    "gan": _build_gan,
    "helpers": _build_helpers,
    "closure": _build_closure,
    "global": _build_global,
    "module attribute": _build_module_attribute,
    "loss_func": _build_loss_func,
}


def make_trainer(output_directory, shape, is_patched=False, seed=1, step_count=STEP_COUNT):
    """Return a trainer, and a function that returns its training state as comparable values."""
    torch.manual_seed(seed)
    steps = Step(), Step()
    if is_patched:
        for step in steps:
            step.optimizer.target = chainer.Chain()
            step.optimizer.serialize = step.optimizer.target.serialize
    updater = SHAPES[shape](*steps)
    used = steps if shape in ("gan", "helpers") else steps[:1]
    trainer = chainer.training.Trainer(updater, (step_count, "iteration"), str(output_directory))
    return trainer, lambda: to_plain([step.get_state() for step in used])


def to_plain(value):
    if isinstance(value, dict):
        return {key: to_plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_plain(item) for item in value]
    return (value.dtype, value.tolist()) if torch.is_tensor(value) else value
