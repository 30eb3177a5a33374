"""Any updater with torch models resumes exactly, in every file format."""

import functools
import os
import threading

import numpy as np
import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch import nn

from chainer_compat import load_snapshot, torch_resume, torch_snapshot
from chainer_compat.legacy.options import AUTO_RESUME
from chainer_compat.training.resume.summary import summarize_snapshot
from chainer_compat.training.snapshot.schema import TORCH_STATE_KEY
from tests.training import recipe
from tests.training.recipe import chainer, make_loader
from tests.training.shapes import SHAPES, STEP_COUNT, Net, make_trainer, to_plain

FORMATS = ("torch", "npz", "hdf5")
FILENAME = "snapshot.{.updater.iteration}"

pytestmark = pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler.step")


def add_snapshot(trainer, file_format, period=1, **options):
    if file_format == "torch":
        extension = torch_snapshot(filename=FILENAME)
    else:
        if "writer" not in options:
            options["savefun"] = getattr(chainer.serializers, f"save_{file_format}")
        extension = chainer.training.extensions.snapshot(filename=FILENAME, **options)
    trainer.extend(extension, trigger=(period, "iteration"))
    return trainer


def load_trainer(path, trainer, file_format):
    is_torch = file_format == "torch"
    load = torch_resume if is_torch else getattr(chainer.serializers, f"load_{file_format}")
    load(str(path), trainer)


@functools.cache
def get_expected_state(shape):
    trainer, get_state = make_trainer(os.curdir, shape)
    trainer.run()
    return get_state()


def check_resume(directory, shape, file_format, is_patched, stop_step):
    expected = get_expected_state(shape)
    trainer, _ = make_trainer(directory, shape, is_patched, step_count=stop_step)
    add_snapshot(trainer, file_format, stop_step).run()
    path = directory / f"snapshot.{stop_step}"
    trainer, get_state = make_trainer(directory, shape, is_patched, seed=2)
    load_trainer(path, trainer, file_format)
    assert trainer.updater.iteration == stop_step
    trainer.run()
    assert get_state() == expected
    assert summarize_snapshot(path).why_not_exact == []


@pytest.mark.parametrize("is_patched", [False, True])
@pytest.mark.parametrize("file_format", FORMATS)
@pytest.mark.parametrize("shape", ["model", "net", "gan"])
def test_common_trainers_resume_exactly(tmp_path, caplog, shape, file_format, is_patched):
    check_resume(tmp_path, shape, file_format, is_patched, stop_step=5)
    assert caplog.messages == []


@pytest.mark.parametrize("shape", SHAPES)
@settings(max_examples=3, phases=[Phase.generate])
@given(st.sampled_from(FORMATS), st.booleans(), st.integers(1, STEP_COUNT - 1))
def test_resume_is_exact_from_any_step(tmp_path_factory, shape, file_format, is_patched, stop_step):
    check_resume(tmp_path_factory.mktemp("run"), shape, file_format, is_patched, stop_step)


@pytest.mark.parametrize("file_format", ["npz", "hdf5"])
@pytest.mark.parametrize("writer", ["Simple", "Thread", "Process", "ThreadQueue", "ProcessQueue"])
def test_autoload_and_n_retains_work_with_every_writer(tmp_path, writer, file_format):
    expected = get_expected_state("gan")
    writer_class = getattr(chainer.training.extensions.snapshot_writers, f"{writer}Writer")
    savefun = getattr(chainer.serializers, f"save_{file_format}")
    for seed, step_count in ((1, 3), (2, STEP_COUNT)):
        trainer, get_state = make_trainer(tmp_path, "gan", seed=seed, step_count=step_count)
        options = {"writer": writer_class(savefun), "autoload": True, "n_retains": 2}
        add_snapshot(trainer, file_format, 3, **options).run()
    assert get_state() == expected
    assert sorted(os.listdir(tmp_path)) == ["snapshot.6", "snapshot.9"]


def make_link_trainer(directory, step_count=2, **options):
    link = chainer.links.Classifier(chainer.links.Linear(1, 2))
    iterator = chainer.iterators.SerialIterator([(np.ones(1, "f"), np.int32(0))], 1)
    optimizer = chainer.optimizers.SGD().setup(link)
    updater = chainer.training.StandardUpdater(iterator, optimizer, **options)
    return chainer.training.Trainer(updater, (step_count, "iteration"), str(directory)), link


