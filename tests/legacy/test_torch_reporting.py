"""Reporting tensors, with torch modules as observers, and evaluating torch modules."""

import io
import weakref

import pytest
import torch

from tests.legacy.torch_trainers import (
    Regressor,
    get_log_values,
    make_dataset,
    make_loader,
    make_trainer,
    make_updater,
)
from tests.training.recipe import chainer

pytestmark = pytest.mark.usefixtures("enabled")


def get_observer_names(updater, *observers):
    reporter, names = chainer.training.Trainer(updater).reporter, []
    for observer in observers:
        with reporter.scope(observation := {}):
            chainer.report({"x": 1}, observer)
        names += [key.removesuffix("/x") for key in observation]
    return names


def make_sgd(*modules):
    return torch.optim.SGD([parameter for module in modules for parameter in module.parameters()])


def test_submodules_report_under_their_paths_without_wrappers():
    model = Regressor()
    updater = make_updater(make_sgd(model.output), net=torch.nn.DataParallel(model))
    assert get_observer_names(updater, model.hidden, model) == ["main/hidden", "main"]


def test_data_parallel_replica_reports_as_original():
    model = Regressor()
    replica = model.hidden._replicate_for_data_parallel()
    assert get_observer_names(make_updater(make_sgd(model), net=model), replica) == ["main/hidden"]


@pytest.mark.parametrize("container", [dict, torch.nn.ModuleDict])
def test_modules_report_under_names_of_their_optimizers(container):
    generator, critic = Regressor(), Regressor()
    optimizers = {"gen": make_sgd(generator), "dis": make_sgd(critic)}
    updater = make_updater(optimizers, models=container({"g": generator, "d": critic}))
    assert get_observer_names(updater, critic.hidden, generator) == ["dis/hidden", "gen"]


def test_module_shared_by_optimizers_reports_as_main():
    model = Regressor()
    optimizers = {"head": make_sgd(model.output), "main": make_sgd(model.hidden)}
    assert get_observer_names(make_updater(optimizers, model=model), model) == ["main"]


def test_modules_of_one_optimizer_have_distinct_names():
    model, criterion = Regressor(), Regressor()
    updater = make_updater(make_sgd(criterion, model), criterion=criterion, model=model)
    assert get_observer_names(updater, model, criterion) == ["main", "main/criterion"]


def test_untrained_module_is_rejected_as_observer():
    model = Regressor()
    with pytest.raises(KeyError, match="not registered"):
        get_observer_names(make_updater(make_sgd(model), model=model), Regressor())


def test_report_releases_graph():
    saved, reporter = torch.ones(3), chainer.Reporter()
    reference = weakref.ref(saved)
    loss = (torch.ones(3, requires_grad=True) * saved).sum()
    with reporter:
        chainer.report({"loss": loss, "weighted": (loss, loss)})
        with chainer.using_config("keep_graph_on_report", True):
            chainer.report({"kept": loss})
    assert reporter.observation.pop("kept") is loss
    del loss, saved
    assert reference() is None
    assert reporter.observation == {"loss": 3, "weighted": (3, 3)}


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float64", "uint8", "int64", "bool"])
def test_summary_statistics_are_accurate_for_dtype(dtype):
    summary, value = chainer.DictSummary(), torch.tensor(100).to(getattr(torch, dtype))
    for _ in range(1000):
        summary.add({"x": value})
    statistics = {key: float(each) for key, each in summary.make_statistics().items()}
    assert statistics == {"x": float(value), "x.std": 0}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_extensions_and_triggers_accept_tensors_with_gradients(tmp_path, dtype):
    extensions, triggers = chainer.training.extensions, chainer.training.triggers
    model, losses, improved = Regressor(), [3, 2, 2.5, 1, 4, 5, 0], []
    updater, every_step = make_updater(make_sgd(model), model=model), (1, "iteration")
    updater.update_core = lambda: chainer.report(
        {"loss": torch.tensor(losses[updater.iteration], dtype=dtype, requires_grad=True) * 1},
        model,
    )
    stop = triggers.EarlyStoppingTrigger(every_step, patience=2, max_trigger=(7, "iteration"))
    trainer, output = make_trainer(updater, tmp_path, stop), io.StringIO()
    trainer.extend(extensions.PrintReport(["main/loss"], out=output))
    trainer.extend(plot := extensions.PlotReport("main/loss", trigger=(5, "iteration")))
    best = triggers.MinValueTrigger("main/loss", every_step)
    trainer.extend(lambda _: improved.append(updater.iteration), trigger=best)
    trainer.run()
    assert get_log_values(trainer, "main/loss") == losses[:6]
    assert output.getvalue().replace("\x1b[J", "").split()[1:] == list(map(str, losses[:6]))
    assert plot._data == {"main/loss": [(5, 2.5)]}
    assert improved == [1, 2, 4]


def test_micro_average_resumes_fractional_tensor_sum():
    saved, resumed = (chainer.training.extensions.MicroAverage("a", "b", "c") for _ in range(2))
    saved._numerator, saved._denominator = torch.tensor(2.5), torch.tensor(4)
    chainer.serializers.NpzDeserializer(chainer.serializers.npz.serialize(saved)).load(resumed)
    assert (resumed._numerator, resumed._denominator) == (2.5, 4)


@pytest.mark.parametrize("device", [None, -1, torch.device("cpu")])
def test_evaluator_uses_eval_mode_without_gradients_and_restores_modes(tmp_path, device):
    model, modes = Regressor(), set()
    model.hidden.eval()
    model.register_forward_hook(
        lambda *_: modes.add((model.training, chainer.config.train, torch.is_grad_enabled()))
    )
    trainer = make_trainer(make_updater(make_sgd(model), model=model), tmp_path)
    trainer.extend(chainer.training.extensions.Evaluator(make_loader(), model, device=device))
    trainer.run()
    assert modes == {(True, True, True), (False, False, False)}
    assert [module.training for module in model.modules()] == [True, False, True]
    expected = model(*torch.utils.data.default_collate(make_dataset())).item()
    assert get_log_values(trainer, "validation/main/loss")[1] == pytest.approx(expected)


def test_evaluator_passes_arrays_as_tensors_to_eval_func_with_several_targets():
    first, second = Regressor(), Regressor()
    examples = [(x.numpy(), y.numpy()) for x, y in make_dataset()]
    evaluator = chainer.training.extensions.Evaluator(
        chainer.iterators.SerialIterator(examples, 4, repeat=False),
        {"main": first, "other": second},
        eval_func=lambda x, y: first(x, y) + second(x, y),
    )
    result = evaluator()
    assert result["main/loss"] == result["other/loss"] > 0


def test_evaluator_restores_its_attributes_and_modes_after_error():
    model = Regressor()
    evaluator = chainer.training.extensions.Evaluator(make_loader(), model, eval_func=lambda: 0)
    with pytest.raises(TypeError, match="positional arguments"):
        evaluator()
    assert model.training
    assert evaluator.converter is chainer.dataset.concat_examples
