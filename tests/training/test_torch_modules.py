"""Best models and snapshots contain every weight, under the names of the unwrapped model."""

import types

import pytest
import torch
from torch import nn

from chainer_compat.training import load_snapshot, snapshot_object, torch_resume, torch_snapshot
from chainer_compat.training.state import torch_modules

pytestmark = pytest.mark.usefixtures("enabled")


def make_model(**children):
    model = nn.Module()
    for name, child in children.items():
        model.add_module(name, child)
    return model


def make_layer():
    return nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))


def compile_model(model):
    return torch.compile(model, backend="eager")


# Each takes the function that wraps a module.
MODELS = {
    "top level": lambda wrap: wrap(make_layer()),
    "in DataParallel": lambda wrap: nn.DataParallel(wrap(make_layer())),
    "submodule": lambda wrap: make_model(encoder=wrap(make_layer()), head=make_layer()),
    "nested": lambda wrap: wrap(make_model(encoder=wrap(make_layer()), head=make_layer())),
    "beside module": lambda wrap: make_model(module=wrap(make_layer()), head=make_layer()),
    "outside module": lambda wrap: wrap(make_model(module=make_layer(), head=make_layer())),
    "under model": lambda wrap: make_model(model=wrap(make_layer())),
}
WRAPPERS = [compile_model, lambda module: module]


def get_values(model):
    return [tensor.tolist() for tensor in model.state_dict().values()]


@pytest.mark.parametrize("wrap", WRAPPERS, ids=["compiled", "plain"])
@pytest.mark.parametrize("name", MODELS)
def test_snapshot_object_round_trips_through_torch_load(tmp_path, name, wrap):
    from espnet.asr.asr_utils import torch_load, torch_save

    model, plain = MODELS[name](wrap), MODELS[name](WRAPPERS[1])
    snapshot_object(model, "model.best")(types.SimpleNamespace(out=tmp_path))
    torch_save(tmp_path / "saved", model)
    expected = plain.module if name == "in DataParallel" else plain
    for file in ("model.best", "saved"):
        assert list(torch.load(tmp_path / file)) == list(expected.state_dict())
    for target in (plain, MODELS[name](compile_model)):
        torch_load(str(tmp_path / "model.best"), target)
        assert get_values(target) == get_values(model)


def make_trainer(model, directory):
    from chainer import Chain, iterators, training

    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    optimizer.target, optimizer.serialize = Chain(), lambda serializer: None
    updater = training.StandardUpdater(iterators.SerialIterator([0], 1), {"main": optimizer})
    updater.model, updater.update_core = model, updater.get_iterator("main").next
    return training.Trainer(updater, (1, "epoch"), str(directory))


@pytest.mark.parametrize("wrap", WRAPPERS, ids=["compiled", "plain"])
@pytest.mark.parametrize("has_prefixes", [False, True], ids=["new", "released"])
def test_snapshot_of_compiled_submodule_resumes(tmp_path, wrap, has_prefixes):
    model, path = MODELS["nested"](compile_model), tmp_path / "snapshot"
    model.encoder.eval()
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    trainer = make_trainer(model, tmp_path)
    trainer.extend(torch_snapshot(filename=path.name))
    trainer.run()
    assert list(load_snapshot(path)["model"]) == list(MODELS["nested"](WRAPPERS[1]).state_dict())
    if has_prefixes:
        torch.save(torch.load(path) | {"model": model._orig_mod.state_dict()}, path)
    resumed = MODELS["nested"](wrap)
    torch_resume(path, make_trainer(resumed, tmp_path))
    assert get_values(resumed) == get_values(model)
    assert all(parameter.grad.eq(1).all() for parameter in resumed.parameters())
    assert (resumed.encoder.training, resumed.head.training) == (False, True)


def test_get_weights_keeps_names_that_only_contain_the_prefix():
    model = make_model(not_orig_mod=nn.Linear(1, 1), _orig_model=nn.Linear(1, 1))
    assert list(torch_modules.get_weights(model)) == list(model.state_dict())
