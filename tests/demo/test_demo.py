import json
import subprocess
import sys

import torch

from chainer_compat import load_snapshot

# None in sys.modules makes Python treat a package as not installed.
WITHOUT_CHAINER = (
    "import sys; sys.modules['chainer'] = None; from chainer_compat.cli.app import main; main()"
)


def run_python(*arguments):
    return subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)


def test_demo_resumes_exactly_with_equal_weights_in_both_loops(tmp_path):
    under_chainer = run_python(
        "-m", "chainer_compat", "demo", "--json", "--out", tmp_path / "chainer"
    )
    assert under_chainer.returncode == 0, under_chainer.stderr
    result = json.loads(under_chainer.stdout)
    assert result["chainer"] and result["weights_equal"] and result["losses_equal"]
    assert result["epoch_losses"][-1] < result["epoch_losses"][0] / 4
    assert result["stopped_at_epoch"] % 1

    plain = run_python("-c", WITHOUT_CHAINER, "demo", "--out", tmp_path / "plain")
    assert plain.returncode == 0, plain.stderr
    assert "Chainer is not installed" in plain.stdout
    assert "Weights equal" in plain.stdout

    last_snapshot = "resumed/snapshot.iter.80"
    before_port = load_snapshot(tmp_path / "chainer" / last_snapshot)["model"]
    after_port = torch.load(tmp_path / "plain" / last_snapshot)["model"]
    torch.testing.assert_close(before_port, after_port, rtol=0, atol=0)


def test_demo_rejects_nonempty_output_directory(tmp_path):
    (tmp_path / "data.json").write_text("existing")
    result = run_python("-m", "chainer_compat", "demo", "--out", tmp_path)
    assert (result.returncode, (tmp_path / "data.json").read_text()) == (2, "existing")
    assert "not empty" in result.stderr
