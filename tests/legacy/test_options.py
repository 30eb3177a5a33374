"""The options that `run`, `setup` and `enable` share."""

import os
import subprocess
import sys

import pytest

from chainer_compat.legacy import options
from chainer_compat.legacy.options import build_environment
from tests.legacy.recipes import RUN_COMMAND

PRINT_FLAGS = (
    "from chainer_compat.legacy.options import format_active_flags; print(*format_active_flags())"
)


def capture_output(*command):
    result = subprocess.run(command, capture_output=True, text=True)
    return (result.stdout + result.stderr).strip()


@pytest.mark.parametrize(("text", "seconds"), [("90s", 90), ("30m", 1800), ("1.5h10m", 6000)])
def test_duration_requires_unit(text, seconds):
    assert options.SNAPSHOT_EVERY.parse(text) == seconds
    with pytest.raises(ValueError, match="--snapshot-every: expected a time with its unit"):
        options.SNAPSHOT_EVERY.format_value(text[:-1])


def test_flags_reach_job_that_inherits_only_path():
    job = ["sh", "-c", 'exec env -i PATH="$PATH" "$@"', "sh", sys.executable, "-c", PRINT_FLAGS]
    flags = ["--no-legacy-budget", "--keep", "loader", "--keep", "reading"]
    assert capture_output(*RUN_COMMAND, *flags, *job) == "--no-legacy-budget --keep loader,reading"
    assert (
        capture_output(*RUN_COMMAND, *flags, *RUN_COMMAND, "--legacy-budget", "--keep", "all", *job)
        == "--keep all"
    )


def test_option_text_with_separators_round_trips_through_path(monkeypatch):
    monkeypatch.setenv("PATH", build_environment({"CHAINER_COMPAT_EVERY": "1:30=x"})["PATH"])
    assert options.Option("every", "", str, "").get() == "1:30=x"


def test_enable_passes_its_options_to_other_processes():
    script = f"""
import subprocess, sys, chainer_compat
chainer_compat.enable(allow_commands=True, keep="batching", legacy_budget=False)
chainer_compat.enable(legacy_budget=True)
subprocess.run([sys.executable, "-c", {PRINT_FLAGS!r}])
"""
    assert capture_output(sys.executable, "-c", script) == "--allow-commands --keep batching"


def test_errors_name_invalid_option_and_value(monkeypatch):
    assert capture_output(*RUN_COMMAND, "--keep", "laoder", "true").startswith(
        "error: --keep: unknown part 'laoder'; choose from batching, "
    )
    with pytest.raises(TypeError, match="unknown option 'kepe'"):
        options.to_variables({"kepe": "loader"})
    monkeypatch.setitem(os.environ, "CHAINER_COMPAT_LEGACY_BUDGET", "yes")
    with pytest.raises(ValueError, match="CHAINER_COMPAT_LEGACY_BUDGET: expected 1 or 0"):
        options.LEGACY_BUDGET.get()
