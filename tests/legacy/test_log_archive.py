"""Every submission's `train.log` survives, although the launcher truncates that file."""

import os
import subprocess
import sys
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from chainer_compat.legacy.trainer.log_archive import archive_logs
from tests.legacy.recipes import RUN_COMMAND

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the log is found through /proc")

# Truncates the log, appends the command's output and appends a footer, as Kaldi's run.pl does.
LAUNCHER = """
log=$1; shift
echo "# Started at $(date)" > $log
("$@") 2>> $log >> $log
echo "# Ended (code $?) at $(date)" >> $log
"""
TRAINER = """
import argparse, os, sys
import chainer_compat
chainer_compat.enable()
import espnet

parser = argparse.ArgumentParser()
for flag in ("--outdir", "--resume", "--signal"):
    parser.add_argument(flag)
args = parser.parse_args()
print("output of process", os.getpid(), flush=True)
print("final message", file=sys.stderr, flush=True)
os.kill(os.getpid(), int(args.signal))
"""


def read_archives(log):
    return [path.read_bytes() for path in sorted(log.parent.glob("train.log.*"))]


def wait_until(predicate):
    deadline = time.monotonic() + 30
    while not predicate() and time.monotonic() < deadline:
        time.sleep(0.01)
    return predicate()


@pytest.mark.parametrize("prefix", [RUN_COMMAND, []], ids=["run", "enable"])
def test_log_is_archived_after_exit_signal_or_usage_error(tmp_path, prefix):
    log, expected = tmp_path / "train.log", []
    launcher = [*prefix, "bash", "-c", LAUNCHER, "launcher", log]
    for flags in ("--signal 0", "--signal 9", "--signal 15", "--misspelt"):
        trainer = [sys.executable, "-c", TRAINER, "--outdir", tmp_path / "results", *flags.split()]
        subprocess.run([*launcher, *trainer], check=True)
        expected.append(log.read_bytes())
        assert wait_until(lambda: read_archives(log) == expected)
    assert [b"final message" in text for text in expected] == [True, True, True, False]


def test_run_archives_old_experiments_log_before_launcher_truncates_it(tmp_path):
    log = tmp_path / "exp/asr/train.log"
    log.parent.mkdir(parents=True)
    log.write_bytes(b"from 2020\n")
    subprocess.run(
        [*RUN_COMMAND, "sh", "-c", "cd exp/asr; : > train.log"], cwd=tmp_path, check=True
    )
    assert (log.read_bytes(), read_archives(log)) == (b"", [b"from 2020\n"])


@settings(max_examples=40)
@given(st.lists(st.tuples(st.sampled_from(["ab", "wb"]), st.binary(max_size=3)), max_size=8))
def test_archive_logs_preserves_earlier_contents_as_prefixes(tmp_path_factory, writes):
    log, states = tmp_path_factory.mktemp("logs") / "train.log", []
    for mode, data in writes:
        with log.open(mode) as file:
            file.write(data * 300)
        archive_logs([log, log])
        states.append(log.read_bytes())
    archives = read_archives(log)
    assert all(any(text.startswith(state) for text in archives) for state in states if state)
    assert len(archives) <= 1 + sum(mode == "wb" for mode, _ in writes)


def test_archive_has_permissions_of_log(tmp_path):
    log = tmp_path / "train.log"
    log.touch(0o600)
    log.write_text("private")
    archive_logs([log, tmp_path / "missing/train.log"])
    assert os.stat(f"{log}.1").st_mode == log.stat().st_mode
