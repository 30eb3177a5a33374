import subprocess
import sys

import pytest

import chainer_compat

COMMANDS = ["setup", "doctor", "install-chainer", "run", "demo", "check", "batches", "inspect"]
COMMANDS += ["relocate"]


def run_cli(*arguments):
    """Run the CLI, and return the result and the names of the imported modules."""
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "chainer_compat", *arguments],
        capture_output=True,
        text=True,
    )
    return result, {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_example_and_imports_no_torch(command):
    result, imported = run_cli(command, "--help")
    assert result.returncode == 0
    assert "Example" in result.stdout
    assert "\x1b" not in result.stdout
    assert "typer" in imported
    assert not imported & {"torch", "numpy"}


def test_version_imports_no_torch():
    result, imported = run_cli("--version")
    assert result.stdout == f"chainer-compat {chainer_compat.__version__}\n"
    assert "torch" not in imported


@pytest.mark.parametrize("arguments", [["check"], ["batches", "--nonsense"], ["nonsense"]])
def test_usage_error_prints_one_line(arguments):
    result = subprocess.run(
        [sys.executable, "-m", "chainer_compat", *arguments], capture_output=True, text=True
    )
    assert (result.returncode, result.stdout, len(result.stderr.splitlines())) == (2, "", 1)


def test_public_names_import_without_chainer():
    script = "import sys; sys.modules['chainer'] = None; from chainer_compat import *"
    script += "; from chainer_compat.samplers import *"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_missing_torch_error_gives_install_command():
    script = "import sys; sys.modules['torch'] = None; from chainer_compat import ChainerDataLoader"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "ChainerDataLoader needs torch; get it with `pip install torch`" in result.stderr
