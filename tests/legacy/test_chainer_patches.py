import time
import types
from multiprocessing.pool import Pool
from unittest import mock

import h5py
import numpy as np
import pytest
import torch

from chainer_compat import ChainerDataLoader, load_snapshot, torch_resume, torch_snapshot
from chainer_compat.training.resume.summary import summarize_snapshot
from tests.training.recipe import chainer, make_trainer, read_log

pytestmark = pytest.mark.usefixtures("enabled")


def make_optimizer(seed=0):
    np.random.seed(seed)
    layers = [chainer.links.Linear(2, 4), chainer.functions.dropout, chainer.links.Linear(4, 2)]
    return chainer.optimizers.Adam(0.3).setup(chainer.links.Classifier(chainer.Sequential(*layers)))


def make_loader(**options):
    points = np.random.default_rng(0).normal(size=(12, 2)).astype(np.float32)
    examples = [(point, np.int32(point[0] > 0)) for point in points]
    return ChainerDataLoader(dataset=examples, batch_size=4, collate_fn=list, **options)


def test_as_strided_and_resize_images_run_forwards_and_backwards():
    x = chainer.Variable(np.arange(4, dtype=np.float32))
    windows = chainer.functions.as_strided(x, (3, 2), (1, 1))
    chainer.functions.sum(windows).backward()
    assert x.grad.tolist() == [1, 2, 2, 1]
    image = np.array([[[[0, 2]]]], np.float32)
    assert chainer.functions.resize_images(image, (1, 3)).array.ravel().tolist() == [0, 1, 2]


def test_chainer_testing_checks_requirements():
    from chainer.testing import doctest_helper

    assert doctest_helper.skipif_requires_satisfied("numpy>=1.10")
    assert not doctest_helper.skipif_requires_satisfied("numpy<1.10")
    assert not doctest_helper.skipif_requires_satisfied("no-such-package")


@pytest.mark.parametrize("device", [torch.device("cpu"), [-1], -1, "cpu", None])
def test_updater_device_is_assignable(device):
    updater = chainer.training.StandardUpdater(make_loader(), make_optimizer())
    updater.device = device
    updater.update()
    assert updater.device == device


def test_upstream_updater_and_evaluator_accept_bare_loader():
    loader, optimizer = make_loader(), make_optimizer()
    updater = chainer.training.StandardUpdater(iterator=loader, optimizer=optimizer)
    updater.update()
    assert updater.epoch_detail == loader.epoch_detail == 1 / 3
    assert chainer.training.extensions.Evaluator(make_loader(), optimizer.target)()["main/loss"] > 0


@pytest.mark.parametrize("text", ["abc", "", "größer 音"])
def test_text_round_trips_through_hdf5(tmp_path, text):
    with h5py.File(tmp_path / "a", "w") as file:
        chainer.serializers.HDF5Serializer(file)("serialized", text)
        file["raw"] = text
        load = chainer.serializers.HDF5Deserializer(file)
        assert load("serialized", "") == load("raw", "") == text


@pytest.mark.parametrize(
    "value",
    [0.1, np.float32(0.1), torch.tensor(0.1, requires_grad=True), torch.tensor(0.1).bfloat16()],
)
def test_summary_resumes_with_original_precision(value):
    uninterrupted, resumed = chainer.reporter.Summary(), chainer.reporter.Summary()
    uninterrupted.add(value, 0.3)
    chainer.serializers.NpzDeserializer(chainer.serializers.npz.serialize(uninterrupted)).load(
        resumed
    )
    for summary in (uninterrupted, resumed):
        summary.add(value, 1.7)
    assert uninterrupted.compute_mean() == resumed.compute_mean()


def test_multiprocess_iterator_serializes_without_shuffle():
    def make_instance():
        return chainer.iterators.MultiprocessIterator(range(5), 2, shuffle=False, n_processes=1)

    with make_instance() as first, make_instance() as second:
        first.next()
        chainer.serializers.NpzDeserializer(chainer.serializers.npz.serialize(first)).load(second)
        assert first.next() == second.next() == [2, 3]


