"""Snapshots and best models are written during the next steps, and readers find them complete."""

import errno
import glob
import importlib.util
import multiprocessing
import os
import random
import shutil
import signal
import subprocess
import threading
import time
from pathlib import Path

import pytest
import torch

import chainer_compat
from chainer_compat import torch_snapshot
from chainer_compat.training import snapshot_object
from chainer_compat.training.output.staging import StagingArea
from chainer_compat.training.resume.summary import summarize_snapshot
from tests.training.recipe import add_extensions, chainer, collect_results, make_trainer, to_bytes

FILENAMES = ["model.loss.best", "model.acc.best", "snapshot.ep.1"]
READERS = {
    "open": lambda path: torch.load(path)["model"],
    "exists": os.path.exists,
    "pathlib": Path.is_file,
    "access": lambda path: os.access(path, os.R_OK),
    "glob": lambda path: glob.glob(f"{path.parent}/snapshot*"),
    "shutil": lambda path: shutil.copy2(path, path.with_name("copy"), follow_symlinks=False),
    "symlink": lambda path: path.with_name("link").read_bytes(),
    "subprocess": lambda path: subprocess.run(["test", "-s", path]).returncode == 0,
}


@pytest.fixture
def call_before_rename(monkeypatch):
    """Return a function that registers `callback(path)` for each file that a thread writes."""

    def register_callback(callback):
        def replace(source, path, replace=Path.replace):
            if threading.current_thread() is not threading.main_thread():
                callback(path)
            return replace(source, path)

        monkeypatch.setattr(Path, "replace", replace)

    return register_callback


def make_saving_trainer(directory, before_update=lambda trainer: None, epochs=2):
    trainer = make_trainer(directory, epochs, accum_grad=1, batches=3)
    model, update = trainer.updater.model, trainer.updater.update
    model.register_buffer("large", torch.zeros(2**15))

    def run_step():
        model.large += 1
        before_update(trainer)
        update()

    trainer.updater.update = run_step
    for name in FILENAMES[:2]:
        trainer.extend(snapshot_object(model, name), trigger=(3, "iteration"))
    trainer.extend(torch_snapshot())
    return trainer


@pytest.mark.parametrize("log_priority", [100, -200])
def test_files_are_written_once_from_one_copy_while_training_continues(
    tmp_path, call_before_rename, monkeypatch, log_priority
):
    def unblock_writer(trainer):
        if trainer.updater.iteration == 5:
            has_trained.set()

    def allocate_storage(area, byte_count, allocate=StagingArea._allocate_storage):
        sizes.append(byte_count)
        return allocate(area, byte_count)

    has_trained, written, sizes = threading.Event(), [], []
    call_before_rename(lambda path: has_trained.wait(20) and written.append(path.name))
    monkeypatch.setattr(StagingArea, "_allocate_storage", allocate_storage)
    trainer, stat = make_saving_trainer(tmp_path, unblock_writer), os.stat
    trainer.extend(chainer.training.extensions.LogReport(), priority=log_priority)
    trainer.extend(lambda _: None, trigger=(9, "epoch"), priority=log_priority)
    trainer.run()
    assert written == [*FILENAMES, *FILENAMES[:2], "snapshot.ep.2"]
    assert sizes.count(4 * 2**15) == 2
    assert os.stat is stat
    snapshot = torch.load(tmp_path / "snapshot.ep.1")
    for weights in (snapshot["model"], snapshot["best_models"]["model.acc.best"]["weights"]):
        assert weights["large"].eq(3).all()
    assert summarize_snapshot(tmp_path / "snapshot.ep.1").exact
    assert to_bytes(torch.load(tmp_path / "model.acc.best")) == to_bytes(
        trainer.updater.model.state_dict()
    )


