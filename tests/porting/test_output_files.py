"""The files that `save_loop` writes beside a snapshot, and the backups of replaced ones."""

import errno
import json
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from chainer_compat import ChainerDataLoader
from chainer_compat.porting import TrainingLog, resume_loop, save_loop
from chainer_compat.training.resume.summary import summarize_snapshot

ACCURACY = "validation/main/acc"


def run_job(directory, accuracies, snapshot=None):
    """Train an epoch for each accuracy, and store that accuracy as the model's bias."""
    model, loader = torch.nn.Linear(1, 1), ChainerDataLoader([0])
    optimizer, log = torch.optim.SGD(model.parameters()), TrainingLog(model)
    if snapshot:
        resume_loop(snapshot, model, optimizer, loader, log=log)
    for accuracy in accuracies:
        loader.next()
        torch.nn.init.constant_(model.bias, accuracy)
        log.add_entry(loader.epoch, loader.epoch, {ACCURACY: accuracy})
        for name in (f"snapshot.ep.{loader.epoch}", "latest.snapshot"):
            save_loop(directory / name, model, optimizer, loader, loader.epoch, log=log)


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.is_file()}


def read_best_accuracy(directory):
    return torch.load(directory / "model.acc.best")["bias"].item()


def read_accuracies(directory):
    return [entry[ACCURACY] for entry in json.loads((directory / "log").read_text())]


@settings(max_examples=10, deadline=None)
@given(st.lists(st.lists(st.integers(0, 5), min_size=1, max_size=3), min_size=1, max_size=3))
def test_consecutive_jobs_keep_log_and_best_model_without_backups(tmp_path_factory, jobs):
    directory, expected = tmp_path_factory.mktemp("results"), []
    for accuracies in jobs:
        run_job(directory, accuracies, directory / "latest.snapshot" if expected else None)
        expected += accuracies
    assert (read_accuracies(directory), read_best_accuracy(directory)) == (expected, max(expected))
    assert summarize_snapshot(directory / "latest.snapshot").best_values == {
        ACCURACY: max(expected)
    }
    assert list(directory.glob("replaced.*")) == []
    # Without --log, average_checkpoints.py orders the snapshots by modification time.
    times = [(directory / f"snapshot.ep.{n + 1}").stat().st_mtime for n in range(len(expected))]
    assert times == sorted(times)


@pytest.mark.parametrize("snapshot_name", ["snapshot.ep.1", None], ids=["rollback", "restart"])
def test_files_of_abandoned_run_are_backed_up(tmp_path, snapshot_name):
    (tmp_path / "model.json").write_text("{}")
    run_job(tmp_path, [3, 5, 4])
    before = read_files(tmp_path)
    if snapshot_name:
        run_job(tmp_path, [], tmp_path / snapshot_name)
        assert read_files(tmp_path) == before
        run_job(tmp_path, [2], tmp_path / snapshot_name)
    else:
        run_job(tmp_path, [3, 2])
    assert (read_accuracies(tmp_path), read_best_accuracy(tmp_path)) == ([3, 2], 3)
    assert read_files(tmp_path) | read_files(tmp_path / "replaced.1") == before
    assert (tmp_path / "replaced.1" / "model.json").exists()


def test_other_directory_receives_model_config_log_and_best_model(tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    run_job(first, [5, 1])
    (first / "model.json").write_text("{}")
    before = read_files(first)
    run_job(second, [2], first / "snapshot.ep.2")
    assert (read_accuracies(second), read_best_accuracy(second)) == ([5, 1, 2], 5)
    assert ((second / "model.json").read_text(), read_files(first)) == ("{}", before)


def test_failed_write_keeps_previous_snapshot(tmp_path, monkeypatch):
    run_job(tmp_path, [5])
    before = read_files(tmp_path)

    def write_partially(contents, file):
        file.write(b"partial")
        raise OSError(errno.ENOSPC, "No space left on device")

    model, loader = torch.nn.Linear(1, 1), ChainerDataLoader([0])
    monkeypatch.setattr(torch, "save", write_partially)
    with pytest.raises(OSError, match="No space left"):
        save_loop(tmp_path / "snapshot.ep.1", model, torch.optim.SGD(model.parameters()), loader, 0)
    assert read_files(tmp_path) == before


def test_best_index_is_first_best_score_that_is_not_nan():
    log = TrainingLog(torch.nn.Linear(1, 1))
    for epoch, score in enumerate([math.nan, 2, 1, 2, 1], start=1):
        log.add_entry(epoch, epoch, {ACCURACY: score, "validation/main/loss": score})
    assert (log.get_best_index(ACCURACY), log.get_best_index("validation/main/loss")) == (1, 2)
