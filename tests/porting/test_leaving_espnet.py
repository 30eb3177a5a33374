"""The script of docs/porting.md continues a run of `asr_train` without Chainer."""

import contextlib
import functools
import importlib.metadata
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from chainer_compat import load_snapshot
from chainer_compat.training.resume.summary import summarize_snapshot
from tests.legacy import recipes
from tests.releases import install_release

PAGE = Path(__file__).parents[2] / "docs" / "porting.md"
SCRIPT, REPORTER = re.findall(r"^```py\n(.*?)^```", PAGE.read_text(), re.DOTALL | re.MULTILINE)
COMMON_OPTIONS = (
    "--accum-grad 2 --dropout-rate 0.1 --ctc_type builtin --report-interval-iters 2 "
    "--num-save-attention 0 --num-save-ctc 0 --preprocess-conf {data}/specaug.yaml"
)
CONFORMER = (
    "--model-module espnet.nets.pytorch_backend.e2e_asr_conformer:E2E --use-cnn-module true "
    "--cnn-module-kernel 3 --macaron-style true"
)
DECODE_COMMAND = (
    "asr_recog --ngpu 0 --backend pytorch --beam-size 2 --batchsize 0 "
    "--model {out}/snapshot.ep.3 --recog-json {data}/asr_valid.json "
    "--result-label {out}/decoded.json"
)


def copy_without_reporting(package, directory):
    """Copy `package` to `directory`, with the edits that docs/porting.md describes."""
    nets = shutil.copytree(package, directory / "espnet") / "nets" / "pytorch_backend"
    model, transformer = nets / "e2e_asr.py", nets / "e2e_asr_transformer.py"
    transformer.write_text(
        re.sub("from .* import PlotAttentionReport", "", transformer.read_text())
    )
    source = re.sub(r"(?m)^(import chainer|from chainer import reporter)$", "", model.read_text())
    model.write_text(re.sub(r"(?ms)^class Reporter\(.*?(?=^class )", REPORTER, source))
    return directory


@contextlib.contextmanager
def serve_release(version, directory):
    """Start servers for one release of ESPnet: unedited, and edited to run without Chainer."""
    installed = importlib.metadata.distribution("espnet").locate_file("")
    tree = install_release(version) if version else installed
    recipes.write_corpora(directory, sizes=(("train", 20), ("valid", 3)))
    (directory / "train.py").write_text(SCRIPT)
    edited = copy_without_reporting(tree / "espnet", directory / "edited")
    espnet = recipes.EspnetServer(directory, version)
    with subprocess.Popen(
        [sys.executable, "-P", Path(__file__).with_name("script_runner.py")],
        env=recipes.build_environment(edited),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as runner:

        def run_script(snapshot, stop_batch_count=None):
            request = [str(directory / "train.py"), str(snapshot), stop_batch_count]
            print(json.dumps(request), file=runner.stdin, flush=True)
            return int(runner.stdout.readline())

        yield SimpleNamespace(espnet=espnet, run_script=run_script)
    espnet.close()


@pytest.fixture(scope="module")
def get_release(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        yield functools.cache(
            lambda version: stack.enter_context(
                serve_release(version, tmp_path_factory.mktemp("porting"))
            )
        )


def read_results(directory, best_filename="model.acc.best"):
    """Return what averaging and decoding read, with the plain `torch.load` that they call."""
    snapshots = {p.name: torch.load(p)["model"] for p in directory.glob("snapshot.ep.*")}
    weights = snapshots | {best_filename: torch.load(directory / best_filename)}
    return {name: recipes.serialize_weights(value) for name, value in weights.items()}


def read_scores(directory):
    """Return the validation values in `log` by epoch, as `average_checkpoints.py` finds them."""
    return {
        entry["epoch"]: {key: value for key, value in entry.items() if "validation" in key}
        for entry in recipes.read_log(directory)
        if "validation/main/acc" in entry
    }


@pytest.mark.parametrize(
    ("version", "options"),
    [
        ("0.9.6", "--sortagrad 2 --transformer-warmup-steps 5"),
        ("0.9.6", f"{CONFORMER} --opt adam --weight-decay 0.01 --n-iter-processes 1"),
        (None, "--batch-bins 900 --batch-size 0 --transformer-warmup-steps 5"),
        (None, f"{CONFORMER} --transformer-warmup-steps 5 --sortagrad -1"),
    ],
    ids=["0.9.6-transformer", "0.9.6-conformer", "installed-transformer", "installed-conformer"],
)
def test_documented_loop_matches_trainer_across_stop_and_decodes(
    get_release, version, options, tmp_path
):
    release = get_release(version)
    trained, ported = tmp_path / "trained", tmp_path / "ported"
    release.espnet.train("asr_transformer", trained, f"{COMMON_OPTIONS} {options}")
    shutil.copytree(trained, ported)

    assert release.run_script(ported / "snapshot.ep.1", stop_batch_count=3) == 1
    summary = summarize_snapshot(ported / "latest.snapshot")
    assert (summary.epoch, summary.position, summary.why_not_exact) == (1, 3, [])
    assert load_snapshot(ported / "latest.snapshot")["updater"]["gradients"]["model"]
    assert release.run_script(ported / "latest.snapshot") == 0

    assert "loop" in load_snapshot(ported / "snapshot.ep.3")
    assert read_results(ported) == read_results(trained)
    scores, trainer_scores = read_scores(ported), read_scores(trained)
    assert list(scores) == [1, 2, 3]
    assert len(trainer_scores) >= 2 and trainer_scores.items() <= scores.items()
    for name in ("log", "snapshot.ep.2", "snapshot.ep.3"):
        (backup,) = ported.glob(f"replaced.*/{name}")
        assert backup.read_bytes() == (trained / name).read_bytes()

    release.espnet.run(DECODE_COMMAND, ported)
    decoded = json.loads((ported / "decoded.json").read_text())["utts"]
    assert [bool(entry["output"][0]["rec_tokenid"]) for entry in decoded.values()] == [True] * 3


def test_documented_loop_follows_eps_decay_and_early_stopping(get_release, tmp_path):
    release = get_release(None)
    trained, ported = tmp_path / "trained", tmp_path / "ported"
    options = "--epochs 20 --criterion loss --eps 1e-3 --eps-decay 0.5 --report-interval-iters 100"
    release.espnet.train("asr_rnn", trained, f"{COMMON_OPTIONS} {options}")
    ported.mkdir()
    for name in ("model.json", "snapshot.ep.2"):
        shutil.copy(trained / name, ported)

    assert release.run_script(ported / "snapshot.ep.2") == 0

    expected = read_results(trained, "model.loss.best")
    del expected["snapshot.ep.1"]
    assert read_results(ported, "model.loss.best") == expected
    last_snapshots = [d / f"snapshot.ep.{max(read_scores(ported))}" for d in (trained, ported)]
    eps_values = [torch.load(p)["optimizer"]["param_groups"][0]["eps"] for p in last_snapshots]
    assert eps_values[0] == eps_values[1] < 1e-3
    assert 2 < max(read_scores(ported)) < 20
