"""`--auto-resume`: a restarted program continues as if it had never stopped."""

import argparse
import errno
import os
import shutil
import signal
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from chainer_compat import load_snapshot, torch_resume, torch_snapshot
from chainer_compat.training import snapshot_object
from chainer_compat.training.output import directory_lock
from chainer_compat.training.resume.summary import summarize_snapshot
from chainer_compat.training.snapshot import file_formats
from tests.training import recipe
from tests.training.recipe import add_extensions, chainer, collect_results, make_trainer

LATEST = "latest.snapshot"


class Crash(Exception):
    """Ends a run with no chance to save, as SIGKILL does."""


@pytest.fixture(autouse=True)
def enable_auto_resume(uninterrupted_run, monkeypatch):
    monkeypatch.setenv("CHAINER_COMPAT_AUTO_RESUME", "1")


def send_sigterm(model=None):
    signal.raise_signal(signal.SIGTERM)


def raise_crash(model=None):
    raise Crash


def run_job(
    directory,
    pass_number=None,
    action=send_sigterm,
    resume=None,
    flags=None,
    epochs=6,
    batches=5,
    **options,
):
    """Call `action` in forward pass `pass_number`. Five of every seven are training passes."""
    args = argparse.Namespace(epochs=epochs, **(flags or {}))
    trainer = make_trainer(directory, args.epochs, batches=batches)
    pass_numbers = iter(range(1, 1000))
    trainer.updater.model.register_forward_hook(
        lambda m, *_: action(m) if next(pass_numbers) == pass_number else None
    )
    if resume:
        torch_resume(resume, trainer)
    add_extensions(trainer, exclude=["iteration snapshots"], **options)
    trainer.run(show_loop_exception_msg=False)
    return trainer


def run_until_stopped(directory, pass_number, status=143, **options):
    with pytest.raises(SystemExit) as stopped:
        run_job(directory, pass_number, **options)
    assert stopped.value.code == status


def list_names(directory):
    return sorted(path.name for path in directory.iterdir())


