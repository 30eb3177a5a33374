import importlib
import io

import numpy as np
import pytest

from chainer_compat import ChainerDataLoader
from tests.loader.samplers import SAMPLER_OPTIONS, SIZE
from tests.loader.support import get_indices, make_loader, take_batches, trace_batches
from tests.originals import load_espnet_module


@pytest.fixture(scope="module")
def chainer(enabled):
    return importlib.import_module("chainer")


def copy_through_dictionary(serializers, source, target, _):
    serializer = serializers.DictionarySerializer()
    serializer.save(source)
    serializers.NpzDeserializer(serializer.target).load(target)


def copy_through_npz(serializers, source, target, path):
    serializers.save_npz(str(path), source)
    serializers.load_npz(str(path), target)


def copy_through_lenient_npz(serializers, source, target, path):
    serializers.save_npz(str(path), source)
    serializers.load_npz(str(path), target, strict=False)


def copy_through_hdf5(serializers, source, target, path):
    serializers.save_hdf5(path, source)
    serializers.load_hdf5(path, target)


each_serializer = pytest.mark.parametrize(
    "transfer",
    [copy_through_dictionary, copy_through_npz, copy_through_lenient_npz, copy_through_hdf5],
)


@each_serializer
@pytest.mark.parametrize("order", ["shuffled", "own generator", "state_dict"])
@pytest.mark.parametrize(("stop", "prior_steps"), [(0, 2), (5, 0), (5, 1), (12, 0), (12, 7)])
def test_resume_is_exact_through_every_serializer(
    transfer, order, stop, prior_steps, chainer, tmp_path
):
    uninterrupted = make_loader(SIZE, seed=2**64 - 1, **SAMPLER_OPTIONS[order]())
    resumed = make_loader(SIZE, **SAMPLER_OPTIONS[order]())
    take_batches(uninterrupted, stop)
    take_batches(resumed, prior_steps)
    transfer(chainer.serializers, uninterrupted, resumed, tmp_path / "snapshot")
    assert trace_batches(resumed, 9) == trace_batches(uninterrupted, 9)


@each_serializer
def test_espnet_snapshot_resumes_at_saved_position(transfer, chainer, tmp_path):
    upstream = load_espnet_module("utils.dataset").ChainerDataLoader(dataset=range(10))
    loader = make_loader()
    for _ in range(18):
        upstream.next()
    take_batches(loader, 3)
    transfer(chainer.serializers, upstream, loader, tmp_path / "snapshot")
    assert (get_indices(take_batches(loader, 3)), loader.epoch) == ([8, 9, 0], 2)


@pytest.mark.parametrize("wrap", [lambda loader: loader, lambda loader: {"main": loader}])
def test_loader_works_with_upstream_updater_evaluator_and_progress_bars(
    wrap, chainer, tmp_path, capsys
):
    training, rng = chainer.training, np.random.default_rng(0)
    data = [(x, np.int32(x[0] > 0)) for x in rng.normal(size=(40, 3)).astype(np.float32)]
    train, valid = (
        ChainerDataLoader(data, batch_size=8, shuffle=shuffle, collate_fn=list, seed=0)
        for shuffle in (True, False)
    )
    model = chainer.links.Classifier(chainer.links.Linear(3, 2, initialW=0))
    optimizer = chainer.optimizers.SGD(0.5).setup(model)
    trainer = training.Trainer(
        training.StandardUpdater(wrap(train), optimizer), (3, "epoch"), out=str(tmp_path)
    )
    log = training.extensions.LogReport()
    trainer.extend(training.extensions.Evaluator(wrap(valid), model, progress_bar=True))
    trainer.extend(training.extensions.ProgressBar(update_interval=1, out=io.StringIO()))
    trainer.extend(log)
    trainer.run()

    assert [row["iteration"] for row in log.log] == [5, 10, 15]
    assert optimizer.epoch == 3
    losses = [row["validation/main/loss"] for row in log.log]
    assert losses[0] > losses[1] > losses[2]
    assert capsys.readouterr().out.count("] 100.00%") >= 3