@pytest.mark.parametrize("writer", ["ThreadWriter", "ThreadQueueWriter"])
@pytest.mark.parametrize("backend", ["torch", "chainer"])
def test_background_writer_saves_state_of_its_own_step(tmp_path, writer, backend):
    has_trained = threading.Event()

    def save_later(path, arrays):
        assert has_trained.wait(60)
        chainer.serializers.save_npz(path, arrays)

    if backend == "torch":
        trainer, _ = make_trainer(tmp_path, "net", step_count=5)
    else:
        trainer, _ = make_link_trainer(tmp_path, 5)
    writer = getattr(chainer.training.extensions.snapshot_writers, writer)(save_later)
    trainer.extend(lambda _: has_trained.set(), "release", (5, "iteration"))
    add_snapshot(trainer, "npz", 3, writer=writer)
    immediate = chainer.training.extensions.snapshot(filename="expected")
    trainer.extend(immediate, trigger=(3, "iteration"))
    trainer.run()
    saved, expected = (load_snapshot(tmp_path / name) for name in ("snapshot.3", "expected"))
    if backend == "torch":
        assert to_plain(saved["model"]) == to_plain(expected["model"])
    else:
        key = "updater/model:main/predictor/W"
        assert saved[key].tolist() == expected[key].tolist()
        assert "model" not in saved


@pytest.mark.parametrize("file_format", FORMATS)
def test_auto_resume_continues_between_snapshots(tmp_path, monkeypatch, file_format):
    expected = get_expected_state("gan")
    monkeypatch.setattr(type(AUTO_RESUME), "get", lambda option: option is AUTO_RESUME or 1e9)
    for seed, step_count in ((1, 5), (2, STEP_COUNT)):
        trainer, get_state = make_trainer(tmp_path, "gan", seed=seed, step_count=step_count)
        add_snapshot(trainer, file_format, 4).run()
        assert (tmp_path / "latest.snapshot").exists()
    assert get_state() == expected


def test_all_formats_hold_same_torch_state(tmp_path):
    states = []
    for file_format in FORMATS:
        trainer, _ = make_trainer(tmp_path / file_format, "gan", step_count=3)
        add_snapshot(trainer, file_format, 3).run()
        snapshot = load_snapshot(tmp_path / file_format / "snapshot.3")
        assert TORCH_STATE_KEY not in snapshot.get("trainer", snapshot)
        states.append(to_plain([snapshot[key] for key in ("model", "optimizer", "updater")]))
    assert states[0] == states[1] == states[2]
    assert states[0][0] == to_plain(trainer.updater.gen.state_dict())


def test_npz_snapshot_restores_best_models_for_rollback(tmp_path):
    def run_training(name, resume=None):
        trainer = recipe.make_trainer(tmp_path / name, seed=2 if resume else 1)
        if resume:
            chainer.serializers.load_npz(resume, trainer)
        recipe.add_extensions(trainer, exclude=("iteration snapshots", "epoch snapshots"))
        add_snapshot(trainer, "npz", 5).run()
        return recipe.collect_results(trainer)

    assert run_training("a") == run_training("b", tmp_path / "a/snapshot.5")


def remove_torch_state(path):
    """Return a copy of the NPZ file `path`, as format versions 1 and 2 wrote it."""
    with np.load(path, allow_pickle=True) as file:
        arrays = {key: file[key] for key in file if key != TORCH_STATE_KEY}
    np.savez(path.with_name("old.npz"), **{**arrays, "chainer_compat/format_version": 2})
    return path.with_name("old.npz")


@pytest.mark.parametrize("shape", ["model", "gan", "global"])
def test_snapshot_without_weights_is_rejected(tmp_path, shape):
    add_snapshot(make_trainer(tmp_path, shape, True, step_count=1)[0], "npz").run()
    path = remove_torch_state(tmp_path / "snapshot.1")
    trainer, _ = make_trainer(tmp_path, shape, True)
    with pytest.raises(ValueError, match=r"old\.npz holds no weights for the trainer's torch"):
        chainer.serializers.load_npz(path, trainer, strict=False)
    assert trainer.updater.iteration == 0
    assert "holds no weights" in summarize_snapshot(path).why_not_exact[0]
    chainer.serializers.load_npz(path, trainer, ignore_names=TORCH_STATE_KEY)
    assert trainer.updater.iteration == 1


