"""Comparisons with stored results of ESPnet 0.9.6 on librosa 0.7.2 and resampy 0.2.2."""

from pathlib import Path

import numpy as np
import pytest

from chainer_compat.preprocess.registry import BUILTIN_CLASSES
from tests.preprocess.oracle import assert_result_matches
from tests.preprocess.oracle_server import encode_array
from tests.preprocess.results_of_2020 import CASES, RESULTS_PATH, write_input_files
from tests.preprocess.support import make_transformation

# The inputs of `features_of_2020.npz`.
SAMPLES = (np.arange(900) ** 2 % 2001 - 1000).astype(np.int16)
STEPS = {
    "faster": {"type": "speed_perturbation", "lower": 1.1, "upper": 1.1},
    "slower": {"type": "speed_perturbation", "lower": 0.9, "upper": 0.9, "res_type": "kaiser_fast"},
    "odd_fbank": {"type": "fbank", "fs": 8000, "n_mels": 23, "n_fft": 255, "n_shift": 80},
}


@pytest.mark.parametrize("name", STEPS)
def test_features_match_2020_only_with_old_librosa(name):
    with np.load(Path(__file__).with_name("features_of_2020.npz")) as stored:
        expected = stored[name]
    old, new = (
        make_transformation(STEPS[name] | {"old_librosa": o})(SAMPLES) for o in (True, False)
    )
    margin = 1e-5 * np.abs(expected).max()
    assert np.abs(old - expected).max() < margin < np.abs(new - expected).max() / 100


@pytest.fixture
def input_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_input_files()


@pytest.mark.parametrize("name", CASES)
def test_step_matches_stored_result_of_2020(input_files, name):
    with np.load(RESULTS_PATH) as stored:
        expected = [encode_array(stored[name])], tuple(stored[f"{name}_draws"])
    case = CASES[name]
    request = case.make_request()
    assert_result_matches(case.steps, request, expected, case.tolerance, old_librosa=True)


def test_stored_results_cover_every_builtin_step(input_files):
    steps = [step for case in CASES.values() for step in case.steps]
    covered = {type(make_transformation(step).functions[0]).__name__ for step in steps}
    assert covered == {path.partition(":")[2] for path in BUILTIN_CLASSES}
