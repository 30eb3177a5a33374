"""Starting a new run from a file of weights. tests/legacy has the cases with vocabularies."""

import argparse
import shutil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from chainer_compat import torch_resume
from chainer_compat.training.resume.fine_tuning.transfer import map_rows
from tests.training.recipe import add_extensions, chainer, collect_results, make_trainer, train
from tests.training.test_auto_resume import run_job, run_until_stopped
from tests.training.test_resume_errors import get_resume_error


@pytest.fixture
def source(uninterrupted_run, tmp_path):
    directory = shutil.copytree(uninterrupted_run.out, tmp_path / "source")
    return directory / "model.loss.best"


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.is_file()}


def test_new_run_equals_one_that_loads_the_weights_itself(source, tmp_path):
    expected = make_trainer(tmp_path / "expected", seed=2)
    expected.updater.model.load_state_dict(torch.load(source))
    add_extensions(expected).run()
    source_files = read_files(source.parent)
    assert collect_results(train(tmp_path / "new", source)) == collect_results(expected)
    assert read_files(source.parent) == source_files


def test_earlier_results_are_moved_after_the_first_step(source, tmp_path):
    train(directory := tmp_path / "new", source, epochs=3, exclude=["iteration snapshots"])
    (directory / "model.last2.avg.best").symlink_to(source)
    earlier_files = read_files(directory)
    torch_resume(source, make_trainer(directory))
    assert read_files(directory) == earlier_files
    train(directory, source, epochs=1, exclude=["iteration snapshots"])
    assert read_files(directory / "replaced.1") == earlier_files
    assert read_files(directory).keys() == {"log", "model.loss.best", "snapshot.ep.1", "worst"}
    assert source.read_bytes() == earlier_files["model.last2.avg.best"]


def test_source_in_output_directory_is_refused_through_any_link(source, tmp_path):
    (link := tmp_path / "link").symlink_to(source)
    (directory_link := tmp_path / "directory").symlink_to(source.parent)
    for path, directory in ((source, directory_link), (link, source.parent), (link, tmp_path)):
        assert "would overwrite it" in get_resume_error(path, make_trainer(directory))


def test_auto_resume_continues_new_run_after_source_has_moved(source, tmp_path, monkeypatch):
    expected = collect_results(run_job(tmp_path / "expected", resume=source))
    monkeypatch.setenv("CHAINER_COMPAT_AUTO_RESUME", "1")
    run_until_stopped(tmp_path / "new", 10, resume=source)
    moved = shutil.move(source.parent, tmp_path / "moved") / source.name
    trainer = run_job(tmp_path / "new", resume=moved)
    assert collect_results(trainer) == expected and len(trainer.updater.seen) < 30


def test_auto_resume_continues_after_explicit_snapshot_has_moved(source, tmp_path, monkeypatch):
    monkeypatch.setenv("CHAINER_COMPAT_AUTO_RESUME", "1")
    run_job(tmp_path / "new", resume=source.with_name("snapshot.ep.1"), epochs=5)
    moved = shutil.move(source.parent, tmp_path / "moved") / "snapshot.ep.1"
    assert len(run_job(tmp_path / "new", resume=moved).updater.seen) == 5


def test_auto_resume_refuses_directory_of_run_from_other_weights(source, tmp_path, monkeypatch):
    monkeypatch.setenv("CHAINER_COMPAT_AUTO_RESUME", "1")
    run_job(tmp_path / "new", epochs=1)
    expected = read_files(tmp_path / "new")
    with pytest.raises(ValueError, match="did not start from the weights that --resume names"):
        run_job(tmp_path / "new", resume=source)
    assert read_files(tmp_path / "new") == expected


def test_weights_of_data_parallel_are_loaded(source, tmp_path):
    weights = torch.load(source)
    torch.save({f"module.{name}": value for name, value in weights.items()}, source)
    torch_resume(source, trainer := make_trainer(tmp_path / "new"))
    assert torch.equal(trainer.updater.model.layers[0].weight, weights["layers.0.weight"])


