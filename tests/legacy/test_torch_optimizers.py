"""Torch optimizers without `target` or `serialize` in `StandardUpdater` and `Trainer`."""

from functools import partial

import pytest
import torch

from chainer_compat.legacy.patches.chainer_converters import to_torch_device
from tests.legacy.torch_trainers import (
    BATCH_SIZE,
    Regressor,
    get_log_values,
    get_weights,
    make_dataset,
    make_loader,
    make_trainer,
    make_updater,
)
from tests.training.recipe import chainer

pytestmark = pytest.mark.usefixtures("enabled")


def train_in_plain_loop(optimizer_class=torch.optim.Adam):
    model, loader, losses = Regressor(), make_loader(), []
    optimizer = optimizer_class(model.parameters(), lr=0.1)
    for _ in range(6):

        def compute_gradients(batch=loader.next()):  # noqa: B008
            optimizer.zero_grad()
            loss = model(*batch)
            loss.backward()
            return loss

        losses.append(optimizer.step(compute_gradients).item())
    return get_weights(model), losses


def make_serial_iterator(convert):
    examples = [convert(x, y) for x, y in make_dataset()]
    return chainer.iterators.SerialIterator(examples, BATCH_SIZE, shuffle=False)


def make_array_iterator():
    return make_serial_iterator(lambda x, y: (x.numpy(), y.numpy()))


UPDATER_OPTIONS = {
    "collated_list": dict,
    "collated_tuple": lambda: {
        "iterator": make_loader(collate_fn=lambda b: tuple(torch.utils.data.default_collate(b)))
    },
    "uncollated_loader": lambda: {"iterator": make_loader(collate_fn=list)},
    "array_examples": lambda: {"iterator": make_array_iterator()},
    "dict_examples": lambda: {"iterator": make_serial_iterator(lambda x, y: {"y": y, "x": x})},
    "padding_converter": lambda: {
        "iterator": make_array_iterator(),
        "converter": partial(chainer.dataset.concat_examples, padding=0),
    },
    "padding_converter_and_device": lambda: {
        "iterator": make_array_iterator(),
        "converter": partial(chainer.dataset.concat_examples, padding=0),
        "device": -1,
    },
    "torch_device": lambda: {"device": torch.device("cpu"), "input_device": "cpu"},
    "loss_scale": lambda: {"loss_scale": 1024, "auto_new_epoch": False},
}


@pytest.mark.parametrize("options", UPDATER_OPTIONS)
def test_stock_updater_matches_plain_loop(tmp_path, options):
    model = Regressor()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    attributes = set(vars(optimizer))
    arguments = {"iterator": make_loader(), **UPDATER_OPTIONS[options]()}
    updater = chainer.training.StandardUpdater(optimizer=optimizer, loss_func=model, **arguments)
    trainer = make_trainer(updater, tmp_path)
    trainer.run()
    assert (get_weights(model), get_log_values(trainer, "main/loss")) == train_in_plain_loop()
    assert set(vars(optimizer)) == attributes
    assert trainer.updater is updater
    assert updater.get_optimizer("main") is optimizer


@pytest.mark.parametrize("source", ["model", "net", "closure", "method", "target", "wrapper"])
def test_stock_update_finds_module(tmp_path, source):
    model = Regressor()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    attributes = {
        "closure": {"loss_func": lambda x, y: model(x, y)},
        "method": {"loss_func": model.forward},
        "wrapper": {"net": torch.nn.DataParallel(model), "teacher": Regressor()},
        "target": {},
    }.get(source, {source: model})
    if source == "target":
        optimizer.target = model
    trainer = make_trainer(make_updater(optimizer, **attributes), tmp_path)
    trainer.run()
    assert (get_weights(model), get_log_values(trainer, "main/loss")) == train_in_plain_loop()


def test_stock_update_passes_closure_to_lbfgs(tmp_path):
    model, optimizer_class = Regressor(), partial(torch.optim.LBFGS, max_iter=3)
    make_trainer(make_updater(optimizer_class(model.parameters(), 0.1), net=model), tmp_path).run()
    assert get_weights(model) == train_in_plain_loop(optimizer_class)[0]


