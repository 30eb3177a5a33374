"""Compares this package's preprocessing with an ESPnet release that runs in a subprocess."""

import pickle
import subprocess

import numpy as np

from chainer_compat.preprocess import Transformation
from tests.preprocess import oracle_server
from tests.preprocess.oracle_server import decode_array, encode_array, run_transform

LIBROSA_DEPENDENT_TYPES = ("fbank", "stft2fbank", "speed_perturbation")


class Oracle:
    def __init__(self, python, tree, is_old, has_old_librosa=False):
        self.is_old = is_old
        self.has_old_librosa = has_old_librosa
        command = [python, "-I", oracle_server.__file__, tree]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def request_result(self, steps, *request):
        pickle.dump(({"process": steps}, *request), self.process.stdin, protocol=4)
        self.process.stdin.flush()
        reply = pickle.load(self.process.stdout)
        assert not isinstance(reply, str), reply
        return reply

    def assert_matches(self, steps, xs, seed=0, uttids=None, tolerance=2e-6, **kwargs):
        """Assert the same draws, types and values, to `tolerance` times the largest value."""
        request = [encode_array(x) for x in xs], uttids, kwargs, seed
        expected = self.request_result(steps, *request)
        assert_result_matches(steps, request, expected, tolerance, self.has_old_librosa)


def assert_result_matches(steps, request, expected, tolerance, old_librosa):
    """Run `steps` on `request`, and compare with `expected`, a result of `run_transform`."""
    option = {"old_librosa": True} if old_librosa else {}
    steps = [step | option if step["type"] in LIBROSA_DEPENDENT_TYPES else step for step in steps]
    results, draws = run_transform(Transformation({"process": steps}), *request)
    expected_results, expected_draws = expected
    assert draws == expected_draws
    for pair in zip(results, expected_results, strict=True):
        actual, desired = map(decode_array, pair)
        assert (actual.dtype, actual.shape) == (desired.dtype, desired.shape)
        margin = tolerance * np.abs(desired).max(initial=0)
        np.testing.assert_allclose(actual, desired, rtol=0, atol=margin)
