"""Scores carry over only to a run that is validated on the same data."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import TensorDataset

from chainer_compat import torch_resume
from chainer_compat.training.state import dataset_identity
from tests.training.recipe import (
    LOSS,
    add_extensions,
    chainer,
    collect_results,
    make_trainer,
    read_log,
    train,
)

OTHER_INDICES = (200, 201)


@pytest.fixture(scope="module")
def early_stopped_run(tmp_path_factory):
    """The last snapshot of a run that stopped early, and its epoch."""
    directory = tmp_path_factory.mktemp("stopped")
    epoch = train(directory, epochs=30, patience=2).updater.epoch
    assert epoch < 28
    return directory / f"snapshot.ep.{epoch}", epoch


@pytest.mark.parametrize("extensions_come_first", [False, True])
def test_first_epoch_on_new_validation_data_is_best(
    early_stopped_run, tmp_path, caplog, extensions_come_first
):
    path, epoch = early_stopped_run
    trainer = make_trainer(tmp_path, epoch + 1)
    caplog.clear()  # The first optimizer of a process writes the startup log.
    steps = [
        lambda: torch_resume(path, trainer),
        lambda: add_extensions(trainer, patience=1, valid=OTHER_INDICES),
    ]
    for step in reversed(steps) if extensions_come_first else steps:
        step()
    eps = trainer.updater.get_optimizer("main").param_groups[0]["eps"]
    trainer.run()
    result = collect_results(trainer)
    assert result["end"] == epoch + 1
    assert result["best"] == result["worst"] == result["weights"]
    assert trainer.updater.get_optimizer("main").param_groups[0]["eps"] == eps
    assert caplog.messages == [
        "The validation data is not the snapshot's, so best values, patience and best models "
        "are reset."
    ]


def test_log_renames_scores_from_earlier_validation_data(uninterrupted_run, tmp_path):
    train(tmp_path, f"{uninterrupted_run.out}/snapshot.ep.4", accum_grad=1, valid=OTHER_INDICES)
    assert [entry["epoch"] for entry in read_log(tmp_path) if LOSS in entry] == [5, 6]
    earlier = [entry.get(f"earlier/{LOSS}") for entry in read_log(tmp_path)[:5]]
    assert (
        earlier == [entry.get(LOSS) for entry in read_log(uninterrupted_run.out)[:5]] != [None] * 5
    )


def test_resume_with_new_data_backs_up_best_model_in_same_directory(early_stopped_run, tmp_path):
    path, epoch = early_stopped_run
    directory = shutil.copytree(path.parent, tmp_path / "out")
    train(directory, directory / path.name, epochs=epoch + 1, valid=OTHER_INDICES)
    best, backup, old = (
        f / "model.loss.best" for f in (directory, directory / "replaced.1", path.parent)
    )
    assert best.read_bytes() != backup.read_bytes() == old.read_bytes()


@pytest.mark.parametrize(
    ("change", "extra_epochs"),
    [({}, 0), ({"patience": 3}, 1), ({"batches": 6}, 1), ({"valid": OTHER_INDICES}, 1)],
)
def test_early_stopped_run_continues_only_if_patience_or_data_changes(
    early_stopped_run, tmp_path, change, extra_epochs
):
    path, epoch = early_stopped_run
    resumed = train(tmp_path, path, epochs=epoch + 1, **{"patience": 2, **change})
    assert resumed.updater.epoch == epoch + extra_epochs


def test_version_1_detects_new_validation_data_from_loader_state(tmp_path, caplog):
    path = Path(__file__).with_name("snapshot_v1.pt")
    result = collect_results(train(tmp_path, path, epochs=4, valid=(200, 201, 202)))
    assert result["best"] == result["worst"] == result["weights"]
    assert " reset" in caplog.text


def compare_datasets(*datasets):
    iterators = (chainer.iterators.SerialIterator(each, 1, shuffle=False) for each in datasets)
    return dataset_identity.is_same_data(
        *(dataset_identity.identify_datasets({"main": iterator}) for iterator in iterators)
    )


@pytest.mark.parametrize(
    "make_dataset",
    [
        np.array,
        list,
        lambda rows: TensorDataset(torch.tensor(rows)),
        lambda rows: chainer.datasets.TupleDataset(rows),
    ],
)
@given(rows=st.lists(st.integers(0, 99), min_size=1, max_size=5))
def test_dataset_without_utterance_ids_is_identified_by_values(make_dataset, rows):
    assert compare_datasets(make_dataset(rows), make_dataset(list(rows))) is True
    assert compare_datasets(make_dataset(rows), make_dataset([rows[0] + 1, *rows[1:]])) is False


def test_comparison_is_inconclusive_when_only_paths_differ():
    assert compare_datasets(["a/1.wav"], ["a/1.wav"]) is True
    assert compare_datasets(["a/1.wav"], ["b/1.wav"]) is None
    assert compare_datasets(["a/1.wav"], ["a/1.wav", "a/2.wav"]) is False
