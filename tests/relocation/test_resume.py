"""A relocated run is the same experiment."""

import contextlib
import json
import subprocess
import sys

import kaldiio
import numpy as np
import pytest

from chainer_compat.training.auto_resume.moves import Move, find_moves, record_move
from chainer_compat.training.auto_resume.settings_diff import describe_differences
from chainer_compat.training.state.file_identity import identify_file
from tests.legacy import recipes


def test_relocated_run_resumes_exactly_under_auto_resume(tmp_path):
    def train(directory, name, epoch_count, flags=""):
        server.corpus_directory = directory
        flags += " --preprocess-conf {data}/preprocess.yaml --num-save-attention 0"
        flags += " --report-interval-iters 2"
        return server.train("asr_rnn", directory / name, f"{flags} --epochs {epoch_count}")

    old, new = tmp_path / "old", tmp_path / "deeper/né w"
    old.mkdir(), new.parent.mkdir()
    recipes.write_corpora(old, sizes=(("train", 8), ("valid", 2)))
    count = recipes.FEATURE_COUNT
    kaldiio.save_mat(f"{old}/cmvn.ark", np.array([[1.0] * count + [9], [20.0] * count + [0]]))
    steps = (old / "specaug.yaml").read_text() + f"  - {{type: cmvn, stats: {old}/cmvn.ark}}\n"
    (old / "preprocess.yaml").write_text(steps)
    with contextlib.closing(recipes.EspnetServer(old, flags=["--auto-resume"])) as server:
        for name, epoch_count in (("uninterrupted", 2), ("automatic", 1), ("explicit", 1)):
            train(old, name, epoch_count)
        old.rename(new)
        subprocess.run([sys.executable, "-m", "chainer_compat", "relocate", new], check=True)
        stored = json.loads((new / "automatic/model.json").read_text())
        assert stored[2]["train_json"] == f"{new}/asr_train.json"
        assert "Resuming from" in train(new, "automatic", 2)
        train(new, "explicit", 2, "--resume {out}/snapshot.ep.1")
    for name in ("automatic", "explicit"):
        assert recipes.read_results(new / name) == recipes.read_results(new / "uninterrupted")


@pytest.mark.parametrize(
    ("saved", "current", "is_same"),
    [
        ("/absent/a/noise", "/absent/b/noise", True),
        ("/absent/a/noise", "/absent/c/noise", True),
        ("scp:/absent/a/x.scp", "scp:/absent/c/x.scp", True),
        ("scp:/absent/a/x.scp", "ark:/absent/c/x.scp", False),
        ("/absent/a/noise", "/absent/c/music", False),
        ("/absent/ab/noise", "/absent/cb/noise", False),
        ("/absent/c/noise", "/absent/a/noise", False),
    ],
)
def test_setting_may_differ_only_by_recorded_moves(tmp_path, saved, current, is_same):
    (recipe := tmp_path / "recipe").mkdir()
    record_move(tmp_path, Move("/absent/a", "/absent/b"))
    record_move(recipe, Move("/absent/b", "/absent/c"))
    moves = find_moves(recipe / "exp/snapshot.ep.1")
    changes = describe_differences({"--x": {"y": saved}}, {"--x": {"y": current}}, 0, moves=moves)
    assert (changes == []) == is_same


@pytest.mark.parametrize("line", ["a {}/a.wav", "{}/a.wav", "a sox --x={}/a.wav -r 8 '{}/b' |"])
def test_file_identity_ignores_directories_with_spaces(tmp_path, line):
    def identify_list(name, text):
        (directory := tmp_path / name).mkdir()
        (directory / "a.wav").write_bytes(b"RIFF")
        (directory / "list").write_text(text.replace("{}", str(directory)))
        return identify_file(f"{directory}/list")

    saved = identify_list("old", line)
    assert identify_list("my recipe", line) == saved
    assert identify_list("edited", line.replace("a.wav", "b.wav")) != saved
