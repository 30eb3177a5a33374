import contextlib
import errno
import os
import resource
import shutil
import time
from pathlib import Path

import pytest
import torch

from chainer_compat import load_snapshot, torch_resume, torch_snapshot
from chainer_compat.training import snapshot_object
from chainer_compat.training.output.atomic_write import write_atomically
from tests.training.recipe import add_extensions, collect_results, make_trainer, train


@contextlib.contextmanager
def limit_file_size(size):
    """Writes past the limit fail as they do on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.fixture
def trainer(tmp_path):
    trainer = make_trainer(tmp_path, epochs=1)
    trainer.run()
    return trainer


@pytest.mark.parametrize("max_bytes", [0, 100, 2000])
@pytest.mark.parametrize("is_snapshot", [True, False])
def test_full_disk_raises_and_keeps_previous_file(trainer, tmp_path, max_bytes, is_snapshot):
    model = trainer.updater.model
    save = torch_snapshot(filename="kept") if is_snapshot else snapshot_object(model, "kept")
    save(trainer)
    before = (tmp_path / "kept").read_bytes()
    with (
        pytest.raises(OSError, match=r"could not write .*kept") as caught,
        limit_file_size(max_bytes),
    ):
        save(trainer)
    assert caught.value.errno == errno.EFBIG
    assert [path.name for path in tmp_path.iterdir()] == ["kept"]
    assert (tmp_path / "kept").read_bytes() == before


def test_temporary_file_does_not_match_snapshot_glob(trainer, tmp_path):
    def save(snapshot, path):
        torch.save(snapshot, path)
        assert not list(tmp_path.rglob("snapshot*"))

    torch_snapshot(save)(trainer)
    assert load_snapshot(tmp_path / "snapshot.ep.1")["trainer"]["updater/iteration"] == 2


def test_updater_without_model_fails_before_training(tmp_path):
    trainer = make_trainer(tmp_path)
    del trainer.updater.model
    trainer.extend(torch_snapshot())
    with pytest.raises(ValueError, match="attribute of the updater"):
        trainer.run()


def test_concurrent_writers_each_publish_complete_file(tmp_path):
    def write_with_concurrent_writer(temporary):
        with temporary.open("w") as file:
            file.write("first, ")
            file.flush()
            write_atomically(tmp_path / "a", lambda other: other.write_text("second"))
            assert (tmp_path / "a").read_text() == "second"
            file.write("complete")

    write_atomically(tmp_path / "a", write_with_concurrent_writer)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["first, complete"]


def test_temporary_files_of_killed_writers_are_removed(tmp_path):
    for name in ("a", "b", "c"):
        if not (pid := os.fork()):
            write_atomically(tmp_path / name, lambda temporary: (temporary.touch(), os._exit(9)))
        os.waitpid(pid, 0)
        assert len(os.listdir(tmp_path)) == 1
    write_atomically(tmp_path / "d", Path.touch)
    assert os.listdir(tmp_path) == ["d"]


def test_temporary_file_of_other_host_is_removed_after_one_hour(tmp_path, monkeypatch):
    remote_names = {".partial-00000000-99999999-00000000.a", ".partial0.a"}
    for name in (*remote_names, ".partial.notes"):
        (tmp_path / name).touch()
    write_atomically(tmp_path / "b", Path.touch)
    assert set(os.listdir(tmp_path)) > remote_names
    monkeypatch.setattr(time, "time", lambda now=time.time: now() + 3601)
    write_atomically(tmp_path / "b", Path.touch)
    assert sorted(os.listdir(tmp_path)) == [".partial.notes", "b"]


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.is_file()}


def test_resume_in_same_directory_backs_up_every_replaced_file(uninterrupted_run, tmp_path, caplog):
    directory = shutil.copytree(uninterrupted_run.out, tmp_path / "out")
    before = read_files(directory)
    train(directory, resume=directory / "snapshot.ep.1", epochs=3, accum_grad=1)
    changed = {name: data for name, data in before.items() if read_files(directory)[name] != data}
    del changed["worst"]  # The snapshot has this file's original contents.
    assert changed.keys() >= {"log", "model.loss.best", "snapshot.ep.2"}
    assert read_files(directory / "replaced.1") == changed
    assert str(directory / "replaced.1") in caplog.text

    train(directory, resume=directory / "snapshot.ep.1", epochs=1)
    assert read_files(directory / "replaced.1") == changed
    assert "log" in read_files(directory / "replaced.2")


def test_resume_from_latest_snapshot_makes_no_backup(tmp_path, caplog):
    train(tmp_path, epochs=2)
    train(tmp_path, resume=tmp_path / "snapshot.ep.2", epochs=4)
    assert not list(tmp_path.glob("replaced.*"))
    assert not caplog.messages


def test_snapshot_can_be_deleted_after_loading(uninterrupted_run, tmp_path):
    path, trainer = (
        shutil.copy(f"{uninterrupted_run.out}/snapshot.ep.3", tmp_path),
        make_trainer(tmp_path),
    )
    torch_resume(path, trainer)
    os.remove(path)
    add_extensions(trainer).run()
    assert collect_results(trainer) == collect_results(uninterrupted_run)
