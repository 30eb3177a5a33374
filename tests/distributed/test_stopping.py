import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import torch


def test_signal_to_one_rank_stops_all_and_resume_is_exact(tmp_path):
    result = subprocess.run(
        [sys.executable, "-m", "tests.distributed.stopping_job", tmp_path],
        cwd=Path(__file__).parents[2],
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    reports = [line for line in result.stdout.splitlines() if line.startswith("[[")]  # Skips gloo.
    reference, in_step, in_validation, last = map(json.loads, reports)
    stopped = [128 + signal.SIGUSR1] * 2
    assert reference == last == [[0, 0], [12, 12]], result.stderr
    assert in_step == [stopped, [2, 2]], result.stderr
    assert in_validation[0] == stopped and 8 in in_validation[1], result.stderr
    expected = torch.load(tmp_path / "reference/weights.0")
    for rank in range(2):
        weights = torch.load(tmp_path / f"resumed/weights.{rank}")
        torch.testing.assert_close(weights, expected, rtol=0, atol=0)
