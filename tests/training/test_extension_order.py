"""Extensions run in Chainer's order, and a snapshot among them is still exact."""

import shutil

import pytest
import torch

from chainer_compat import load_snapshot, torch_resume, torch_snapshot
from chainer_compat.training.resume.summary import summarize_snapshot
from tests.training.recipe import add_extensions, chainer, collect_results, make_trainer

SNAPSHOT_EXTENSIONS = ["iteration snapshots", "epoch snapshots"]


@pytest.mark.parametrize("priority", [-100, -200])
def test_copy_by_later_extension_is_current_and_resumes_exactly(tmp_path, priority):
    def train(directory, resume=None):
        def copy_snapshot(trainer):
            shutil.copy(directory / "latest", directory / f"backup.{trainer.updater.epoch}")

        trainer = add_extensions(make_trainer(directory, epochs=4), exclude=SNAPSHOT_EXTENSIONS)
        trainer.extend(torch_snapshot(filename="latest"))
        trainer.extend(copy_snapshot, trigger=(2, "epoch"), priority=priority)
        if resume:
            torch_resume(resume, trainer)
        trainer.run()
        return collect_results(trainer)

    expected, backup = train(tmp_path), tmp_path / "backup.2"
    assert summarize_snapshot(backup).epoch == 2
    assert train(tmp_path / "resumed", backup) == expected
    assert [path.name for path in tmp_path.glob("resumed/backup.*")] == ["backup.4"]


@pytest.mark.parametrize("is_one_extension", [False, True])
def test_copy_that_lacks_later_change_is_not_marked_exact(tmp_path, is_one_extension, caplog):
    def copy_snapshot(trainer):
        shutil.copy(tmp_path / "latest", tmp_path / f"backup.{trainer.updater.epoch}")

    def halve_weights(trainer):
        trainer.updater.model.layers[0].weight.data *= 0.5

    trainer = make_trainer(tmp_path, epochs=2)
    trainer.extend(torch_snapshot(filename="latest"))
    for extension in (
        [lambda t: (copy_snapshot(t), halve_weights(t))]
        if is_one_extension
        else [copy_snapshot, halve_weights]
    ):
        trainer.extend(extension, trigger=(2, "epoch"), priority=-200)
    trainer.run()
    assert not summarize_snapshot(tmp_path / "backup.2").exact
    assert summarize_snapshot(tmp_path / "latest").exact
    torch_resume(tmp_path / "latest", make_trainer(tmp_path))
    assert not caplog.text
    torch_resume(tmp_path / "backup.2", make_trainer(tmp_path))
    assert "before all extensions of its iteration had run" in caplog.text


def test_pruning_extension_leaves_one_snapshot_when_disk_is_full(tmp_path):
    def save_until_disk_full(path, state):
        if path.endswith("ep.3"):
            raise OSError(28, "No space left on device")
        chainer.serializers.save_npz(path, state)

    def remove_previous_snapshot(trainer):
        (tmp_path / f"ep.{trainer.updater.epoch - 1}").unlink(missing_ok=True)

    trainer = make_trainer(tmp_path)
    trainer.extend(
        chainer.training.extensions.snapshot(save_until_disk_full, "ep.{.updater.epoch}")
    )
    trainer.extend(remove_previous_snapshot, trigger=(1, "epoch"), priority=-200)
    with pytest.raises(OSError, match="No space"):
        trainer.run(show_loop_exception_msg=False)
    assert [path.name for path in tmp_path.iterdir()] == ["ep.2"]


@pytest.mark.parametrize("priority", [1000, -100])
def test_snapshot_includes_changes_of_later_extensions(tmp_path, priority):
    def halve_weights(trainer):
        assert load_snapshot(f"{trainer.out}/snapshot.ep.{trainer.updater.epoch}")
        trainer.updater.model.layers[0].weight.data *= 0.5

    def train(directory, resume=None):
        trainer = make_trainer(directory, epochs=3)
        if resume:
            torch_resume(resume, trainer)
        add_extensions(trainer, exclude=SNAPSHOT_EXTENSIONS).extend(
            torch_snapshot(), priority=priority
        )
        trainer.extend(halve_weights, trigger=(1, "epoch"), priority=-200)
        trainer.run()
        return collect_results(trainer)

    expected = train(tmp_path)
    for path in (tmp_path / "snapshot.ep.1", tmp_path / "snapshot.ep.2"):
        assert summarize_snapshot(path).exact
        assert train(tmp_path / f"from.{path.name}", path) == expected


def test_snapshot_edited_by_later_extension_is_not_rewritten(tmp_path):
    def add_scale(trainer):
        path = tmp_path / "snapshot.ep.1"
        torch.save({**torch.load(path), "loss_scale": 128}, path)

    trainer = make_trainer(tmp_path, epochs=1)
    trainer.extend(torch_snapshot())
    trainer.extend(add_scale, trigger=(1, "epoch"), priority=-200)
    trainer.run()
    assert load_snapshot(tmp_path / "snapshot.ep.1")["loss_scale"] == 128


def test_snapshot_moved_by_later_extension_is_not_rewritten(tmp_path):
    def archive_snapshot(trainer):
        (tmp_path / "snapshot.ep.1").rename(tmp_path / "archived")
        trainer.updater.get_optimizer("main").param_groups[0]["lr"] /= 2

    trainer = make_trainer(tmp_path, epochs=1)
    trainer.extend(torch_snapshot())
    trainer.extend(archive_snapshot, trigger=(1, "epoch"), priority=-200)
    trainer.run()
    assert [path.name for path in tmp_path.iterdir()] == ["archived"]
