import shutil
from pathlib import Path

import pytest
import torch

from chainer_compat import load_snapshot, torch_resume, torch_snapshot
from chainer_compat.training import snapshot_object
from tests.training import recipe
from tests.training.recipe import (
    LOSS,
    add_extensions,
    chainer,
    collect_results,
    make_trainer,
    train,
)


def list_snapshots(trainer):
    return sorted(Path(trainer.out).glob("snapshot.*"))


def read_epoch_detail(path):
    return float(
        load_snapshot(path)["trainer"]["extension_triggers/validation/previous_epoch_detail"]
    )


def test_recipe_rolls_back_shuffles_and_stops_mid_accumulation(uninterrupted_run):
    assert uninterrupted_run.updater.get_optimizer("main").param_groups[0]["eps"] < 1e-2
    assert uninterrupted_run.updater.seen[:10] == [*range(5)] * 2
    assert uninterrupted_run.updater.seen[10:] != [*range(5)] * 4
    assert load_snapshot(f"{uninterrupted_run.out}/snapshot.ep.1")["updater"]["gradients"]["model"]


def test_resume_from_every_snapshot_is_exact_in_new_directory(uninterrupted_run, tmp_path):
    assert len(list_snapshots(uninterrupted_run)) == 6 + 15
    for path in list_snapshots(uninterrupted_run):
        resumed = train(tmp_path / path.name, resume=path)
        assert collect_results(resumed) == collect_results(uninterrupted_run), path.name
        later = [
            other.name
            for other in list_snapshots(uninterrupted_run)
            if read_epoch_detail(other) > read_epoch_detail(path)
        ]
        assert [other.name for other in list_snapshots(resumed)] == later


@pytest.mark.parametrize("name", ["snapshot.ep.1", "snapshot.iter.5", "snapshot.iter.8"])
def test_resume_among_later_files_rewrites_no_earlier_snapshot(uninterrupted_run, tmp_path, name):
    output_directory = shutil.copytree(uninterrupted_run.out, tmp_path / "out")
    earlier = [
        p
        for p in output_directory.glob("snapshot.*")
        if read_epoch_detail(p) <= read_epoch_detail(output_directory / name)
    ]
    modification_times = [path.stat().st_mtime_ns for path in earlier]
    assert collect_results(
        train(output_directory, resume=output_directory / name)
    ) == collect_results(uninterrupted_run)
    assert [path.stat().st_mtime_ns for path in earlier] == modification_times


def test_resume_with_fewer_epochs_restores_earlier_best_model_and_log(uninterrupted_run, tmp_path):
    output_directory = shutil.copytree(uninterrupted_run.out, tmp_path / "out")
    resumed = train(output_directory, resume=output_directory / "snapshot.ep.1", epochs=1)
    assert collect_results(resumed) == collect_results(train(tmp_path / "short", epochs=1))


def test_resume_past_last_epoch_runs_no_update(uninterrupted_run, tmp_path):
    assert (
        train(tmp_path, resume=f"{uninterrupted_run.out}/snapshot.ep.4", epochs=3).updater.seen
        == []
    )


def test_resume_extends_finished_run(uninterrupted_run, tmp_path):
    train(tmp_path, epochs=3)
    assert collect_results(train(tmp_path, resume=tmp_path / "snapshot.ep.3")) == collect_results(
        uninterrupted_run
    )


def test_early_stopping_ends_every_resumed_run_at_same_epoch(tmp_path):
    uninterrupted = train(tmp_path / "uninterrupted", epochs=30, patience=2)
    assert 3 <= uninterrupted.updater.epoch < 30
    for path in [
        path
        for path in list_snapshots(uninterrupted)
        if read_epoch_detail(path) >= uninterrupted.updater.epoch - 3
    ]:
        resumed = train(tmp_path / path.name, resume=path, epochs=30, patience=2)
        assert collect_results(resumed) == collect_results(uninterrupted), path.name


