"""This package's classes in a real SpeechBrain `Brain`, in a subprocess since it patches torch."""

import contextlib
import copy
import multiprocessing
import pickle
import sys
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import pytest
import torch

from chainer_compat import samplers

DATA = {f"utt{n}": {"samples": n + 1, "duration": 0.1 * (n + 1)} for n in range(8)}


def import_speechbrain():
    for unused in ("hyperpyyaml", "torchaudio"):
        sys.modules.setdefault(unused, mock.MagicMock(__version__="2.9.0", __spec__=mock.Mock()))
    import speechbrain

    speechbrain.utils.seed_everything(1234, verbose=False)
    return speechbrain


@pytest.fixture(scope="module")
def run_in_subprocess():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield lambda function, *args: pool.submit(function, *args).result()


def make_dataset(implementation):
    sb = import_speechbrain()

    @sb.utils.data_pipeline.takes("samples")
    @sb.utils.data_pipeline.provides("wav", "noisy")
    def read_audio(samples):
        yield torch.ones(samples)
        yield torch.rand(samples)

    cls = (samplers if implementation == "replacement" else sb.dataio.dataset).DynamicItemDataset
    dataset = cls(copy.deepcopy(DATA))  # SpeechBrain's sorting writes into the entries.
    sb.dataio.dataset.add_dynamic_item([dataset], read_audio)
    sb.dataio.dataset.set_output_keys([dataset], ["id", "wav", "noisy"])
    return dataset


def fit_brain(data, directory=None, stop=None, **loader_kwargs):
    sb, batches = import_speechbrain(), []

    class Brain(sb.Brain):
        def compute_forward(self, batch, stage):
            if len(batches) == stop:
                raise InterruptedError
            batch = batch.to(self.device)
            batches.append((batch.id, batch.wav.lengths.tolist(), batch.noisy.data.tolist()))
            return self.modules.model(batch.noisy.data[:, :1])

        def compute_objectives(self, predictions, batch, stage):
            return predictions.sum()

    epochs = sb.utils.epoch_loop.EpochCounter(3)
    brain = Brain(
        {"model": torch.nn.Linear(1, 1)},
        torch.optim.SGD,
        run_opts={"device": "cpu", "noprogressbar": True, "ckpt_interval_steps": 1},
        checkpointer=directory and sb.utils.checkpoints.Checkpointer(directory, {"epochs": epochs}),
    )
    try:
        brain.fit(epochs, data, train_loader_kwargs=loader_kwargs)
    except InterruptedError:
        assert stop is not None
    return batches


def patch_speechbrain(*names):
    """Replace SpeechBrain's definitions of `names` with this package's."""
    sb = import_speechbrain()
    modules = {"make_dataloader": sb.dataio.dataloader, "ReproducibleRandomSampler": sb.core}
    stack = contextlib.ExitStack()
    for name in names:
        stack.enter_context(mock.patch.object(modules[name], name, getattr(samplers, name)))
    return stack


def list_batches(implementation, *names):
    with patch_speechbrain(*names):
        return [
            batches[:2]
            for batches in fit_brain(make_dataset(implementation), batch_size=3, shuffle=True)
        ]


@pytest.mark.parametrize("implementation", ["replacement", "upstream"])
@pytest.mark.parametrize("names", [(), ("make_dataloader",), ("ReproducibleRandomSampler",)])
def test_brain_gets_same_batches_with_replacements(run_in_subprocess, implementation, names):
    expected = run_in_subprocess(list_batches, "upstream")
    assert len(expected) == 9
    assert run_in_subprocess(list_batches, implementation, *names) == expected


def fit_with_interruption(directory, stop):
    with patch_speechbrain("make_dataloader"):
        uninterrupted, first, second = (
            fit_brain(make_dataset("upstream"), *args, batch_size=3, shuffle=True)
            for args in ((), (directory, stop), (directory,))
        )
    return uninterrupted, first + second


@pytest.mark.parametrize("stop", [1, 3, 5])
def test_brain_resumes_loader_with_same_augmentation(run_in_subprocess, stop, tmp_path):
    uninterrupted, resumed = run_in_subprocess(fit_with_interruption, tmp_path, stop)
    assert resumed == uninterrupted


def fit_with_speechbrain_utilities(implementation):
    sb = import_speechbrain()
    dataset = make_dataset(implementation).filtered_sorted(
        key_min_value={"samples": 3}, sort_key="duration", reverse=True
    )
    sampler = sb.dataio.sampler.DynamicBatchSampler(make_dataset(implementation), 2, num_buckets=2)
    loaders = (
        samplers.make_dataloader(dataset),
        samplers.make_dataloader(make_dataset(implementation), batch_sampler=sampler),
    )
    return [[batches[:2] for batches in fit_brain(loader)] for loader in loaders]


def test_speechbrain_sorting_and_sampler_accept_dataset(run_in_subprocess):
    assert run_in_subprocess(fit_with_speechbrain_utilities, "replacement") == run_in_subprocess(
        fit_with_speechbrain_utilities, "upstream"
    )


def pickle_loader():
    import_speechbrain()
    loader = samplers.make_dataloader(
        samplers.DynamicItemDataset(DATA, output_keys=["id"]), batch_size=8
    )
    return pickle.dumps(pickle.loads(pickle.dumps(loader)))


def test_loader_created_with_speechbrain_unpickles_without_it(run_in_subprocess):
    assert [batch.id for batch in pickle.loads(run_in_subprocess(pickle_loader))] == [list(DATA)]