@pytest.mark.parametrize("pass_number", [3, 5, 6, 7, 8, 13, 14, 21, 40, 42])
def test_stop_in_any_forward_pass_resumes_exactly(tmp_path, uninterrupted_run, pass_number):
    run_until_stopped(tmp_path, pass_number)
    assert summarize_snapshot(tmp_path / LATEST).exact
    resumed = run_job(tmp_path)
    assert collect_results(resumed) == collect_results(uninterrupted_run)
    assert len(resumed.updater.seen) == 30 - (pass_number // 7 * 5 + min(pass_number % 7, 5))
    assert list_names(tmp_path) == [
        n for n in list_names(Path(uninterrupted_run.out)) if ".iter." not in n
    ]


def test_run_completes_when_every_job_stops_after_three_passes(tmp_path, uninterrupted_run):
    for _ in range(30):
        try:
            finished = run_job(tmp_path, 3, lambda _: signal.raise_signal(signal.SIGUSR1))
            break
        except SystemExit as stopped:
            assert stopped.code == 128 + signal.SIGUSR1
    assert collect_results(finished) == collect_results(uninterrupted_run)


def test_signal_interrupts_validation_and_discards_its_changes(tmp_path, uninterrupted_run):
    def corrupt_and_stop(model):
        model.layers[0].weight.data.zero_()  # As an evaluator that swaps in averaged weights.
        send_sigterm()
        pytest.fail("validation went on")

    run_until_stopped(tmp_path, 13, action=corrupt_and_stop)
    assert collect_results(run_job(tmp_path)) == collect_results(uninterrupted_run)


def test_snapshot_before_validation_resumes_without_auto_resume(
    tmp_path, uninterrupted_run, monkeypatch
):
    run_until_stopped(tmp_path, 13)
    monkeypatch.delenv("CHAINER_COMPAT_AUTO_RESUME")
    assert collect_results(
        run_job(tmp_path / "other", resume=tmp_path / LATEST)
    ) == collect_results(uninterrupted_run)


def test_timed_snapshots_limit_steps_lost_to_crash(tmp_path, uninterrupted_run, monkeypatch):
    monkeypatch.setenv("CHAINER_COMPAT_SNAPSHOT_EVERY", "0s")
    with pytest.raises(Crash):
        run_job(tmp_path, 11, raise_crash)
    assert [path.name for path in tmp_path.glob("snapshot*")] == ["snapshot.ep.1"]
    resumed = run_job(tmp_path)
    assert (len(resumed.updater.seen), collect_results(resumed)) == (
        22,
        collect_results(uninterrupted_run),
    )


@pytest.mark.parametrize("patience", [0, 1])
@pytest.mark.parametrize("has_final_snapshot", [True, False])
def test_finished_run_exits_without_training_or_writing(tmp_path, patience, has_final_snapshot):
    def train():
        trainer = make_trainer(tmp_path, epochs=11)
        add_extensions(
            trainer, patience=patience, exclude=["iteration snapshots", "epoch snapshots"]
        )
        period = 1 if has_final_snapshot else 100
        trainer.extend(torch_snapshot(), trigger=(period, "epoch"))
        trainer.run()
        return trainer, {path: path.stat().st_mtime_ns for path in tmp_path.iterdir()}

    (first, files), (second, second_files) = train(), train()
    assert (first.updater.epoch < 11) == bool(patience)
    assert (second.updater.seen, second_files) == ([], files)
    assert collect_results(second) == collect_results(first)


def test_corrupt_snapshots_are_skipped(tmp_path, uninterrupted_run, caplog):
    run_until_stopped(tmp_path, 17)
    os.truncate(tmp_path / LATEST, 2000)
    contents = bytearray((tmp_path / "snapshot.ep.2").read_bytes())
    weights = load_snapshot(tmp_path / "snapshot.ep.2")["model"]["layers.0.weight"]
    contents[contents.index(weights.numpy().tobytes())] ^= 1
    (tmp_path / "snapshot.ep.2").write_bytes(contents)
    assert collect_results(run_job(tmp_path)) == collect_results(uninterrupted_run)
    assert caplog.text.count("Skipping a snapshot") == 2
    assert f"Resuming from {tmp_path}/snapshot.ep.1" in caplog.text


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.mark.parametrize("remaining", ["snapshot.ep.1", "model.loss.best", "worst"])
def test_trained_files_without_resumable_snapshot_are_rejected(tmp_path, remaining):
    run_job(tmp_path, epochs=1)
    os.truncate(tmp_path / "snapshot.ep.1", 2000)
    for name in {*list_names(tmp_path)} - {remaining}:
        (tmp_path / name).unlink()
    files = read_files(tmp_path)
    with pytest.raises(ValueError, match=rf"earlier training \({remaining}\), but no snapshot"):
        run_job(tmp_path)
    assert read_files(tmp_path) == files


def test_model_saved_before_first_snapshot_does_not_block_next_job(tmp_path):
    def train(crash_iteration=None):
        trainer = make_trainer(tmp_path, epochs=1, accum_grad=1)
        trainer.extend(snapshot_object(trainer.updater.model, "model"), trigger=(2, "iteration"))
        trainer.extend(torch_snapshot())
        trainer.extend(lambda _: trainer.updater.iteration == crash_iteration and raise_crash())
        trainer.run(show_loop_exception_msg=False)
        return len(trainer.updater.seen)

    with pytest.raises(Crash):
        train(crash_iteration=3)
    assert train() == 3


@pytest.mark.parametrize("function", ["read_scalar", "read_mapped_contents"])
@pytest.mark.parametrize(
    "error", [OSError(errno.EIO, "I/O error"), OSError(errno.ESTALE, "Stale"), MemoryError()]
)
def test_read_error_fails_job_and_next_job_resumes(tmp_path, monkeypatch, function, error):
    def fail_on_newest(path, *args):
        if path.name == "snapshot.ep.2":
            raise error
        return original(path, *args)

    run_job(tmp_path, epochs=2)
    files, original = read_files(tmp_path), getattr(file_formats, function)
    with monkeypatch.context() as patch, pytest.raises(ValueError, match="submit the job again"):
        patch.setattr(file_formats, function, fail_on_newest)
        run_job(tmp_path)
    assert read_files(tmp_path) == files
    assert len(run_job(tmp_path, epochs=3).updater.seen) == 5


@pytest.mark.parametrize("kind", ["unknown format", "dangling link"])
def test_unreadable_snapshot_is_rejected_only_if_latest(tmp_path, kind):
    run_job(tmp_path, epochs=1)
    path = tmp_path / "snapshot.ep.9"
    if kind == "dangling link":
        path.symlink_to("unmounted/snapshot.ep.9")
    else:
        path.write_bytes(b"a format of the future")
    os.utime(path, (time.time() + 10,) * 2, follow_symlinks=False)
    with pytest.raises(ValueError, match=r"snapshot\.ep\.9"):
        run_job(tmp_path, epochs=2)
    os.utime(path, (0, 0), follow_symlinks=False)
    assert len(run_job(tmp_path, epochs=2).updater.seen) == 5


def test_sigusr1_followed_by_sigterm_saves_snapshot(tmp_path, uninterrupted_run):
    def preempt(model):
        signal.raise_signal(signal.SIGUSR1)
        send_sigterm()
        time.sleep(0.1)

    run_until_stopped(tmp_path, 3, status=128 + signal.SIGUSR1, action=preempt)
    resumed = run_job(tmp_path)
    assert (len(resumed.updater.seen), collect_results(resumed)) == (
        27,
        collect_results(uninterrupted_run),
    )


def test_signal_in_first_iteration_saves_despite_snapshot_before_training(tmp_path):
    trainer = make_trainer(tmp_path, accum_grad=1)
    trainer.extend(torch_snapshot(), call_before_training=True)
    trainer.extend(send_sigterm)
    with pytest.raises(SystemExit):
        trainer.run()
    assert summarize_snapshot(tmp_path / LATEST).iteration == 1


def test_job_stops_without_writing_after_lock_takeover(tmp_path):
    def take_over(model):
        (tmp_path / directory_lock.LOCK_FILENAME).unlink()
        (tmp_path / directory_lock.LOCK_FILENAME).write_text('{"host": "other-node", "pid": 1}')

    with pytest.raises(ValueError, match="has taken over"):
        run_job(tmp_path, 5, take_over)
    assert not list(tmp_path.glob("*snapshot*"))


@pytest.mark.parametrize("is_auto_resume", ["0", "1"])
def test_failure_in_first_step_leaves_directory_unchanged(tmp_path, monkeypatch, is_auto_resume):
    monkeypatch.setenv("CHAINER_COMPAT_AUTO_RESUME", is_auto_resume)
    run_job(tmp_path, epochs=3)
    files = read_files(tmp_path)
    with pytest.raises(Crash):
        run_job(tmp_path, 1, raise_crash, resume=tmp_path / "snapshot.ep.1")
    assert read_files(tmp_path) == files


def test_snapshot_with_newer_format_version_is_not_skipped(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("chainer_compat.training.snapshot.schema.FORMAT_VERSION", 99)
        run_until_stopped(tmp_path, 3)
    with pytest.raises(ValueError, match="upgrade chainer-compat"):
        run_job(tmp_path)


def test_explicit_resume_continues_from_its_own_progress_in_copied_directory(
    tmp_path, uninterrupted_run
):
    run_job(tmp_path / "a", flags={"rate": 1})
    run_until_stopped(tmp_path / "a", 10, resume=tmp_path / "a/snapshot.ep.2", flags={"rate": 2})
    directory = shutil.copytree(tmp_path / "a", tmp_path / "b", copy_function=shutil.copy)
    (directory / "snapshot.ep.6").touch()
    resumed = run_job(directory, resume=directory / "snapshot.ep.2", flags={"rate": 2})
    assert (len(resumed.updater.seen), collect_results(resumed)) == (
        12,
        collect_results(uninterrupted_run),
    )
    assert (
        run_job(directory, resume=directory / "snapshot.ep.2", flags={"rate": 2}).updater.seen == []
    )


def test_explicit_resume_of_latest_snapshot_accepts_changed_flags(tmp_path, uninterrupted_run):
    run_until_stopped(tmp_path, 3, flags={"rate": 1})
    with pytest.raises(ValueError, match=f"{LATEST} is from another experiment"):
        run_job(tmp_path, flags={"rate": 2})
    changed = {"resume": tmp_path / LATEST, "flags": {"rate": 2}}
    with pytest.raises(Crash):
        run_job(tmp_path, 13, raise_crash, **changed)
    assert collect_results(run_job(tmp_path, **changed)) == collect_results(uninterrupted_run)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"flags": {"dropout_rate": 0.2}}, "--dropout-rate was 0.1 and is now 0.2"),
        ({"batches": 6}, "the training data has changed"),
        ({"valid": (100, 102)}, "the validation data has changed"),
        ({"epochs": 1}, "--epochs was 6 and is now 1"),
    ],
)
def test_changed_settings_or_data_are_rejected(tmp_path, change, message):
    baseline = {"flags": {"dropout_rate": 0.1}}
    run_until_stopped(tmp_path, 17, **baseline)
    files = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(ValueError, match=message) as error:
        run_job(tmp_path, **baseline | change)
    assert "\n" not in str(error.value)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == files


