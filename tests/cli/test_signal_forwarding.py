"""`run --auto-resume` outlives the shells between it and a trainer."""

import os
import shlex
import signal
import subprocess
import sys

import pytest

from tests.legacy.recipes import RUN_COMMAND

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="`run` forks only on Linux")

SLOW_SAVING_TRAINER = """
import signal, time
signal.pthread_sigmask(signal.SIG_BLOCK, signals := [signal.SIGTERM, signal.SIGUSR1])
print(flush=True)
number = signal.sigtimedwait(signals, 60).si_signo
time.sleep(0.5)
open("saved", "w").write(str(number))
"""


@pytest.mark.parametrize(
    ("kill", "signal_number"), [(os.killpg, signal.SIGTERM), (os.kill, signal.SIGUSR1)]
)
def test_run_waits_for_trainer_after_process_or_group_signal(tmp_path, kill, signal_number):
    script = f"({shlex.join([sys.executable, '-c', SLOW_SAVING_TRAINER])}; true); touch next_stage"
    command = [*RUN_COMMAND, "--auto-resume", "bash", "-c", script]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, process_group=0) as job:
        job.stdout.readline()
        kill(job.pid, signal_number)
        assert job.wait(60) == 128 + signal_number
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {
        "saved": f"{signal_number:d}"
    }


def test_run_waits_for_trainer_after_sigusr1_then_sigterm(tmp_path):
    script = f"({shlex.join([sys.executable, '-c', SLOW_SAVING_TRAINER])}; true); touch next_stage"
    command = [*RUN_COMMAND, "--auto-resume", "bash", "-c", script]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, process_group=0) as job:
        job.stdout.readline()
        os.kill(job.pid, signal.SIGUSR1)
        os.killpg(job.pid, signal.SIGTERM)
        assert job.wait(60) == 128 + signal.SIGUSR1
    assert [path.name for path in tmp_path.iterdir()] == ["saved"]


@pytest.mark.parametrize(("script", "status"), [("exit 0", 0), ("exit 7", 7), ("kill -9 $$", 137)])
def test_run_exits_with_status_of_command(script, status):
    assert subprocess.run([*RUN_COMMAND, "--auto-resume", "sh", "-c", script]).returncode == status
