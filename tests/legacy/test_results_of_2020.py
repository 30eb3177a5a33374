"""Old ESPnet releases compute the same results as they did on the libraries of 2020."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.legacy.recipes import RUN_COMMAND
from tests.releases import install_release

REFERENCE_DIRECTORY = Path(__file__).with_name("stack_of_2020")


def flatten_json(value, path=""):
    if isinstance(value, dict | list):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return {k: v for key, item in items for k, v in flatten_json(item, f"{path}/{key}").items()}
    return {path: value}


@pytest.mark.parametrize("version", ["0.8.0", "0.9.6"])
def test_features_losses_and_n_best_lists_match_2020(version, tmp_path):
    (tmp_path / "path.sh").touch()  # This makes the probe a recipe's own script.
    probe = shutil.copy(REFERENCE_DIRECTORY / "probe.py", tmp_path)
    variables = {**os.environ, "PYTHONPATH": str(install_release(version)), "OMP_NUM_THREADS": "1"}
    # The probe divides integers itself, which is ambiguous beside 0.9.6.
    flags = ["--torch-version", "1.4"] if version == "0.9.6" else []
    command = [*RUN_COMMAND, *flags, sys.executable, probe, tmp_path / "out"]
    subprocess.run(command, env=variables, check=True)
    actual = flatten_json(json.loads((tmp_path / "out").read_text()))
    expected = flatten_json(json.loads((REFERENCE_DIRECTORY / f"{version}.json").read_text()))
    assert len(expected) > 200
    approximations = {
        k: pytest.approx(v, 2e-5, 2e-6) for k, v in expected.items() if isinstance(v, float)
    }
    assert actual == expected | approximations