def test_resume_is_exact_when_early_stopping_is_toggled(uninterrupted_run, tmp_path):
    with_early_stopping = train(
        tmp_path / "on", resume=f"{uninterrupted_run.out}/snapshot.ep.2", patience=50
    )
    assert collect_results(with_early_stopping) == collect_results(uninterrupted_run)
    for epoch in (4, 6):
        resumed = train(tmp_path / f"off{epoch}", resume=tmp_path / "on" / f"snapshot.ep.{epoch}")
        assert collect_results(resumed) == collect_results(uninterrupted_run)


def test_resume_loads_extensions_registered_before_it(uninterrupted_run, tmp_path):
    trainer = add_extensions(make_trainer(tmp_path, seed=3))
    torch_resume(f"{uninterrupted_run.out}/snapshot.iter.7", trainer)
    assert len(trainer.get_extension("LogReport").log) == 3
    trainer.run()
    assert collect_results(trainer) == collect_results(uninterrupted_run)


def test_resume_matches_state_by_label_when_extension_is_removed(uninterrupted_run, tmp_path):
    resumed = train(
        tmp_path, resume=f"{uninterrupted_run.out}/snapshot.ep.3", exclude=["worst model"]
    )
    shutil.copy(f"{uninterrupted_run.out}/worst", tmp_path)
    assert collect_results(resumed) == collect_results(uninterrupted_run)
    trigger = resumed._extensions["snapshot_object"].trigger
    assert (
        trigger._best_value
        == uninterrupted_run._extensions["snapshot_object_1"].trigger._best_value
    )


def test_extension_added_after_resume_waits_for_its_trigger(uninterrupted_run, tmp_path):
    trainer, calls = make_trainer(tmp_path), []
    torch_resume(f"{uninterrupted_run.out}/snapshot.iter.8", trainer)
    add_extensions(trainer)
    trainer.extend(lambda t: calls.append(t.updater.epoch_detail), name="new", trigger=(1, "epoch"))
    second_best = snapshot_object(trainer.updater.model, "second")
    trainer.extend(second_best, trigger=chainer.training.triggers.MinValueTrigger(LOSS))
    trainer.run()
    assert calls == [4, 5, 6]
    assert (tmp_path / "second").exists()
    assert collect_results(trainer) == collect_results(uninterrupted_run)


def test_plot_data_is_unchanged_by_resume(tmp_path):
    def get_plotted_points(output_directory, resume=None):
        trainer = make_trainer(output_directory, epochs=3, accum_grad=1)
        if resume:
            torch_resume(resume, trainer)
        plot = chainer.training.extensions.PlotReport(["main/loss"], "epoch")
        add_extensions(trainer).extend(plot)
        trainer.run()
        return [tuple(point) for point in plot._data["main/loss"]]

    assert get_plotted_points(tmp_path / "a") == get_plotted_points(
        tmp_path / "b", tmp_path / "a" / "snapshot.iter.12"
    )


def test_optimizer_settings_changed_after_resume_are_kept(uninterrupted_run, tmp_path):
    trainer = make_trainer(tmp_path)
    torch_resume(f"{uninterrupted_run.out}/snapshot.ep.5", trainer)
    settings = trainer.updater.get_optimizer("main").param_groups[0]
    settings["rho"] = 0.5
    add_extensions(trainer).run()
    assert trainer.updater.get_optimizer("main").param_groups[0]["rho"] == 0.5


def test_updates_continue_when_accum_grad_is_lowered(uninterrupted_run, tmp_path):
    resumed = train(tmp_path, resume=f"{uninterrupted_run.out}/snapshot.ep.5", accum_grad=1)
    assert resumed.updater.iteration == 12 + 5


def test_resume_restores_eval_mode_of_submodules(tmp_path):
    trainer = make_trainer(tmp_path, epochs=1)
    trainer.updater.model.layers[1].eval()
    trainer.extend(torch_snapshot())
    trainer.run()
    resumed = make_trainer(tmp_path)
    torch_resume(tmp_path / "snapshot.ep.1", resumed)
    assert [layer.training for layer in resumed.updater.model.layers] == [True, False, True, True]