def test_stock_update_without_module_names_loss_func():
    updater = make_updater(torch.optim.SGD(Regressor().parameters()))
    with pytest.raises(TypeError, match="Updater needs loss_func"):
        updater.update()
    assert updater.epoch_detail == 0


def test_loss_scale_prevents_gradient_underflow():
    def get_gradient(loss_scale):
        weight = torch.nn.Parameter(torch.ones(()))
        chainer.training.StandardUpdater(
            make_loader(),
            torch.optim.SGD([weight]),
            loss_func=lambda x, y: weight.half().float() * 2**-30,
            loss_scale=loss_scale,
        ).update()
        return weight.grad.item()

    assert (get_gradient(None), get_gradient(2**20)) == (0, 2**-30)


@pytest.mark.parametrize(
    ("specifier", "expected"),
    [(-1, "cpu"), ("@numpy", "cpu"), (0, "cuda:0"), ("1", "cuda:1"), ("@cupy:2", "cuda:2")],
)
def test_chainer_device_specifier_maps_to_torch_device(specifier, expected):
    assert to_torch_device(specifier) == torch.device(expected)


def test_device_argument_moves_module_that_subclass_assigns(monkeypatch):
    model, destinations = Regressor(), []
    monkeypatch.setattr(model, "to", destinations.append)
    optimizer = torch.optim.SGD(model.parameters())
    updater = chainer.training.StandardUpdater(make_loader(), optimizer, device=1)
    updater.net = model
    chainer.training.Trainer(updater)
    assert destinations == [updater.device] == [updater.input_device] == [torch.device("cuda:1")]


def test_concat_examples_returns_tensors_for_torch_device():
    x, y = chainer.dataset.concat_examples(make_array_iterator().next(), torch.device("meta"))
    assert (x.shape, y.shape, x.device.type) == ((BATCH_SIZE, 3), (BATCH_SIZE,), "meta")


def test_updater_serializes_only_optimizers_that_define_serialize():
    link = chainer.links.Linear(1, 1)
    plain, adapted = (torch.optim.SGD(Regressor().parameters()) for _ in range(2))
    adapted.target, adapted.serialize = link, lambda serializer: serializer("count", 3)
    optimizers = {"main": plain, "adapted": adapted, "link": chainer.optimizers.SGD().setup(link)}
    updater, resumed = make_updater(optimizers), make_updater(optimizers)
    updater.iteration = 5
    state = chainer.serializers.npz.serialize(updater)
    assert {"optimizer:adapted/count", "model:adapted/W", "optimizer:link/t"} <= state.keys()
    chainer.serializers.NpzDeserializer(state).load(resumed)
    assert resumed.iteration == 5


def test_connect_trainer_sees_trainer_with_its_updater():
    updater, connected = make_updater(torch.optim.SGD(Regressor().parameters())), []
    updater.connect_trainer = lambda trainer: connected.append((trainer, trainer.updater))
    trainer = chainer.training.Trainer(updater=updater)
    assert connected == [(trainer, updater)]


def test_fail_on_non_number_detects_diverged_torch_parameters(tmp_path):
    model = Regressor()
    trainer = make_trainer(make_updater(torch.optim.SGD(model.parameters()), net=model), tmp_path)
    extension = chainer.training.extensions.FailOnNonNumber()
    extension(trainer)
    model.output.bias.data.fill_(float("nan"))
    with pytest.raises(RuntimeError, match="optimizer 'main' contain NaN"):
        extension(trainer)


@pytest.mark.parametrize("source", ["module", "closure", "method"])
def test_stock_updater_resumes_exactly_from_npz(tmp_path, source):
    def train(snapshot_path=None):
        model = Regressor()
        loss_func = {"module": model, "closure": lambda x, y: model(x, y), "method": model.forward}
        optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
        updater = chainer.training.StandardUpdater(
            make_loader(), optimizer, loss_func=loss_func[source]
        )
        trainer = chainer.training.Trainer(updater, (2, "epoch"), out=str(tmp_path))
        trainer.extend(chainer.training.extensions.LogReport())
        trainer.extend(chainer.training.extensions.snapshot(), trigger=(4, "iteration"))
        if snapshot_path:
            chainer.serializers.load_npz(snapshot_path, trainer)
        trainer.run()
        return get_weights(model), get_log_values(trainer, "main/loss")

    assert train() == train(tmp_path / "snapshot_iter_4")