def test_snapshot_without_second_model_is_rejected(tmp_path):
    add_snapshot(make_trainer(tmp_path, "gan", step_count=1)[0], "torch").run()
    snapshot = torch.load(tmp_path / "snapshot.1")
    del snapshot["updater"]["companions"]["dis"]
    torch.save(snapshot, tmp_path / "incomplete")
    trainer, get_state = make_trainer(tmp_path, "gan", seed=2)
    before = get_state()
    with pytest.raises(ValueError, match="no weights for the module `dis`"):
        torch_resume(tmp_path / "incomplete", trainer)
    assert get_state() == before


def test_old_snapshot_resumes_if_link_shares_torch_weights(tmp_path):
    def make_shared_trainer():
        trainer, link = make_link_trainer(tmp_path)
        trainer.updater.model = nn.Linear(1, 2, bias=False)
        link.predictor.W.array = trainer.updater.model.weight.detach().numpy()
        return trainer

    trainer, resumed = make_shared_trainer(), make_shared_trainer()
    add_snapshot(trainer, "npz").run()
    chainer.serializers.load_npz(remove_torch_state(tmp_path / "snapshot.2"), resumed)
    assert torch.equal(resumed.updater.model.weight, trainer.updater.model.weight)


def test_old_snapshot_resumes_if_recipe_serializes_torch_weights(tmp_path):
    def make_serializing_trainer(seed):
        trainer, _ = make_trainer(tmp_path, "net", True, seed, step_count=2)
        parameters = list(trainer.updater.net.first.parameters())
        trainer.updater.get_optimizer("main").serialize = lambda serializer: [
            serializer(str(index), p.detach().numpy()) for index, p in enumerate(parameters)
        ]
        return trainer

    trainer, resumed = make_serializing_trainer(1), make_serializing_trainer(2)
    add_snapshot(trainer, "npz").run()
    chainer.serializers.load_npz(remove_torch_state(tmp_path / "snapshot.2"), resumed)
    assert torch.equal(resumed.updater.net.first.weight, trainer.updater.net.first.weight)


def test_forks_own_snapshot_holds_weights_once_and_resumes(tmp_path):
    def torch_snapshot(trainer):
        chainer.serializers.DictionarySerializer(arrays).save(trainer)

    arrays = {}
    trainer, _ = make_trainer(tmp_path, "model", step_count=2)
    trainer.extend(torch_snapshot)
    trainer.run()
    assert TORCH_STATE_KEY not in arrays
    resumed, _ = make_trainer(tmp_path, "model")
    chainer.serializers.NpzDeserializer(arrays).load(resumed)
    assert resumed.updater.iteration == 2


@pytest.mark.parametrize("saves_weights", [False, True])
def test_renamed_snapshot_function_holds_weights_once(tmp_path, saves_weights):
    def save_trainer(trainer):
        chainer.serializers.DictionarySerializer(arrays).save(trainer)

    def save_trainer_and_weights(trainer):
        chainer.serializers.DictionarySerializer(arrays).save(trainer)
        return trainer.updater.model.state_dict()

    arrays = {}
    trainer, _ = make_trainer(tmp_path, "model", step_count=2)
    trainer.extend(save_trainer_and_weights if saves_weights else save_trainer)
    trainer.run()
    assert (TORCH_STATE_KEY in arrays) == (not saves_weights)


def make_hidden_model_trainer(directory, visible):
    """The updater reaches the modules of `visible`, and the other one only through an iterator."""
    modules = [nn.Linear(3, 1), nn.Linear(3, 1)]
    optimizer = torch.optim.SGD(nn.ModuleList(modules).parameters(), 0.1)
    source = iter(lambda: modules, None)
    updater = chainer.training.StandardUpdater(
        make_loader(range(4)),
        optimizer,
        converter=lambda batch, device: batch[1],
        loss_func=lambda batch: sum(module(batch).mean() for module in next(source)),
    )
    updater.visible = modules[visible]
    return chainer.training.Trainer(updater, (2, "iteration"), str(directory)), modules


@pytest.mark.parametrize("file_format", FORMATS)
def test_missing_model_is_reported_before_first_step(tmp_path, file_format):
    trainer, _ = make_hidden_model_trainer(tmp_path, slice(0))
    with pytest.raises(ValueError, match=r"4 parameters.*cannot be found.*`updater\.net = net`"):
        add_snapshot(trainer, file_format).run()
    assert trainer.updater.iteration == 0


