import json
import sys

import pytest
import torch

from chainer_compat import load_snapshot
from chainer_compat.cli.app import main
from tests.training import recipe
from tests.training.recipe import LOSS, chainer

pytestmark = pytest.mark.usefixtures("enabled")


@pytest.fixture(scope="module")
def trainer(tmp_path_factory):
    return recipe.train(tmp_path_factory.mktemp("run"), epochs=3, exclude=["worst model"])


@pytest.fixture
def run_inspect(monkeypatch, capsys):
    def run_command(*arguments):
        monkeypatch.setattr(sys, "argv", ["chainer-compat", "inspect", *map(str, arguments)])
        with pytest.raises(SystemExit) as caught:
            main()
        return caught.value.code or 0, *capsys.readouterr()

    return run_command


def test_inspect_prints_progress_and_best_value(trainer, run_inspect):
    state = load_snapshot(f"{trainer.out}/snapshot.ep.1")["trainer"]
    first_best = state["extension_triggers/snapshot_object/best_value"]
    assert run_inspect(f"{trainer.out}/snapshot.iter.4")[1].splitlines()[1:] == [
        "epoch         1",
        "iteration     4",
        "position      3 of 5 batches",
        "shuffling     off",
        f"best          {LOSS} = {first_best:.6g}",
        "exact resume  yes",
    ]


@pytest.mark.parametrize("file_format", ["torch", "npz", "hdf5"])
def test_json_report_has_same_values_for_each_file_format(
    trainer, run_inspect, tmp_path, file_format
):
    path = f"{trainer.out}/snapshot.ep.3" if file_format == "torch" else str(tmp_path / "a")
    if file_format != "torch":
        getattr(chainer.serializers, f"save_{file_format}")(path, trainer)
    report = json.loads(run_inspect(path, "--json")[1])
    best = trainer._extensions["snapshot_object"].trigger._best_value
    expected = {"format": file_format, "epoch": 3, "iteration": 7, "position": 0, "shuffling": True}
    assert report.items() >= {**expected, "best_values": {LOSS: best}}.items()
    assert (report["exact"], report["why_not_exact"]) == (True, [])


def test_upstream_snapshot_is_reported_as_inexact(run_inspect, tmp_path):
    path = recipe.extract_espnet_run("toy", tmp_path) / "snapshot.iter.8"
    path = path.rename(tmp_path / "[red]old\x1b[0m")
    output = run_inspect(path)[1]
    assert "[red]old\\x1b[0m (torch)" in output
    assert "position      3\nshuffling     not saved\n" in output
    assert "exact resume  no: it was written without chainer-compat" in output


def test_inspect_shows_loader_state_of_plain_loop_checkpoint(run_inspect, tmp_path):
    loader = recipe.make_loader(range(4))
    loader.next()
    loader.start_shuffle()
    torch.save({"model": {}, "data": loader.state_dict()}, tmp_path / "a")
    assert "1 of 4 batches\nshuffling     on from the next epoch" in run_inspect(tmp_path / "a")[1]


@pytest.mark.parametrize("name", ["absent", "log", "model.loss.best", "."])
def test_inspect_prints_one_error_line_for_non_snapshot(trainer, run_inspect, name):
    status, output, errors = run_inspect(f"{trainer.out}/{name}")
    assert (status, output, errors.count("\n")) == (2, "", 1)
    assert trainer.out in errors
