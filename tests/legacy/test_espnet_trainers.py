"""ESPnet's programs run unedited."""

import json
import subprocess
import sys

import numpy as np
import pytest

from chainer_compat import load_snapshot
from chainer_compat.training.resume.summary import summarize_snapshot
from chainer_compat.training.snapshot.reader import Snapshot
from tests.legacy.recipes import (
    RUN_COMMAND,
    TRAINERS,
    build_command_line,
    build_environment,
    list_snapshots,
)

CHAINER_BACKEND = "--backend chainer --num-save-attention 0 --report-interval-iters 5"


@pytest.mark.parametrize("trainer", TRAINERS)
def test_trainer_runs_with_its_defaults(espnet, tmp_path, trainer):
    one_epoch = "--epoch 1" if trainer == "lm" else "--epochs 1"
    espnet.train(trainer, tmp_path, one_epoch)
    (snapshot,) = list_snapshots(tmp_path)
    assert all(weight.isfinite().all() for weight in load_snapshot(snapshot)["model"].values())
    assert summarize_snapshot(snapshot).shuffling is True


def test_shell_recipe_trains_and_decodes_from_snapshot(corpora, tmp_path):
    program, arguments = build_command_line("asr_rnn", corpora, tmp_path, "--epochs 1")
    script = f"""
        python=$1; shift
        "$python" -m espnet.bin.{program} "$@" &&
        "$python" -m espnet.bin.asr_recog --backend pytorch --ngpu 0 --beam-size 2 \\
            --model snapshot.ep.1 --model-conf model.json \\
            --recog-json {corpora}/asr_valid.json --result-label decoded.json
    """
    command = [*RUN_COMMAND, "sh", "-c", script, "sh", sys.executable, *arguments]
    subprocess.run(command, cwd=tmp_path, env=build_environment(corpora), check=True)
    decoded = json.loads((tmp_path / "decoded.json").read_text())["utts"]
    assert len(decoded) == 6
    assert all("rec_token" in entry["output"][0] for entry in decoded.values())
    assert (tmp_path / "loss.png").exists()


@pytest.mark.parametrize("worker_count", [0, 2])
def test_chainer_backend_shuffles_after_its_sorted_epochs(espnet, tmp_path, worker_count):
    options = f"{CHAINER_BACKEND} --sortagrad 2 --epochs 4 --n-iter-processes {worker_count}"
    espnet.train("asr_rnn", tmp_path, options)
    states = [load_snapshot(tmp_path / f"snapshot.ep.{epoch}") for epoch in (1, 2, 3, 4)]
    first, *later = [state.get("updater/iterator:main/order") for state in states]
    assert first is None
    assert all(sorted(order) == [*range(5)] for order in later)
    assert len({tuple(order) for order in later} - {tuple(range(5))}) > 1


def test_chainer_backend_trains_transformer(espnet, tmp_path):
    model = "--model-module espnet.nets.chainer_backend.e2e_asr_transformer:E2E"
    espnet.train("asr_transformer", tmp_path, f"{CHAINER_BACKEND} {model} --epochs 1")
    assert load_snapshot(tmp_path / "snapshot.ep.1")["updater/iteration"] == 5


def test_chainer_backend_resumes_during_accumulation_and_after_eps_decay(espnet, tmp_path):
    options = f"{CHAINER_BACKEND} --sortagrad 1 --accum-grad 2 --eps 1 --patience 0"
    options += " --criterion loss"
    espnet.train("asr_rnn", tmp_path, f"{options} --epochs 6")
    uninterrupted = load_snapshot(tmp_path / "snapshot.ep.6")
    espnet.train("asr_rnn", tmp_path, f"{options} --epochs 5")
    metadata = Snapshot(load_snapshot(tmp_path / "snapshot.ep.5")).metadata
    assert metadata.forward_count == 1 and metadata.hyperparameters["main/eps"][1] < 1
    original_stat = (tmp_path / "snapshot.ep.5").stat()
    (tmp_path / "snapshot.ep.6").unlink()
    espnet.train("asr_rnn", tmp_path, f"{options} --epochs 6 --resume {{out}}/snapshot.ep.5")
    resumed = load_snapshot(tmp_path / "snapshot.ep.6")
    weights = [key for key in uninterrupted if key.startswith("updater/model:main/")]
    assert weights and all(np.array_equal(uninterrupted[key], resumed[key]) for key in weights)
    assert (tmp_path / "snapshot.ep.5").stat().st_mtime_ns == original_stat.st_mtime_ns
