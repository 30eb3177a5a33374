"""State that an updater or an extension references is saved, or else `inspect` reports it."""

import functools
import random
import types

import numpy as np
import pytest
import torch
from torch.optim.lr_scheduler import LambdaLR

from chainer_compat import (
    ChainerDataLoader,
    TransformDataset,
    load_snapshot,
    torch_resume,
    torch_snapshot,
)
from chainer_compat.training.resume.summary import summarize_snapshot
from tests.training.recipe import chainer, load_augmented_batch, make_trainer, to_bytes


def make_scheduler(trainer):
    return LambdaLR(trainer.updater.get_optimizer("main"), lambda epoch: 0.5**epoch)


def make_closure_extension(trainer):
    scheduler = make_scheduler(trainer)
    return lambda _: scheduler.step(), lambda: scheduler.get_last_lr()


def make_global_variable_extension(trainer):
    variables = {"scheduler": make_scheduler(trainer)}
    return eval("lambda _: scheduler.step()", variables), variables["scheduler"].get_last_lr


def make_partial_extension(trainer):
    scheduler = make_scheduler(trainer)
    return functools.partial(lambda target, _: target.step(), scheduler), scheduler.get_last_lr


def make_late_updater_attribute_extension(trainer):
    def update_average(trainer):
        weights = trainer.updater.model.layers[0].state_dict()
        if not hasattr(trainer.updater, "ema"):
            trainer.updater.ema = {name: value.clone() for name, value in weights.items()}
        for name, value in weights.items():
            trainer.updater.ema[name].lerp_(value, 0.1)

    return update_average, lambda: to_bytes(trainer.updater.ema)


def make_averaged_model_extension(trainer):
    class Average(chainer.training.Extension):
        def __call__(self, trainer):
            self.model.update_parameters(trainer.updater.model.layers)
            self.counts += 1

    average = Average()
    average.model = torch.optim.swa_utils.AveragedModel(trainer.updater.model.layers)
    average.counts = np.zeros(2)
    return average, lambda: (to_bytes(average.model.state_dict()), average.counts.tolist())


@pytest.mark.parametrize("is_created_after_resume", [False, True])
@pytest.mark.parametrize(
    "make_extension",
    [
        make_closure_extension,
        make_global_variable_extension,
        make_partial_extension,
        make_late_updater_attribute_extension,
        make_averaged_model_extension,
    ],
)
def test_referenced_state_survives_repeated_resumes(
    tmp_path, make_extension, is_created_after_resume
):
    def run_training(directory_name, resume=None):
        trainer = make_trainer(tmp_path / directory_name, epochs=4, accum_grad=1)
        if resume and is_created_after_resume:
            torch_resume(tmp_path / resume, trainer)
        extension, get_result = make_extension(trainer)
        trainer.extend(extension, name="owner", trigger=(2, "epoch"))
        trainer.extend(torch_snapshot())
        if resume and not is_created_after_resume:
            torch_resume(tmp_path / resume, trainer)
        trainer.run()
        return get_result(), to_bytes(trainer.updater.model.state_dict())

    assert (
        run_training("a")
        == run_training("b", "a/snapshot.ep.2")
        == run_training("c", "b/snapshot.ep.3")
    )
    assert summarize_snapshot(tmp_path / "b/snapshot.ep.3").exact


def test_resume_keeps_constant_data_of_extension(tmp_path):
    def run_training(inputs, resume=None):
        trainer, input_sums = make_trainer(tmp_path, epochs=2), []
        trainer.extend(lambda _: input_sums.append(inputs.sum().item()), "validate", (1, "epoch"))
        trainer.extend(torch_snapshot())
        if resume:
            torch_resume(resume, trainer)
        trainer.run()
        return input_sums

    run_training(torch.zeros(3))
    assert run_training(torch.ones(3), tmp_path / "snapshot.ep.1") == [3]


def test_zero_gradient_differs_from_none_and_is_stored_by_name(tmp_path):
    trainer, resumed = make_trainer(tmp_path, epochs=1, accum_grad=1), make_trainer(tmp_path)
    trainer.run()
    first, second, *_ = trainer.updater.model.parameters()
    first.grad, second.grad = torch.zeros_like(first), torch.ones_like(second)
    torch_snapshot(filename="a")(trainer)
    assert list(load_snapshot(tmp_path / "a")["updater"]["gradients"]["model"]) == ["layers.0.bias"]
    torch_resume(tmp_path / "a", resumed)
    sums = [p.grad if p.grad is None else p.grad.sum() for p in resumed.updater.model.parameters()]
    assert sums == [0, 8, None, None, None, None]