def test_error_before_first_step_stops_queue_writer(tmp_path):
    writer = chainer.training.extensions.snapshot_writers.ThreadQueueWriter()
    trainer, _ = make_hidden_model_trainer(tmp_path, slice(0))
    with pytest.raises(ValueError, match="cannot be found"):
        add_snapshot(trainer, "npz", writer=writer).run()
    assert not writer._consumer.is_alive()


def test_parameters_outside_found_modules_are_saved_with_warning(tmp_path, caplog):
    trainer, modules = make_hidden_model_trainer(tmp_path, slice(1))
    add_snapshot(trainer, "npz").run()
    assert "trains 2 parameters, the first of shape (1, 3), whose module cannot" in caplog.text
    assert not summarize_snapshot(tmp_path / "snapshot.2").exact
    resumed, resumed_modules = make_hidden_model_trainer(tmp_path, slice(1))
    chainer.serializers.load_npz(tmp_path / "snapshot.2", resumed)
    assert torch.equal(resumed_modules[1].weight, modules[1].weight)


def test_alias_created_by_training_does_not_rename_model(tmp_path):
    def create_alias(trainer):
        trainer.updater.current = trainer.updater.helpers.steps["all"][1].net

    trainer, get_expected = make_trainer(tmp_path, "helpers", step_count=2)
    trainer.extend(create_alias)
    add_snapshot(trainer, "npz").run()
    resumed, get_state = make_trainer(tmp_path, "helpers", seed=2)
    chainer.serializers.load_npz(tmp_path / "snapshot.2", resumed)
    assert get_state() == get_expected()


def test_global_with_name_of_attribute_is_not_saved(tmp_path):
    variables = {"net": Net()}
    trainer, _ = make_trainer(tmp_path, "net", step_count=1)
    method = eval("lambda self: self.net", variables)
    trainer.updater.__class__ = type("Subclass", (type(trainer.updater),), {"get_net": method})
    add_snapshot(trainer, "torch").run()
    assert list(load_snapshot(tmp_path / "snapshot.1")["updater"]["gradients"]) == ["model"]


@pytest.mark.parametrize("file_format", ["npz", "hdf5"])
def test_module_alone_round_trips_and_loads_from_snapshot(tmp_path, file_format):
    trainer, _ = make_trainer(tmp_path, "net", step_count=2)
    savefun = getattr(chainer.serializers, f"save_{file_format}")
    extension = chainer.training.extensions.snapshot_object(trainer.updater.net, "net", savefun)
    trainer.extend(extension, trigger=(2, "iteration"))
    add_snapshot(trainer, file_format).run()
    for name in ("net", "snapshot.2"):
        load_trainer(tmp_path / name, net := Net(), file_format)
        assert to_plain(net.state_dict()) == to_plain(trainer.updater.net.state_dict())
    new_trainer, _ = make_trainer(tmp_path / "new", "net")
    load_trainer(tmp_path / "net", new_trainer, file_format)
    assert to_plain(new_trainer.updater.net.state_dict()) == to_plain(net.state_dict())
    assert new_trainer.updater.iteration == 0


def test_saving_updater_alone_warns(tmp_path, caplog):
    chainer.serializers.save_npz(tmp_path / "a", make_trainer(tmp_path, "net")[0].updater)
    assert "save its Trainer instead" in caplog.text


def test_embedded_torch_state_runs_no_code_and_has_checksums(tmp_path):
    class MkdirCall:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    for contents, message in ((MkdirCall(), "never loaded"), (torch.full((64,), 7.0), "damaged")):
        torch.save({"model": contents}, tmp_path / "a.pt")
        data = (tmp_path / "a.pt").read_bytes().replace(np.float32(7).tobytes(), bytes(4), 1)
        np.savez(tmp_path / "a.npz", **{TORCH_STATE_KEY: np.frombuffer(data, np.uint8)})
        trainer, _ = make_trainer(tmp_path, "net")
        for load in (load_snapshot, functools.partial(chainer.serializers.load_npz, obj=trainer)):
            with pytest.raises(ValueError, match=rf"a\.npz.*{message}"):
                load(tmp_path / "a.npz")
    assert not (tmp_path / "ran").exists()
