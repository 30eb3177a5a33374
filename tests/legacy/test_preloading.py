"""Reading data.json in other processes, and block by block."""

import io
import json
import os
import random
import signal
import subprocess
import sys

import pytest

from chainer_compat.core.background_read import start_read, take_result
from chainer_compat.corpus.manifest import scan
from chainer_compat.legacy.dictionary import token_lists
from chainer_compat.legacy.patches.preloading import MIN_FILE_BYTES
from tests.legacy.recipes import RUN_COMMAND

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")

# Prints the token lists and an entry of its --train-json.
PROGRAM = """
import argparse, configargparse, sys
from chainer_compat.corpus.manifest import opening
from chainer_compat.legacy.dictionary import token_checks, token_lists
from chainer_compat.legacy.parts import startup

opening.scan_manifest = token_lists.scan_token_pairs = None  # Only another process can read.
path = sys.argv[-1].removeprefix("--train-json=")
arguments = argparse.Namespace(train_json=path)
token_checks.check_training(arguments)
startup._is_data_path_upstream = lambda trainer: True
with open(path, "rb") as file:
    print(arguments.output_token_lists, startup._JsonProxy(None).load(file)["utts"]["u"]["output"])
"""


@pytest.fixture
def path(tmp_path):
    (tmp_path / "data.json").write_bytes(b"first")
    return tmp_path / "data.json"


def test_result_is_returned_once_and_only_for_its_file(path):
    start_read("text", str(path), lambda file: (file.read(), os.getpid()))
    assert take_result("text", path.parent.stat()) is None
    content, pid = take_result("text", path.stat())
    assert content == b"first" and pid != os.getpid()
    assert take_result("text", path.stat()) is None


def test_result_is_ignored_after_file_is_rewritten(path):
    start_read("text", str(path), lambda file: file.read())
    path.write_bytes(b"second")
    assert take_result("text", path.stat()) is None


@pytest.mark.parametrize("read", [json.load, lambda file: signal.raise_signal(signal.SIGKILL)])
def test_failed_read_has_no_result_and_prints_nothing(path, capfd, read):
    start_read("text", str(path), read)
    assert take_result("text", path.stat()) is None
    assert capfd.readouterr() == ("", "")


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="preloading needs a second CPU")
@pytest.mark.parametrize("separator", [" ", "="])
def test_large_training_data_is_read_by_other_processes(path, separator):
    output = [{"token": "a", "tokenid": "2"}]
    path.write_text(json.dumps({"utts": {"u": {"output": output}}}) + " " * MIN_FILE_BYTES)
    command = [
        *RUN_COMMAND,
        sys.executable,
        "-c",
        PROGRAM,
        *f"--train-json{separator}{path}".split(),
    ]
    assert subprocess.check_output(command, text=True) == f"{[['', '', 'a']]} {output}\n"


@pytest.mark.parametrize("seed", range(10))
def test_sampled_token_pairs_cover_every_id(monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(token_lists, "_SAMPLED_UTTERANCES", 4)
    monkeypatch.setattr(scan, "BLOCK_BYTES", 1 << rng.randint(9, 13))
    words = [*map(str, range(2, 300)), "x", "-1", str(2**30)]
    rows = [rng.choices(words, k=rng.randint(0, 4)) for _ in range(200)]
    utts = {
        f"u{index}": {
            "output": [{"tokenid": " ".join(row), "token": " ".join(f"t{w}" for w in row)}]
        }
        for index, row in enumerate(rows)
    }
    (pairs,) = token_lists.scan_token_pairs(io.BytesIO(json.dumps({"utts": utts}).encode()))
    assert pairs.keys() == {(int(w), f"t{w}") for row in rows for w in row if w in words[:-3]}
