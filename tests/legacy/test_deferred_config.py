"""`model.json` in forks: no Chainer Trainer, spawned ranks, and code that reads the file back."""

import os
import signal
import subprocess
import sys

import pytest

from tests.legacy.recipes import RUN_COMMAND

TRAINER = """
import argparse, multiprocessing, os, pathlib, shutil, signal, sys
import espnet

def write_config(outdir):
    with open(outdir + "/model.json", "wb") as file:
        file.write(b"new")

def rename_config(rename):
    pathlib.Path("exp/config.tmp").write_text("new")
    rename(pathlib.Path("exp/config.tmp"), "exp/model.json")

def kill_process():
    os.kill(os.getpid(), signal.SIGKILL)

def step_torch():
    import torch
    torch.optim.SGD([torch.zeros(1, requires_grad=True)]).step()

def step_chainer():
    import chainer
    chainer.optimizers.SGD().setup(chainer.Link()).update()

def spawn_process(function, *args):
    process = multiprocessing.get_context("spawn").Process(target=function, args=args)
    process.start()
    process.join()

if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    for flag in ("--outdir", "--resume", "--code"):
        parser.add_argument(flag)
    args = parser.parse_args()
    exec(args.code)
"""


@pytest.fixture
def run_trainer(tmp_path):
    (tmp_path / "train.py").write_text(TRAINER)
    (tmp_path / "exp").mkdir()
    (tmp_path / "exp/model.json").write_text("old")

    def run_trainer(code):
        command = [*RUN_COMMAND, sys.executable, "train.py", "--outdir", "exp", "--code", code]
        environment = os.environ | {"TMPDIR": str(tmp_path)}
        status = subprocess.run(command, cwd=tmp_path, env=environment).returncode
        return status, {path.name: path.read_text() for path in (tmp_path / "exp").iterdir()}

    return run_trainer


@pytest.mark.parametrize(
    ("code", "status", "expected"),
    [
        ("write_config('exp')", 0, "old"),
        ("write_config('exp'); 1 / 0", 1, "old"),
        ("write_config('./exp/../exp'); kill_process()", -signal.SIGKILL, "old"),
        (
            "pathlib.Path('exp/model.json').write_text('new'); kill_process()",
            -signal.SIGKILL,
            "old",
        ),
        ("spawn_process(write_config, 'exp'); kill_process()", -signal.SIGKILL, "old"),
        ("rename_config(os.replace); kill_process()", -signal.SIGKILL, "old"),
        ("rename_config(shutil.move); 1 / 0", 1, "old"),
        ("rename_config(pathlib.Path.rename); step_chainer()", 0, "new"),
        ("write_config('exp'); step_chainer(); kill_process()", -signal.SIGKILL, "new"),
        ("write_config('exp'); spawn_process(step_torch); kill_process()", -signal.SIGKILL, "new"),
    ],
)
def test_model_json_is_replaced_at_first_optimizer_step(run_trainer, code, status, expected):
    assert run_trainer(code) == (status, {"model.json": expected})


def test_trainer_reads_back_its_own_write(run_trainer, tmp_path):
    copy = "shutil.copy('exp/model.json', %r)"
    code = f"{copy % 'before'}; write_config('exp'); {copy % 'after'}"
    assert run_trainer(code) == (0, {"model.json": "old"})
    assert [(tmp_path / name).read_text() for name in ("before", "after")] == ["old", "new"]
    assert not list(tmp_path.glob("chainer-compat-*"))


def test_model_saved_without_optimizer_commits_at_exit(run_trainer):
    code = "write_config('exp'); open('exp/model.acc.best', 'w').close()"
    assert run_trainer(code) == (0, {"model.json": "new", "model.acc.best": ""})


def test_failed_job_leaves_new_directory_empty(run_trainer, tmp_path):
    (tmp_path / "exp/model.json").unlink()
    assert run_trainer("write_config('exp'); os.stat('exp/model.json'); 1 / 0") == (1, {})