def test_weights_are_refused_for_tied_parameters_with_different_values(source, tmp_path):
    trainer = make_trainer(tmp_path / "new")
    layers = trainer.updater.model.layers
    layers[1].bias = layers[0].bias
    assert "layers.0.bias and layers.1.bias are tied" in get_resume_error(source, trainer)


def test_weights_are_refused_if_model_cannot_be_built_for_another_dictionary(source, tmp_path):
    source.with_name("model.json").write_text('{"char_list": ["<blank>", "b", "<eos>"]}')
    args = argparse.Namespace(char_list=["<blank>", "a", "<eos>"])
    message = get_resume_error(source, make_trainer(tmp_path / "new"))
    assert args.char_list and "cannot determine whether tokens index layers.0.weight" in message


def test_weights_are_refused_for_other_backend_and_for_started_trainer(source, tmp_path):
    chainer.serializers.save_npz(str(tmp_path / "npz"), chainer.links.Linear(1, 2))
    assert "--backend chainer" in get_resume_error(tmp_path / "npz", make_trainer(tmp_path / "new"))
    torch_resume(source.with_name("snapshot.ep.2"), trainer := make_trainer(tmp_path / "new"))
    assert "this one is at iteration 5" in get_resume_error(source, trainer)


def make_trainer_without(directory, frozen_name):
    trainer = make_trainer(directory, epochs=1)
    frozen = trainer.updater.model.get_parameter(frozen_name).requires_grad_(False)
    (group,) = trainer.updater.get_optimizer("main").param_groups
    group["params"] = [parameter for parameter in group["params"] if parameter is not frozen]
    return trainer


def test_snapshot_is_refused_for_other_frozen_parameter_of_same_shape(tmp_path):
    add_extensions(make_trainer_without(tmp_path, "layers.1.bias")).run()
    torch_resume(tmp_path / "snapshot.ep.1", make_trainer_without(tmp_path, "layers.1.bias"))
    trainer = make_trainer_without(tmp_path, "layers.1.weight")
    message = get_resume_error(tmp_path / "snapshot.ep.1", trainer)
    assert "layers.1.bias is frozen there and trained here (and 1 more)" in message


def test_snapshot_without_names_is_refused_by_parameter_count_or_shape(tmp_path):
    add_extensions(make_trainer_without(tmp_path, "layers.0.weight")).run()
    contents = torch.load(path := tmp_path / "snapshot.ep.1")
    del contents["updater"]["frozen_parameters"]
    torch.save(contents, path)
    message = get_resume_error(path, make_trainer(tmp_path))
    assert "other frozen parameters: it trains 5 parameters, and this run 6" in message
    message = get_resume_error(path, make_trainer_without(tmp_path, "layers.3.bias"))
    assert "other frozen parameters: it trains a parameter of shape (8,) where" in message


TOKEN_LISTS = st.lists(st.sampled_from("abcde"), unique=True).map(
    lambda tokens: ["<blank>", *tokens, "<eos>"]
)


@given(old=TOKEN_LISTS, new=TOKEN_LISTS)
def test_map_rows_pairs_exactly_the_common_tokens(old, new):
    row_map = map_rows(old, new)
    assert (row_map is None) == (old == new)
    if row_map is not None:
        assert all(new[new_id] == old[old_id] for new_id, old_id in row_map.items())
        assert {new[new_id] for new_id in row_map} == {*old} & {*new}


def test_map_rows_keeps_ids_of_partial_lists_unless_a_token_has_moved():
    assert map_rows(["<blank>", "a", "", "c"], ["<blank>", "", "b", "c"]) is None
    assert map_rows(["<blank>", "a", "", "c"], ["<blank>", "", "a", "c"]) == {0: 0, 2: 1, 3: 3}