def test_config_file_is_compared_by_contents(tmp_path, uninterrupted_run):
    def make_options(name, text):
        (tmp_path / name).write_text(text)
        return {"flags": {"preprocess_conf": str(tmp_path / name)}}

    run_until_stopped(
        tmp_path / "out", 3, **make_options("a.yaml", "process: [{type: mask, F: 30}]")
    )
    with pytest.raises(ValueError, match="conf: process: 1: F was 30 and is now 27"):
        run_job(tmp_path / "out", **make_options("a.yaml", "process: [{type: mask, F: 27}]"))
    moved = make_options("b.yaml", "# Tidied.\nprocess:\n  - F: 30\n    type: mask\n")
    assert collect_results(run_job(tmp_path / "out", **moved)) == collect_results(uninterrupted_run)


def test_epochs_workers_logging_and_job_id_may_differ(tmp_path, uninterrupted_run, monkeypatch):
    def make_flags(n):
        monkeypatch.setenv("SLURM_JOB_ID", f"470{n}")
        ignored = ("n_iter_processes", "verbose", "report_interval_iters", "tensorboard_dir")
        return {"train_json": f"/scratch/470{n}/data.json", **dict.fromkeys(ignored, n)}

    run_job(tmp_path, epochs=3, flags=make_flags(1))
    assert collect_results(run_job(tmp_path, flags=make_flags(2))) == collect_results(
        uninterrupted_run
    )


