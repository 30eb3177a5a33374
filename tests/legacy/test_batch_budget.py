"""A recipe gets ESPnet's batches by default, and a resumed run keeps those that it began with."""

import itertools
import json
import os
import shutil
import tarfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import pytest

import chainer_compat
from tests.legacy import budget_recipe
from tests.legacy.budget_recipe import EQUAL_COUNT_BINS, TRAINING_COUNT_BINS, VALIDATION_COUNT_BINS
from tests.legacy.isolation import run_in_fork


def preload_modules():
    import torch

    for name in [name for name in os.environ if name.startswith("CHAINER_COMPAT_")]:
        del os.environ[name]
    chainer_compat.enable()
    import chainer.training  # noqa: F401
    import espnet.asr.asr_utils
    import espnet.utils.dataset
    import espnet.utils.training.batchfy  # noqa: F401

    torch.optim.SGD([torch.zeros(1)])


@pytest.fixture(scope="module")
def call_in_fork():
    with ProcessPoolExecutor(1, get_context("spawn"), preload_modules) as pool:
        yield lambda *args, **kwargs: pool.submit(run_in_fork, partial(*args, **kwargs)).result()


@pytest.fixture(scope="module")
def train(call_in_fork):
    return partial(call_in_fork, budget_recipe.train)


@pytest.fixture(scope="module")
def released_runs(tmp_path_factory):
    """Output directories of the releases with format versions 1 and 2, and their batches' ids."""
    directory = tmp_path_factory.mktemp("released")
    with tarfile.open(Path(__file__).with_name("budget_snapshots.tar.xz")) as archive:
        archive.extractall(directory, filter="data")
    return directory


def compare_with_espnet(corpora):
    import runpy

    from espnet.utils.training import batchfy

    original = runpy.run_path(batchfy.__file__)["make_batchset"]
    assert original.__code__ is not batchfy.make_batchset.__code__
    tasks = {"asr": {}, "tts": {"swap_io": True}, "mt": {"mt": True, "iaxis": 1}}
    budgets = [{"batch_bins": 250}, {"batch_bins": 1500}, {"batch_frames_inout": 90}]
    budgets.append({"batch_frames_inout": 110, "min_batch_size": 3})  # Drops the first batches.
    for task, budget, is_ascending in itertools.product(tasks, budgets, (False, True)):
        data = json.loads((corpora / f"{task}_train.json").read_text())["utts"]
        options = {**tasks[task], **budget, "shortest_first": is_ascending}
        assert batchfy.make_batchset(data, **options) == original(data, **options), options


def test_recipe_gets_espnet_batches_by_default(call_in_fork, corpora):
    call_in_fork(compare_with_espnet, corpora)


@pytest.mark.parametrize("has_arguments", [True, False])
@pytest.mark.parametrize("name", ["snapshot.iter.2", "snapshot.ep.1"])
@pytest.mark.parametrize("bins", [TRAINING_COUNT_BINS, VALIDATION_COUNT_BINS, EQUAL_COUNT_BINS])
@pytest.mark.parametrize("budget", ["capped", "legacy"])
@pytest.mark.parametrize("version", [1, 2])
def test_resume_keeps_batches_of_released_run(
    train, released_runs, tmp_path, version, budget, bins, name, has_arguments
):
    run = released_runs / f"v{version}-{bins}-{budget}"
    # Such a snapshot stores nothing that depends on the budget, so it needs the flag.
    is_ambiguous = (version, budget, bins, name) == (2, "legacy", EQUAL_COUNT_BINS, "snapshot.ep.1")
    options = {"legacy_budget": True} if is_ambiguous else {}
    first = train(tmp_path, bins, 2, str(run / name), has_arguments, **options)
    second = train(tmp_path, bins, 3, str(tmp_path / "snapshot.ep.2"), has_arguments)
    training, validation = json.loads((run / "batches.json").read_text())
    is_mid_epoch = "iter" in name
    assert first[0] + second[0] == training[2 if is_mid_epoch else len(training) // 3 :]
    assert first[1] + second[1] == validation[0 if is_mid_epoch else len(validation) // 3 :]


@pytest.mark.parametrize("has_arguments", [True, False])
@pytest.mark.parametrize("run", ["v1-150-capped", "v2-150-capped", "v2-150-legacy"])
def test_auto_resume_keeps_batches_of_released_run(
    train, released_runs, tmp_path, run, has_arguments
):
    shutil.copy(released_runs / run / "snapshot.iter.2", tmp_path)
    results = [
        train(tmp_path, TRAINING_COUNT_BINS, epochs, None, has_arguments, auto_resume=True)
        for epochs in (2, 3)
    ]
    training, validation = json.loads((released_runs / run / "batches.json").read_text())
    assert results[0][0] + results[1][0] == training[2:]
    assert results[0][1] + results[1][1] == validation


def test_auto_resume_rejects_flag_that_changes_batches(train, tmp_path):
    train(tmp_path, EQUAL_COUNT_BINS, 1, auto_resume=True)
    with pytest.raises(ValueError, match="made with --legacy-budget, not --no-legacy-budget"):
        train(tmp_path, EQUAL_COUNT_BINS, 2, auto_resume=True, legacy_budget=False)


def test_explicit_flag_overrides_snapshot_budget(train, released_runs, tmp_path):
    snapshot = str(released_runs / "v2-150-capped/snapshot.ep.1")
    training, _ = train(tmp_path, TRAINING_COUNT_BINS, 2, snapshot, legacy_budget=True)
    expected, _ = json.loads((released_runs / "v2-150-legacy/batches.json").read_text())
    assert sorted(training) == sorted(expected[: len(expected) // 3])


def test_copied_batches_keep_budget_or_raise(train, released_runs, tmp_path):
    run = released_runs / "v2-150-capped"
    arguments = tmp_path, TRAINING_COUNT_BINS, 3, str(run / "snapshot.ep.1")
    with pytest.raises(ValueError, match="made with --no-legacy-budget; pass that flag"):
        train(*arguments, has_arguments=False, copies_batches=True)
    expected, _ = json.loads((run / "batches.json").read_text())
    assert train(*arguments, copies_batches=True)[0] == expected[len(expected) // 3 :]