@pytest.mark.parametrize("kind", ["npz", "hdf5", "autoload"])
def test_chainer_snapshots_resume_exactly(tmp_path, kind):
    def train(output_directory, resume=None):
        optimizer = make_optimizer(seed=bool(resume))
        updater = chainer.training.StandardUpdater(make_loader(shuffle=True), optimizer)
        stop = chainer.training.triggers.EarlyStoppingTrigger(monitor="main/loss", patience=2)
        trainer = chainer.training.Trainer(updater, stop, out=str(output_directory))
        if resume and kind == "autoload":
            output_directory.mkdir()
            (output_directory / resume.name).write_bytes(resume.read_bytes())
        elif resume:
            getattr(chainer.serializers, f"load_{kind}")(str(resume), trainer)
        save = chainer.serializers.save_hdf5 if kind == "hdf5" else chainer.serializers.save_npz
        snapshot = chainer.training.extensions.snapshot(save, autoload=kind == "autoload")
        trainer.extend(snapshot, trigger=(2, "iteration"), priority=1000)
        trainer.extend(chainer.training.extensions.LogReport())
        best = chainer.training.extensions.snapshot_object(optimizer.target, "best")
        trainer.extend(best, trigger=chainer.training.triggers.MinValueTrigger("main/loss"))
        trainer.run()
        return [parameter.array.tobytes() for parameter in optimizer.target.params()], read_log(
            output_directory
        )

    torch.manual_seed(0)
    uninterrupted = train(tmp_path / "uninterrupted")
    paths = list((tmp_path / "uninterrupted").glob("snapshot_iter_*"))
    assert 3 < len(paths) < 30
    for path in paths:
        assert train(tmp_path / path.name, resume=path) == uninterrupted, path.name
        if kind != "autoload":  # Even if no later epoch is better.
            best = [
                load_snapshot(output_directory / "best")
                for output_directory in (tmp_path / path.name, path.parent)
            ]
            np.testing.assert_equal(*best)


def train_with_decay(output_directory, resume=None, alpha=0.3, shifted=(), autoload=False):
    """Return the optimizer after 9 updates; alpha is halved, unsaved, at the end of each epoch."""

    def halve_alpha(trainer):
        optimizer.alpha /= 2

    optimizer = make_optimizer()
    optimizer.alpha = alpha
    updater = chainer.training.StandardUpdater(make_loader(), optimizer)
    trainer = chainer.training.Trainer(updater, (3, "epoch"), out=str(output_directory))
    if resume:
        chainer.serializers.load_npz(resume, trainer)
    trainer.extend(halve_alpha, trigger=(1, "epoch"))
    for name in shifted:
        trainer.extend(
            chainer.training.extensions.ExponentialShift(name, 0.5), trigger=(1, "epoch")
        )
    trainer.extend(
        chainer.training.extensions.snapshot(autoload=autoload), trigger=(1, "iteration")
    )
    trainer.run()
    return optimizer


def test_changed_hyperparameters_persist_across_repeated_resumes(tmp_path):
    uninterrupted = train_with_decay(tmp_path / "a")
    train_with_decay(tmp_path / "b", tmp_path / "a" / "snapshot_iter_4")
    last = train_with_decay(tmp_path / "c", tmp_path / "b" / "snapshot_iter_5")
    assert last.alpha == uninterrupted.alpha == 0.3 / 8
    pairs = zip(uninterrupted.target.params(), last.target.params(), strict=True)
    assert all(np.array_equal(a.array, b.array) for a, b in pairs)


def test_resume_keeps_hyperparameter_changed_by_user(tmp_path):
    train_with_decay(tmp_path / "a")
    assert train_with_decay(tmp_path / "b", tmp_path / "a" / "snapshot_iter_7", 0.1).alpha == 0.05


def test_autoload_keeps_shifted_value_until_next_shift(tmp_path):
    uninterrupted = train_with_decay(tmp_path, shifted=["beta1"])
    assert (
        train_with_decay(tmp_path, shifted=["beta1"], autoload=True).beta1
        == uninterrupted.beta1
        < 0.9
    )


def test_removed_shift_does_not_affect_remaining_shift(tmp_path):
    uninterrupted = train_with_decay(tmp_path / "a", shifted=["eps", "beta1"])
    resumed = train_with_decay(tmp_path / "b", tmp_path / "a" / "snapshot_iter_4", 0.3, ["beta1"])
    assert resumed.beta1 == uninterrupted.beta1 == 0.9 / 8


@pytest.mark.filterwarnings("error:Stalled dataset")
def test_multiprocess_iterator_continues_while_workers_restart(monkeypatch):
    replace_workers = Pool._repopulate_pool_static

    def replace_workers_slowly(*arguments):
        time.sleep(0.1)
        replace_workers(*arguments)

    monkeypatch.setattr(Pool, "_repopulate_pool_static", staticmethod(replace_workers_slowly))
    with chainer.iterators.MultiprocessIterator(
        range(8), 1, shuffle=False, n_processes=1, maxtasksperchild=1, dataset_timeout=20
    ) as iterator:
        for expected in range(8):
            assert iterator.next() == [expected]
            # Let prefetching fill up, then read again while the worker is being replaced.
            time.sleep(0.35 if expected % 2 else 0.05)