@pytest.mark.parametrize("reader", READERS)
def test_updater_finds_complete_snapshot(tmp_path, call_before_rename, reader):
    def read_snapshot(trainer):
        if trainer.updater.iteration == 3:
            results.append(bool(READERS[reader](tmp_path / "snapshot.ep.1")))

    results = []
    (tmp_path / "link").symlink_to("snapshot.ep.1")
    call_before_rename(lambda path: path.name == "snapshot.ep.1" and time.sleep(0.15))
    make_saving_trainer(tmp_path, read_snapshot).run()
    assert results == [True]


@pytest.mark.parametrize(
    "caller",
    ["later extension", "next iteration", "trigger", "stop trigger", "subclass", "finalize"],
)
def test_unknown_code_runs_after_writes_are_complete(tmp_path, call_before_rename, caller):
    def record_progress(*_):  # It accesses no file, like code that notifies another process.
        progress.append((trainer.updater.iteration, len(written)))
        return trainer.updater.iteration == 6

    class Report(chainer.training.extensions.LogReport):
        __call__ = record_progress

    written, progress = [], []
    call_before_rename(lambda path: time.sleep(0.03) or written.append(path))
    trainer = make_saving_trainer(tmp_path)
    if caller == "stop trigger":
        trainer.stop_trigger = record_progress
    elif caller == "trigger":
        trainer.extend(chainer.training.extensions.LogReport(), trigger=record_progress)
    elif caller == "finalize":
        extension = chainer.training.make_extension((9, "epoch"), finalizer=record_progress)
        trainer.extend(extension(lambda _: None))
    else:
        priority = -200 if caller == "later extension" else 1000
        extension = Report() if caller == "subclass" else record_progress
        trainer.extend(extension, name="reader", priority=priority)
    trainer.run()
    expected = {"later extension": (3, 3), "stop trigger": (3, 3), "finalize": (6, 6)}
    assert expected.get(caller, (4, 3)) in progress


@pytest.mark.parametrize("filename", ["model.acc.best", "snapshot.ep.1", "snapshot.ep.2"])
def test_failed_write_ends_run_with_its_cause(tmp_path, call_before_rename, filename):
    def fail_write(path):
        if path.name == filename:
            raise OSError(errno.ENOSPC, "No space left on device")

    finalized = []
    call_before_rename(fail_write)
    trainer = make_saving_trainer(tmp_path)
    extension = chainer.training.make_extension((9, "epoch"), finalizer=lambda: finalized.append(1))
    trainer.extend(extension(lambda _: None))
    with pytest.raises(OSError, match=f"could not write .*{filename}: No space") as caught:
        trainer.run(show_loop_exception_msg=False)
    assert caught.value.errno == errno.ENOSPC and finalized == [1]
    earlier = [*FILENAMES, "snapshot.ep.2"]
    assert set(os.listdir(tmp_path)) == set(earlier[: earlier.index(filename)])


@pytest.mark.parametrize("error", [KeyboardInterrupt, SystemExit, ZeroDivisionError])
def test_exception_leaves_run_after_writes_are_complete(tmp_path, call_before_rename, error):
    def raise_error(trainer):
        if trainer.updater.iteration == 3:
            raise error

    written = []
    call_before_rename(lambda path: time.sleep(0.03) or written.append(path.name))
    with pytest.raises(error):
        make_saving_trainer(tmp_path, raise_error).run(show_loop_exception_msg=False)
    assert written == FILENAMES


def test_fork_during_write_does_not_wait_for_writer(tmp_path, call_before_rename):
    def fork_reader(trainer):
        if trainer.updater.iteration == 3:
            process = multiprocessing.get_context("fork").Process(
                target=os.listdir, args=[tmp_path]
            )
            process.start()
            process.join(20)
            exit_codes.append(process.exitcode)
            process.kill()
            has_forked.set()

    has_forked, exit_codes = threading.Event(), []
    call_before_rename(lambda path: has_forked.wait(30))
    make_saving_trainer(tmp_path, fork_reader).run()
    assert exit_codes == [0]