def test_command_line_and_optimizer_are_compared_without_argparse(tmp_path, monkeypatch):
    def train(line, eps=1.0):
        monkeypatch.setattr(sys, "argv", line.split())
        trainer = add_extensions(make_trainer(tmp_path, epochs=1))
        trainer.updater.get_optimizer("main").param_groups[0]["eps"] = eps
        trainer.run()

    train("train.py units=8 --epochs 1")
    train("train.py --epochs=2 units=8")
    with pytest.raises(ValueError, match="units was"):
        train("train.py units=9 --epochs 1")
    with pytest.raises(ValueError, match=r"optimizer's eps was 1\.0 and is now 0\.5"):
        train("train.py units=8 --epochs 1", 0.5)


def test_second_job_in_same_directory_is_rejected(tmp_path, uninterrupted_run):
    def run_second_job(model):
        with pytest.raises(ValueError, match=f"another job is training .*process {os.getpid()}"):
            run_job(tmp_path)
        raise_crash()

    with pytest.raises(Crash):
        run_job(tmp_path, 9, run_second_job)
    assert collect_results(run_job(tmp_path)) == collect_results(uninterrupted_run)


def test_rank_raises_when_broadcast_from_rank_zero_times_out(tmp_path, monkeypatch):
    run_until_stopped(tmp_path, 3)
    # With no process group, the broadcast returns this rank's values, as after a timeout.
    monkeypatch.setattr("chainer_compat.training.rank_signals.RankChannel.is_rank_zero", False)
    with pytest.raises(ValueError, match="timed out waiting for rank 0"):
        run_job(tmp_path)


def test_previous_signal_handler_runs_after_snapshot_and_is_restored(tmp_path):
    def handle_signal(number, frame):
        seen.append((number, (tmp_path / LATEST).exists()))
        sys.exit(0)

    seen, previous_handler = [], signal.signal(signal.SIGTERM, handle_signal)
    try:
        run_until_stopped(tmp_path, 3)
    finally:
        assert signal.signal(signal.SIGTERM, previous_handler) is handle_signal
    assert seen == [(signal.SIGTERM, True)]


def test_signals_and_files_are_unchanged_without_auto_resume(tmp_path, monkeypatch):
    def check_no_effect(model):
        assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
        assert not [name for name in list_names(tmp_path) if name.startswith((".", "latest"))]

    monkeypatch.delenv("CHAINER_COMPAT_AUTO_RESUME")
    run_job(tmp_path, epochs=2)
    assert len(run_job(tmp_path, 13, check_no_effect, epochs=2).updater.seen) == 10


@pytest.mark.parametrize("pass_number", [3, 6, 13, 21])
def test_chainer_model_resumes_exactly_with_chainer_snapshots(tmp_path, pass_number):
    extensions = chainer.training.extensions

    def train(directory, pass_number=None):
        def compute_loss(y, t):
            if next(pass_numbers) == pass_number:
                send_sigterm()
            return chainer.functions.softmax_cross_entropy(chainer.functions.dropout(y), t)

        np.random.seed(0)
        pass_numbers = iter(range(1, 100))
        rows = [(x, np.int32(x[0] > 0)) for x in np.random.randn(20, 3).astype("f")]
        model = chainer.links.Classifier(chainer.links.Linear(3, 2), compute_loss)
        batches = chainer.iterators.SerialIterator(rows, 4)
        updater = chainer.training.StandardUpdater(batches, chainer.optimizers.Adam().setup(model))
        trainer = chainer.training.Trainer(updater, (4, "epoch"), str(directory))
        valid = chainer.iterators.SerialIterator(rows[:8], 4, repeat=False, shuffle=False)
        trainer.extend(extensions.Evaluator(valid, model))
        trainer.extend(extensions.LogReport())
        trainer.extend(extensions.snapshot(autoload=True), trigger=(1, "epoch"))
        trainer.run()
        return model.predictor.W.array.tobytes(), recipe.read_log(directory)

    with pytest.raises(SystemExit):
        train(tmp_path / "stopped", pass_number)
    assert train(tmp_path / "stopped") == train(tmp_path / "uninterrupted")
