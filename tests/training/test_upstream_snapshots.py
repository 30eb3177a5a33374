"""Snapshots that ESPnet's own `torch_snapshot` wrote, partway through an iteration's extensions."""

import pytest
import torch

from chainer_compat import load_snapshot, torch_resume
from chainer_compat.training.snapshot.reader import Snapshot
from tests.training import recipe
from tests.training.recipe import LOSS, add_extensions, chainer, make_trainer, read_log


def add_extensions_with_plot(trainer, **options):
    plot = chainer.training.extensions.PlotReport([LOSS], "epoch")
    add_extensions(trainer, **options).extend(plot)
    return trainer


@pytest.fixture(scope="module", autouse=True)
def disable_plot_files():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)
        yield


@pytest.fixture
def upstream_directory(tmp_path):
    return recipe.extract_espnet_run("toy", tmp_path)


def resume_and_train(path, output_directory=None, epochs=6, **options):
    trainer = make_trainer(output_directory or path.parent, epochs, accum_grad=1)
    torch_resume(path, trainer)
    add_extensions_with_plot(trainer, **options).run()
    return trainer


def test_resume_keeps_position_and_log_and_warns_once(upstream_directory, caplog, recwarn):
    log = read_log(upstream_directory)
    resumed = resume_and_train(upstream_directory / "snapshot.iter.8", epochs=2)
    assert resumed.updater.seen == [3, 4]
    assert read_log(upstream_directory)[:4] == log[:4]
    assert [entry["iteration"] for entry in read_log(upstream_directory)] == [2, 4, 6, 8, 10]
    first, second = caplog.messages
    assert "no random states" in first
    assert "replaced.1" in second
    assert not [warning for warning in recwarn if "not saved" in str(warning.message)]


@pytest.mark.parametrize("epoch", [1, 2, 3, 4, 5])
def test_triggers_have_best_value_up_to_snapshot_epoch(upstream_directory, epoch):
    losses = Snapshot.read(upstream_directory / "snapshot.ep.6").history[LOSS][:epoch]
    resumed = resume_and_train(
        upstream_directory / f"snapshot.ep.{epoch}", epochs=epoch, patience=9
    )
    best_values = {
        n: getattr(e.trigger, "_best_value", None) for n, e in resumed._extensions.items()
    }
    assert best_values["snapshot_object"] == max(losses)
    assert best_values["snapshot_object_1"] == best_values["restore_snapshot"] == min(losses)
    assert resumed.stop_trigger.best == min(losses)
    assert resumed.stop_trigger.count == epoch - 1 - losses.index(min(losses))
    assert resumed.updater.seen == []


def test_resume_does_not_rewrite_epoch_snapshot(upstream_directory, tmp_path):
    resume_and_train(upstream_directory / "snapshot.iter.10", tmp_path, epochs=3)
    assert [path.name for path in tmp_path.glob("snapshot.ep.*")] == ["snapshot.ep.3"]


@pytest.mark.parametrize(
    ("name", "remaining_count"), [("snapshot.ep.2", 5), ("snapshot.iter.11", 4)]
)
def test_resume_after_sorted_epochs_shuffles_immediately(upstream_directory, name, remaining_count):
    seen = resume_and_train(upstream_directory / name, epochs=3).updater.seen
    assert len(set(seen)) == remaining_count
    assert seen != sorted(seen)


@pytest.mark.parametrize("is_snapshot_moved", [False, True])
def test_scores_are_reset_in_another_output_directory(
    upstream_directory, tmp_path, caplog, is_snapshot_moved
):
    path, output_directory = upstream_directory / "snapshot.ep.6", tmp_path / "tuned"
    if is_snapshot_moved:
        output_directory.mkdir()
        path = path.rename(output_directory / path.name)
    tuned = resume_and_train(path, output_directory, epochs=7, patience=2, valid=(200, 201))
    assert tuned.updater.epoch == 7
    assert recipe.collect_results(tuned)["best"] == recipe.collect_results(tuned)["weights"]
    assert "does not identify its data" in caplog.text


def test_later_best_model_is_backed_up_before_replacement(upstream_directory):
    best = (upstream_directory / "model.loss.best").read_bytes()
    resume_and_train(upstream_directory / "snapshot.ep.1", epochs=2)
    assert (upstream_directory / "replaced.1" / "model.loss.best").read_bytes() == best


def test_training_continues_without_best_model_file(upstream_directory, caplog):
    (upstream_directory / "model.loss.best").unlink()
    trainer = make_trainer(upstream_directory, epochs=5, accum_grad=1)
    torch_resume(upstream_directory / "snapshot.ep.4", trainer)
    add_extensions(trainer, exclude=["best model"])
    trainer._extensions["restore_snapshot"].trigger = lambda trainer: trainer.updater.is_new_epoch
    trainer.run()
    assert trainer.updater.epoch == 5
    assert "model.loss.best is missing" in caplog.text


def test_snapshot_saved_again_by_current_torch_loads(upstream_directory):
    torch.save(torch.load(upstream_directory / "snapshot.ep.2"), upstream_directory / "edited")
    trainer = make_trainer(upstream_directory)
    torch_resume(upstream_directory / "edited", trainer)
    assert trainer.updater.iteration == 10
    weights = load_snapshot(upstream_directory / "snapshot.ep.2")["model"]
    assert recipe.to_bytes(trainer.updater.model.state_dict()) == recipe.to_bytes(weights)