def test_stateful_lstm_resumes_with_hidden_state(tmp_path):
    class Updater(chainer.training.StandardUpdater):
        def update_core(self):
            optimizer = self.get_optimizer("main")
            loss = optimizer.target(*self.converter(self.get_iterator("main").next()))
            optimizer.target.cleargrads()
            loss.backward()
            loss.unchain_backward()
            optimizer.update()

    def train(resume=None, batch_size=4):
        np.random.seed(0)
        model = chainer.links.Classifier(chainer.links.LSTM(2, 2))
        iterator = chainer.iterators.SerialIterator(make_loader().dataset, batch_size)
        updater = Updater(iterator, chainer.optimizers.SGD(1).setup(model))
        trainer = chainer.training.Trainer(updater, (2, "epoch"), out=str(tmp_path))
        trainer.extend(chainer.training.extensions.snapshot())
        if resume:
            chainer.serializers.load_npz(resume, trainer)
        trainer.run()
        return [parameter.array.tobytes() for parameter in model.params()]

    uninterrupted, path = train(), tmp_path / "snapshot_iter_3"
    assert train(path) == uninterrupted != train(path, batch_size=6)
    assert summarize_snapshot(path).exact


@pytest.mark.parametrize(("iteration", "warns"), [(3, True), (9, False)])
def test_resume_warns_if_best_model_is_newer_than_snapshot(tmp_path, caplog, iteration, warns):
    def train(resume=None):
        extensions, optimizer = chainer.training.extensions, make_optimizer()
        updater = chainer.training.StandardUpdater(make_loader(), optimizer)
        trainer = chainer.training.Trainer(updater, (3, "epoch"), out=str(tmp_path))
        trainer.extend(extensions.LogReport())
        best = extensions.snapshot_object(optimizer.target, "model.acc.best")
        trainer.extend(best, trigger=(1, "epoch"))
        trainer.extend(extensions.snapshot(), trigger=(1, "epoch"))
        if resume:
            chainer.serializers.load_npz(resume, trainer)
        trainer.run()

    train()
    train(tmp_path / f"snapshot_iter_{iteration}")
    assert ("model.acc.best is newer than the snapshot" in caplog.text) == warns


def test_resume_rejects_model_of_other_size_without_modifying_it(tmp_path):
    train_with_decay(tmp_path)
    model = chainer.links.Classifier(chainer.Sequential(*[chainer.links.Linear(2, 4)] * 2))
    updater = chainer.training.StandardUpdater(
        make_loader(), chainer.optimizers.Adam().setup(model)
    )
    before = [parameter.array.tobytes() for parameter in model.params()]
    with pytest.raises(ValueError, match="snapshot_iter_4: it is another model's snapshot: main/"):
        chainer.serializers.load_npz(
            tmp_path / "snapshot_iter_4", chainer.training.Trainer(updater)
        )
    assert [parameter.array.tobytes() for parameter in model.params()] == before
    assert updater.epoch_detail == 0


def test_trainer_subclass_saves_and_loads_its_own_state(tmp_path):
    class CountingTrainer(chainer.training.Trainer):
        count = load_count = 0

        def serialize(self, serializer):
            super().serialize(serializer)
            self.count = serializer("count", self.count)
            self.load_count += hasattr(serializer, "load")

    def make_instance():
        return CountingTrainer(make_trainer(tmp_path).updater, (1, "epoch"), out=str(tmp_path))

    trainer, from_torch, from_npz = make_instance(), make_instance(), make_instance()
    trainer.count = 7
    trainer.extend(torch_snapshot(filename="torch"))
    trainer.extend(chainer.training.extensions.snapshot(filename="npz"))
    trainer.run()
    torch_resume(tmp_path / "torch", from_torch)
    chainer.serializers.load_npz(tmp_path / "npz", from_npz)
    assert [(resumed.count, resumed.load_count) for resumed in (from_torch, from_npz)] == [
        (7, 1)
    ] * 2


def test_mock_updater_trains_and_is_saved(tmp_path):
    updater = mock.Mock(iteration=0, epoch_detail=0, **{"get_all_optimizers.return_value": {}})
    updater.update = lambda: setattr(updater, "iteration", updater.iteration + 1)
    trainer = chainer.training.Trainer(updater, (2, "iteration"), out=str(tmp_path))
    trainer.extend(chainer.training.extensions.snapshot(), trigger=(2, "iteration"))
    trainer.run()
    assert [path.name for path in tmp_path.iterdir()] == ["snapshot_iter_2"]


def test_snapshot_extension_accepts_duck_typed_trainer(tmp_path):
    trainer = types.SimpleNamespace(out=str(tmp_path), serialize=lambda s: s("step", 3))
    chainer.training.extensions.snapshot(filename="a")(trainer)
    assert load_snapshot(tmp_path / "a") == {"step": 3}


def test_best_value_trigger_skips_unreported_value(caplog):
    trigger, fired = chainer.training.triggers.MinValueTrigger("loss", (1, "iteration")), []
    for iteration, observation in enumerate([{}, {"loss": 2}, {}, {"loss": 1}], 1):
        updater = types.SimpleNamespace(iteration=iteration)
        fired.append(trigger(types.SimpleNamespace(updater=updater, observation=observation)))
    assert fired == [False, True, False, True]
    assert caplog.messages == ["loss has not been reported yet, so it cannot be compared."]