def get_inexact_reasons(tmp_path, modify_trainer):
    trainer = make_trainer(tmp_path, epochs=1)
    modify_trainer(trainer)
    trainer.extend(torch_snapshot())
    trainer.run()
    return "\n".join(summarize_snapshot(tmp_path / "snapshot.ep.1").why_not_exact)


@pytest.mark.parametrize(
    "generator",
    [np.random.RandomState(), np.random.default_rng(), random.Random(), torch.Generator()],
)
def test_inexact_reasons_name_dataset_generator(tmp_path, generator):
    def modify_trainer(trainer):
        pipeline = {"noise": types.SimpleNamespace(state=generator)}
        dataset = TransformDataset([0, 1], lambda index: pipeline and load_augmented_batch(index))
        trainer.updater._iterators["main"] = ChainerDataLoader(dataset, batch_size=None)

    assert "generator of its own, SimpleNamespace.state" in get_inexact_reasons(
        tmp_path, modify_trainer
    )


def test_inexact_reasons_name_unsupported_iterator(tmp_path):
    def modify_trainer(trainer):
        trainer.updater._iterators["more"] = chainer.iterators.MultithreadIterator([0], 1)

    assert "MultithreadIterator, is not ours" in get_inexact_reasons(tmp_path, modify_trainer)


def test_inexact_reasons_name_unsaved_updater_counter(tmp_path):
    def modify_trainer(trainer):
        trainer.updater.weight = 0.0
        trainer.extend(lambda t: setattr(t.updater, "weight", t.updater.weight + 1), "ramp")

    assert "the updater's `weight` has changed" in get_inexact_reasons(tmp_path, modify_trainer)


def test_inexact_reasons_name_model_counter_and_resume_warns(tmp_path, caplog):
    def count_steps(layer, inputs):
        layer.steps += 1

    def modify_trainer(trainer):
        trainer.updater.model.layers[2].steps = 0
        trainer.updater.model.layers[2].register_forward_pre_hook(count_steps)

    assert "the updater's `model.layers.2.steps` has changed" in get_inexact_reasons(
        tmp_path, modify_trainer
    )
    torch_resume(tmp_path / "snapshot.ep.1", make_trainer(tmp_path))
    assert "bit for bit: the updater's `model.layers.2.steps`" in caplog.text


def test_inexact_reasons_name_layers_frozen_by_extension(tmp_path):
    def freeze_layer(trainer):
        trainer.updater.model.layers[0].requires_grad_(False)

    assert "`model: requires_grad` has changed" in get_inexact_reasons(
        tmp_path, lambda t: t.extend(freeze_layer)
    )


@pytest.mark.parametrize("is_saved", [False, True])
def test_inexact_reasons_name_best_value_unless_serialized(tmp_path, is_saved):
    class Halving(chainer.training.Extension):
        def __call__(self, trainer):
            self.best = np.float32(0.5)

    if is_saved:
        Halving.serialize = lambda self, serializer: serializer("best", self.best)
    extension = Halving()
    extension.best = None
    reasons = get_inexact_reasons(tmp_path, lambda trainer: trainer.extend(extension))
    assert reasons == "" if is_saved else "Halving's `best` has changed" in reasons


def test_inexact_reasons_name_unserializable_state_dict(tmp_path):
    class Warmup:
        def state_dict(self):
            return {"rule": object()}

        def load_state_dict(self, state): ...

    assert "`warmup`" in get_inexact_reasons(
        tmp_path, lambda t: setattr(t.updater, "warmup", Warmup())
    )


@pytest.mark.parametrize("is_deterministic", [False, True])
def test_inexact_reasons_name_cuda_unless_deterministic(tmp_path, monkeypatch, is_deterministic):
    def use_cuda(trainer):
        monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
        monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: is_deterministic)

    assert ("CUDA" in get_inexact_reasons(tmp_path, use_cuda)) != is_deterministic