def test_snapshot_omits_wrapper_prefixes_but_keeps_sibling_weights(tmp_path):
    def save_and_load(wrap):
        trainer = make_trainer(tmp_path, epochs=1)
        trainer.run()
        trainer.updater.model = wrap(trainer.updater.model)
        torch_snapshot()(trainer)
        resumed = make_trainer(tmp_path, seed=2)
        resumed.updater.model = wrap(resumed.updater.model)
        torch_resume(tmp_path / "snapshot.ep.1", resumed)
        expected_weights, loaded_weights = (
            recipe.to_bytes(t.updater.model.state_dict()) for t in (trainer, resumed)
        )
        assert expected_weights == loaded_weights
        return torch.load(tmp_path / "snapshot.ep.1")["model"]

    assert "layers.0.weight" in save_and_load(torch.nn.DataParallel)
    assert "head.weight" in save_and_load(
        lambda model: torch.nn.ModuleDict({"model": model, "head": torch.nn.Linear(1, 1)})
    )


def test_snapshot_saves_modules_and_schedulers_in_updater_containers(tmp_path):
    def add_critic(trainer):
        critic = torch.nn.Linear(2, 1)
        optimizer = torch.optim.SGD(critic.parameters(), lr=1)
        trainer.updater.components = {"critic": critic, "optimizer": optimizer}
        trainer.updater.schedulers = [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]
        return trainer

    trainer = add_critic(make_trainer(tmp_path, epochs=1))
    trainer.updater.components["optimizer"].step()
    trainer.updater.schedulers[0].step()
    trainer.extend(torch_snapshot())
    trainer.run()
    torch_resume(tmp_path / "snapshot.ep.1", resumed := add_critic(make_trainer(tmp_path, seed=2)))
    components = resumed.updater.components
    assert torch.equal(components["critic"].weight, trainer.updater.components["critic"].weight)
    assert components["optimizer"].param_groups[0]["lr"] == 0.5
    assert resumed.updater.schedulers[0].last_epoch == 1


def test_rank_is_seeded_before_every_update(tmp_path, monkeypatch):
    trainer, positions = make_trainer(tmp_path, epochs=1), []
    loader = trainer.updater.get_iterator("main")
    monkeypatch.setattr(loader, "seed_model", lambda: positions.append(loader.epoch_detail))
    monkeypatch.setattr(type(loader), "world_size", 2)
    trainer.run()
    assert set(positions) >= {position / 5 for position in range(5)}


def test_snapshot_saves_cuda_generators_when_cuda_is_initialized(tmp_path, monkeypatch):
    trainer, resumed = make_trainer(tmp_path, epochs=1), make_trainer(tmp_path)
    trainer.run()
    states = {device: torch.full((16,), device + 1, dtype=torch.uint8) for device in range(2)}
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(states))
    monkeypatch.setattr(torch.cuda, "get_rng_state", states.get)
    monkeypatch.setattr(
        torch.cuda, "set_rng_state", lambda state, device: states.update({device: state})
    )
    torch_snapshot()(trainer)
    states.update({0: None, 1: None})
    torch_resume(tmp_path / "snapshot.ep.1", resumed)
    assert [state.tolist() for state in states.values()] == [[1] * 16, [2] * 16]


@pytest.mark.parametrize("version", [1, 2, 3])
def test_stored_snapshot_of_each_format_version_resumes(uninterrupted_run, tmp_path, version):
    resumed = train(tmp_path, resume=Path(__file__).with_name(f"snapshot_v{version}.pt"))
    assert resumed.updater.seen == uninterrupted_run.updater.seen[16:]
    assert len(recipe.read_log(tmp_path)) == len(recipe.read_log(uninterrupted_run.out))
    # The first part was trained on whichever processor wrote the file, so last bits may differ.
    weights, expected = (
        trainer.updater.model.state_dict() for trainer in (resumed, uninterrupted_run)
    )
    torch.testing.assert_close(weights, expected, rtol=1e-3, atol=1e-4)
