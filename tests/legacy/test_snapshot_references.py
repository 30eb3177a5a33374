"""A stock trainer stores each best model in one snapshot, to which its later snapshots refer."""

import shutil

import pytest
import torch

from tests.legacy.recipes import read_results

# The accuracy is best after the first epoch, since the learning rate is too low to change it.
OPTIONS = "--num-save-attention 0 --num-save-ctc 0 --epochs 3 --report-interval-iters 1"
OPTIONS += " --mtlalpha 0 --transformer-warmup-steps 1 --transformer-lr 1e-4 --opt noam"
BEST_MODEL = "model.acc.best"


@pytest.fixture(scope="module")
def original(espnet, tmp_path_factory):
    directory = tmp_path_factory.mktemp("references")
    espnet.train("asr_transformer", directory, OPTIONS)
    return directory


def test_later_snapshots_refer_to_unchanged_best_model(original):
    for epoch in (2, 3):
        snapshot = torch.load(original / f"snapshot.ep.{epoch}")
        assert BEST_MODEL not in snapshot["best_models"]
        reference = snapshot["best_model_references"][BEST_MODEL]
        assert reference["source"] == str(original / "snapshot.ep.1")


@pytest.mark.parametrize(
    "kept", [BEST_MODEL, "snapshot.ep.1", "replaced.1/snapshot.ep.1", "original directory", None]
)
def test_resume_restores_best_model_from_any_file_with_its_weights(
    espnet, original, tmp_path, kept
):
    expected, hidden = read_results(original), original.with_name(f"{original.name}.moved")
    shutil.copy(original / "snapshot.ep.2", tmp_path)
    shutil.copy(original / "log", tmp_path)
    if kept and kept != "original directory":
        (tmp_path / kept).parent.mkdir(exist_ok=True)
        shutil.copy(original / (tmp_path / kept).name, tmp_path / kept)
    if kept != "original directory":
        original.rename(hidden)
    try:
        output = espnet.train(
            "asr_transformer", tmp_path, f"{OPTIONS} --resume {{out}}/snapshot.ep.2"
        )
    finally:
        if hidden.exists():
            hidden.rename(original)
    actual = read_results(tmp_path)
    assert actual["snapshot.ep.3"] == expected["snapshot.ep.3"]
    assert actual[BEST_MODEL] == expected[BEST_MODEL if kept else "snapshot.ep.3"]
    assert ("best model of the remaining epochs" in output) == (kept is None)


def test_trainer_with_rollback_embeds_all_best_models(espnet, tmp_path):
    espnet.train("asr_transformer", tmp_path, f"{OPTIONS} --opt adadelta --eps 1e-14 --epochs 2")
    snapshot = torch.load(tmp_path / "snapshot.ep.2")
    assert snapshot["best_models"].keys() == {BEST_MODEL, "model.loss.best"}
