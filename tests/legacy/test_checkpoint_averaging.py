"""An averaging script writes the true mean, for every form of its two statements."""

import argparse
import ast
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from chainer_compat.legacy.importing.checkpoint_averaging import rewrite_averaging
from tests.legacy.recipes import RUN_COMMAND

# It has the structure of ESPnet's script, which no release on PyPI contains.
SCRIPT = """
def average(snapshots, args):
    avg = None
    for states in snapshots[-args.num:]:
        if avg is None:
            avg = {start}
        else:
            for k in avg:
                {add}
    for k in avg:
        {divide}
    return avg
"""
UPSTREAM_STATEMENTS = {
    "start": "states",
    "add": "avg[k] += states[k]",
    "divide": "avg[k] /= args.num",
}
EDITS = [
    {},
    {"start": "{k: v.clone() for k, v in states.items()}"},
    {"add": "avg[k] = avg[k] + states[k]"},
    {"add": "avg[k].add_(states[k])"},
    {"divide": "avg[k] = avg[k] / float(args.num)"},
    {"divide": "avg[k] = torch.true_divide(avg[k], args.num)"},
    {"divide": "avg[k].div_(args.num)"},
    {"divide": "avg[k] /= len(snapshots[-args.num:])"},
    {"divide": "if k != 'count': avg[k] /= args.num\n        else: avg[k] //= args.num"},
]


def run_averaging(snapshots, num, edit=None, path="utils/average_checkpoints.py"):
    module, names = (
        ast.parse(SCRIPT.format_map(UPSTREAM_STATEMENTS | (edit or {}))),
        {"torch": torch},
    )
    rewrite_averaging(module, path)
    exec(compile(module, path, "exec"), names)
    return names["average"](snapshots, argparse.Namespace(num=num))


def make_weights(value):
    tied = torch.full((2,), float(value))
    return {
        "embedding": tied,
        "output": tied.detach(),
        "half": torch.tensor(value * 512, dtype=torch.float16),
        "count": torch.tensor(value, dtype=torch.int8),
        "mask": torch.tensor([True, False]),
    }


@given(
    st.lists(st.integers(0, 120), min_size=1, max_size=5), st.integers(1, 7), st.sampled_from(EDITS)
)
def test_average_is_true_mean_in_original_dtype(values, num, edit):
    result = run_averaging(list(map(make_weights, values)), num, edit)
    mean = np.mean(values[-num:])
    assert result["embedding"].tolist() == result["output"].tolist() == pytest.approx([mean] * 2)
    assert result["half"].item() == pytest.approx(mean * 512, rel=1e-3)
    assert (result["count"].item(), result["mask"].tolist()) == (int(mean), [True, False])
    assert [w.dtype for w in result.values()] == [w.dtype for w in make_weights(0).values()]


def test_average_of_chainer_arrays_handles_integer_counters():
    snapshots = [{"W": np.full(2, n, np.float32), "N": np.array(n)} for n in (1, 2, 5)]
    result = run_averaging(snapshots, 10)
    assert (result["W"].dtype, result["N"]) == (np.float32, 2)
    np.testing.assert_allclose(result["W"], 8 / 3)


def test_unrecognized_sum_is_kept_with_warning(capsys):
    snapshots = [{"W": torch.ones(1)} for _ in range(3)]
    result = run_averaging(snapshots, 4, {"start": "{k: torch.zeros(1) for k in states}"})
    assert result["W"].item() == 0.5
    assert "average_checkpoints.py:11: warning: dividing by --num" in capsys.readouterr().err


def test_non_averaging_script_is_not_rewritten():
    assert run_averaging([{"W": np.ones(1)}], 4, path="utils/compute_cmvn.py")["W"] == 0.25


@pytest.mark.parametrize(
    "arguments",
    [
        ["utils/average_checkpoints.py"],
        ["-m", "utils.average_checkpoints"],
        ["-c", "import utils.average_checkpoints"],
    ],
)
def test_run_rewrites_script_without_editing_it(tmp_path, arguments):
    (tmp_path / "espnet").mkdir()
    (tmp_path / "espnet/__init__.py").touch()
    (tmp_path / "utils").mkdir()
    script = tmp_path / "utils/average_checkpoints.py"
    source = SCRIPT.format_map(UPSTREAM_STATEMENTS) + (
        "import argparse, numpy\n"
        "snapshots = [{'W': numpy.array(n)} for n in (1.0, 2.0, 6.0)]\n"
        "print(average(snapshots, argparse.Namespace(num=10))['W'])\n"
    )
    script.write_text(source)
    command = [*RUN_COMMAND, sys.executable, *arguments]
    assert subprocess.check_output(command, cwd=tmp_path, text=True) == "3.0\n"
    assert script.read_text() == source