def test_import_that_lists_output_directory_does_not_wait(
    tmp_path, call_before_rename, monkeypatch
):
    def find_module(trainer):
        if trainer.updater.iteration == 3:
            importlib.invalidate_caches()
            assert importlib.util.find_spec("missing_module") is None
            has_searched.set()

    has_searched, results = threading.Event(), []
    monkeypatch.syspath_prepend(tmp_path)
    call_before_rename(lambda path: results.append(has_searched.wait(10)))
    make_saving_trainer(tmp_path, find_module).run()
    assert all(results)


def test_files_are_written_in_foreground_when_staging_fails(tmp_path, monkeypatch):
    def fail_copy(area, value):
        raise MemoryError

    monkeypatch.setattr(StagingArea, "copy_value", fail_copy)
    make_saving_trainer(tmp_path).run()
    assert torch.load(tmp_path / "snapshot.ep.1")["model"]["large"].eq(3).all()


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
@pytest.mark.parametrize("write_index", [1, 3, 4])
def test_signal_during_write_resumes_exactly(tmp_path, call_before_rename, number, write_index):
    def train(directory, is_stopped=False):
        torch.set_num_threads(1)  # OpenMP hangs after a fork, if the parent has used its threads.

        def send_signal(path):
            if next(indices) == write_index:
                os.kill(os.getpid(), number)
                time.sleep(0.1)

        indices = iter(range(100))
        call_before_rename(send_signal if is_stopped else lambda path: None)
        chainer_compat.enable(auto_resume=True)
        trainer = add_extensions(make_trainer(directory, 4), exclude=["iteration snapshots"])
        trainer.run(show_loop_exception_msg=False)
        torch.save(collect_results(trainer), directory / "results")

    def run_process(*args):
        (process := multiprocessing.get_context("fork").Process(target=train, args=args)).start()
        process.join(120)
        process.kill()
        return process.exitcode

    expected, stopped = tmp_path / "expected", tmp_path / "stopped"
    assert run_process(stopped, True) == (-number if number == signal.SIGKILL else 128 + number)
    assert number == signal.SIGKILL or not list(stopped.glob(".partial*"))
    assert run_process(stopped) == run_process(expected) == 0
    assert torch.load(stopped / "results") == torch.load(expected / "results")


@pytest.mark.parametrize("seed", range(5))
def test_staged_copy_is_saved_as_its_source_was(tmp_path, seed):
    rng, area = random.Random(seed), StagingArea()
    for _ in range(3):
        dtype = rng.choice([torch.float32, torch.bfloat16, torch.int64, torch.complex64])
        base = torch.randint(9, (rng.choice([2, 200]), 200)).to(dtype)
        views = [base, base.t(), base[1:, ::3], base[1, 1], base[:0], base.conj()]
        state = torch.nn.BatchNorm1d(2).state_dict(keep_vars=True)
        contents = {"views": views, "state": state, "other": (torch.eye(3).to_sparse(), [seed])}
        torch.save(contents, tmp_path / "expected")
        area.recycle_buffers()
        staged = area.copy_value(contents)
        base += 1
        state["running_mean"] += 1
        contents["other"][1].clear()
        torch.save(staged, tmp_path / "actual")
        actual, expected = (torch.load(tmp_path / name) for name in ("actual", "expected"))
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
        assert actual["state"]._metadata == state._metadata
        assert type(actual["state"]["weight"]) is torch.nn.Parameter
        assert actual["views"][1].is_set_to(actual["views"][0].t())


def test_staged_storage_is_saved_under_device_of_its_source(tmp_path):
    staged, locations = StagingArea().copy_value(torch.ones(2**15)), []
    staged.untyped_storage()._chainer_compat_device = "cuda:1"
    torch.save(staged, tmp_path / "weights")
    torch.load(tmp_path / "weights", lambda storage, device: locations.append(device) or storage)
    assert locations == ["cuda:1"]
