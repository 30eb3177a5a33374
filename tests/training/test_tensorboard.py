"""A resumed run's TensorBoard equals an uninterrupted run's in TensorBoard's event reader."""

import importlib
import itertools
import shutil
import signal

import numpy as np
import pytest
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

from chainer_compat import torch_resume
from tests.training.recipe import add_extensions, chainer, extract_espnet_run, make_trainer


class Crash(Exception):
    pass


class AttentionReporter:
    def log_attentions(self, writer, step):
        writer.add_image("attention", np.full((3, 2, 2), step, np.uint8), step)


@pytest.fixture(params=["tensorboardX", "torch.utils.tensorboard"])
def train(request):
    from espnet.utils.training.tensorboard_logger import TensorboardLogger

    # tensorboardX would give two runs within one second the same file name.
    run_numbers = itertools.count(10)

    def train(directory, resume=None, epochs=3, action=None, pass_index=None, **options):
        trainer = make_trainer(directory, epochs, **options)
        pass_indices = itertools.count(1)
        trainer.updater.model.register_forward_hook(
            lambda *_: action() if next(pass_indices) == pass_index else None
        )
        if resume:
            torch_resume(directory / resume, trainer)
        writer = importlib.import_module(request.param).SummaryWriter(
            str(directory / "tensorboard"), filename_suffix=f".{next(run_numbers)}"
        )
        add_extensions(trainer)
        logger = TensorboardLogger(writer, AttentionReporter())
        trainer.extend(logger, trigger=(1, "iteration"))
        # ESPnet's evaluator calls the logger too. With accumulation, that repeats a step.
        priority = chainer.training.PRIORITY_WRITER
        trainer.extend(lambda _: logger(trainer), trigger=(1, "epoch"), priority=priority)
        try:
            trainer.run(show_loop_exception_msg=False)
        finally:
            writer.close()

    return train


def read_dashboard(directory):
    reader = EventAccumulator(str(directory / "tensorboard"), size_guidance={"tensors": 0}).Reload()
    return {
        tag: [(event.step, event.tensor_proto.SerializeToString()) for event in events]
        for tag in reader.Tags()["tensors"]
        if (events := reader.Tensors(tag))
    }


def read_event_files(directory):
    return {path: path.read_bytes() for path in (directory / "tensorboard").iterdir()}


def raise_crash():
    raise Crash


def send_sigterm():
    signal.raise_signal(signal.SIGTERM)


@pytest.mark.parametrize("snapshot", ["snapshot.ep.1", "snapshot.iter.2", "snapshot.iter.5"])
def test_resume_from_earlier_snapshot_repeats_no_event(train, tmp_path, snapshot):
    train(tmp_path)
    expected, files = read_dashboard(tmp_path), read_event_files(tmp_path)
    assert [step for step, _ in expected["attention"]] == [2, 5, 7]
    train(tmp_path, snapshot)
    assert read_dashboard(tmp_path) == expected
    assert files.items() < read_event_files(tmp_path).items()


def test_resume_from_abandoned_branch_restores_its_events(train, tmp_path):
    train(tmp_path / "uninterrupted", epochs=4)
    directory = tmp_path / "resumed"
    train(directory)
    train(directory, "snapshot.ep.1", epochs=2, accum_grad=1)
    train(directory, "snapshot.ep.3", epochs=4)
    assert read_dashboard(directory) == read_dashboard(tmp_path / "uninterrupted")


def test_failure_in_first_step_purges_nothing(train, tmp_path):
    train(tmp_path)
    expected = read_dashboard(tmp_path)
    with pytest.raises(Crash):
        train(tmp_path, "snapshot.ep.1", action=raise_crash, pass_index=1)
    assert read_dashboard(tmp_path) == expected


@pytest.mark.parametrize(("action", "pass_index"), [(send_sigterm, 6), (raise_crash, 13)])
def test_auto_resume_repeats_no_event(train, tmp_path, monkeypatch, action, pass_index):
    train(tmp_path / "uninterrupted")
    monkeypatch.setenv("CHAINER_COMPAT_AUTO_RESUME", "1")
    with pytest.raises((Crash, SystemExit)):
        train(tmp_path / "stopped", action=action, pass_index=pass_index)
    train(tmp_path / "stopped")
    assert read_dashboard(tmp_path / "stopped") == read_dashboard(tmp_path / "uninterrupted")


def test_restart_before_first_snapshot_repeats_no_event(train, tmp_path, monkeypatch):
    monkeypatch.setenv("CHAINER_COMPAT_AUTO_RESUME", "1")
    train(tmp_path)
    expected = read_dashboard(tmp_path)
    for path in tmp_path.iterdir():
        if path.name not in ("log", "tensorboard"):
            path.unlink()
    train(tmp_path)
    assert read_dashboard(tmp_path) == expected


def test_kill_loses_no_event_that_precedes_snapshot(train, tmp_path):
    def copy_state_on_disk():
        shutil.copytree(tmp_path / "uninterrupted", tmp_path / "killed")

    train(tmp_path / "uninterrupted", action=copy_state_on_disk, pass_index=8)
    for path in read_event_files(tmp_path / "killed"):
        with path.open("ab") as file:
            file.write(b"\x40\0\0")  # A record that the kill has truncated.
    train(tmp_path / "killed", "snapshot.ep.1")
    assert read_dashboard(tmp_path / "killed") == read_dashboard(tmp_path / "uninterrupted")


def test_resume_from_espnet_snapshot_logs_attention_once_per_epoch(train, tmp_path):
    directory = extract_espnet_run("toy", tmp_path)
    for _ in range(2):
        train(directory, "snapshot.ep.1", accum_grad=1)
        dashboard = read_dashboard(directory)
        assert [step for step, _ in dashboard["attention"]] == [10, 15]
        assert dashboard["main/loss"][0][0] == 6
