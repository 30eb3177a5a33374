import contextlib
import json
import os
import pty
import subprocess
import sys

import kaldiio
import numpy as np
import pytest

from tests.corpora import VOCABULARY_SIZE, write_corpus, write_mode_corpus

COMMAND = [sys.executable, "-m", "chainer_compat", "check"]
MARKUP = "[bold]a[/red]:smile:\x1b[31m"
EXPECTED_ERRORS = {
    "missing file": ["utt0000001"],
    "corrupt file": ["utt0000002"],
    "shape differs": ["utt0000003", "utt0000004"],
    "NaN or infinite values": ["utt0000005", "utt0000299"],
    "empty target": ["utt0000006", MARKUP],
    "token outside the vocabulary": ["utt0000007", "utt0000008", "utt0000299"],
    "refused": ["utt0000009"],
    "malformed entry": ["utt0000010", "utt0000011", "utt0000012"],
}


def run_check(directory, *arguments):
    environment = os.environ | {"FORCE_COLOR": "1"}
    return subprocess.run(
        [*COMMAND, *arguments], cwd=directory, env=environment, capture_output=True, text=True
    )


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("corpus")
    utterances = write_corpus(directory, "npy", 300, (30, 39), 4)
    xs, ys = ([entry[side][0] for entry in utterances.values()] for side in ("input", "output"))
    (directory / "cut.npy").write_bytes((directory / xs[2]["feat"]).read_bytes()[:-4])
    np.save(directory / "nan.npy", np.full(xs[5]["shape"], np.nan))
    np.save(directory / "inf.npy", np.full(xs[299]["shape"], -np.inf))
    for n, feat in {1: "dump/gone.npy", 2: "cut.npy", 5: "nan.npy", 299: "inf.npy"}.items():
        xs[n]["feat"] = feat
    xs[3]["shape"][0] += 1
    xs[9]["feat"] = f"cat {xs[9]['feat']} |"
    xs[12]["shape"] = "wide"
    texts = {4: "1 2 3", 6: "", 7: f"1 {VOCABULARY_SIZE}", 8: "-1 2", 10: "a b", 299: "1 99999"}
    for n, text in texts.items():
        ys[n]["tokenid"] = text
    utterances["utt0000011"] = {"input": "nonsense"}
    utterances[MARKUP] = utterances["utt0000006"]
    (directory / "bad.json").write_text(json.dumps({"utts": utterances}))
    return directory


def test_valid_corpus_passes(directory):
    result = run_check(directory, "data.json")
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout == "No errors in 300 utterances.\n"


@pytest.mark.parametrize("jobs", ["1", "2"])
def test_json_report_groups_all_errors_by_cause(directory, jobs):
    result = run_check(directory, "bad.json", "--json", "--jobs", jobs)
    report = json.loads(result.stdout)
    assert (result.returncode, result.stderr) == (1, "")
    assert (report["utterances"], report["faulty_utterances"]) == (301, 14)
    assert {
        c: [f["utterance"] for f in found] for c, found in report["faults"].items()
    } == EXPECTED_ERRORS


def test_text_report_escapes_markup_and_control_characters(directory):
    result = run_check(directory, "bad.json")
    assert result.returncode == 1
    assert "\x1b" not in result.stdout
    assert "  [bold]a[/red]:smile:\\x1b[31m: target1 has no tokens" in result.stdout
    assert f"dump/gone.npy: no such file (relative path, tried from {directory})" in result.stdout
    assert result.stdout.splitlines()[-1].startswith("Errors in 14 of 301 utterances")


def test_allow_commands_and_vocab_size_change_reported_errors(directory):
    result = run_check(
        directory, "bad.json", "--json", "--allow-commands", "--vocab-size", "100000"
    )
    errors = json.loads(result.stdout)["faults"]
    assert "refused" not in errors
    assert [f["utterance"] for f in errors["token outside the vocabulary"]] == ["utt0000008"]


def collect_error_details(directory, utterances):
    (directory / "data.json").write_text(json.dumps({"utts": utterances}))
    groups = json.loads(run_check(directory, "data.json", "--json").stdout)["faults"].values()
    return {error["utterance"]: error["detail"] for errors in groups for error in errors}


def test_shape_is_parsed_in_every_notation(tmp_path):
    utterances = write_corpus(tmp_path, "npy", 3, (30, 30), 4)
    shapes = ("30,4", ["30", "4"], "31,4")
    for entry, shape in zip(utterances.values(), shapes, strict=True):
        entry["input"][0]["shape"] = shape
        entry["output"][0] |= {"tokenid": "1 2", "shape": "2,31"}
    ((uttid, detail),) = collect_error_details(tmp_path, utterances).items()
    assert uttid == "utt0000002" and detail.endswith("is [30, 4], the manifest says [31, 4]")


def test_inconsistent_stream_names_are_reported(tmp_path):
    utterances = write_corpus(tmp_path, "npy", 7, (30, 30), 4)
    entries = list(utterances.values())
    entries[0]["output"] = []
    entries[1]["input"][0]["name"] = "fbank"
    entries[2]["output"] *= 2
    entries[3] |= {"category": "unlabelled", "output": []}
    majority = "but most have input 'input1', output 'target1'"
    assert collect_error_details(tmp_path, utterances) == {
        "utt0000000": f"the entry has input 'input1', {majority}",
        "utt0000001": f"the entry has input 'fbank', output 'target1', {majority}",
        "utt0000002": "the entry uses a name twice: "
        "input 'input1', output 'target1', output 'target1'",
    }


def test_preprocess_conf_accepts_preprocessed_shapes(tmp_path):
    utterances = write_corpus(tmp_path, "plain ark", 2, dim=4)
    for entry in utterances.values():
        entry["input"][0]["shape"][1] = 12
    (tmp_path / "data.json").write_text(json.dumps({"utts": utterances}))
    (tmp_path / "deltas.yaml").write_text("process:\n  - type: delta\n")
    assert run_check(tmp_path, "data.json").returncode == 1
    assert run_check(tmp_path, "data.json", "--preprocess-conf", "deltas.yaml").returncode == 0


@pytest.mark.parametrize(
    "arguments",
    [["gone.json"], ["cut.npy"], ["data.json", "-j", "0"], ["data.json", "--preprocess-conf", "x"]],
)
def test_invalid_argument_prints_one_line(directory, arguments):
    result = run_check(directory, *arguments)
    assert (result.returncode, result.stdout) == (2, "")
    assert result.stderr.startswith("error: ") and result.stderr.count("\n") == 1


def test_progress_bar_is_shown_on_terminal(directory):
    controller, terminal = pty.openpty()
    environment = os.environ | {"TERM": "xterm"}
    with subprocess.Popen([*COMMAND, "data.json"], cwd=directory, env=environment, stderr=terminal):
        os.close(terminal)
        output = b""
        with contextlib.suppress(OSError):  # Linux raises EIO once the other end is closed.
            while block := os.read(controller, 4096):
                output += block
    os.close(controller)
    assert b"Checking" in output and b"300/300" in output


def test_help_has_example(directory):
    assert "chainer-compat check dump/" in run_check(directory, "--help").stdout


def test_inconsistent_width_and_vocabulary_are_reported(tmp_path):
    utterances = write_corpus(tmp_path, "npy", 12, (30, 30), 4)
    entries = list(utterances.values())
    for name, shape in (("wide", (30, 5)), ("x", 8), ("long_x", 9)):
        np.save(tmp_path / name, np.ones(shape))
    for entry in entries:
        entry["input"].append({"name": "input2", "feat": "x.npy", "filetype": "npy", "shape": [8]})
    for entry in entries[:2]:
        entry["input"][0] |= {"feat": "wide.npy", "shape": [30, 5]}
    entries[1]["category"] = "its own"
    entries[2]["output"][0]["shape"][1] *= 2
    entries[3]["output"][0]["shape"].pop()
    del entries[4]["input"][0]["shape"], entries[5]["output"][0]["shape"]
    entries[6]["input"][1] |= {"feat": "long_x.npy", "shape": [9]}
    del entries[7]["input"][1]["shape"]
    assert list(dict(sorted(collect_error_details(tmp_path, utterances).items())).values()) == [
        *["input1 has frames of shape [5], but most have frames of shape [4]"] * 2,
        "target1 has a vocabulary of 10000, but most have a vocabulary of 5000",
        "target1 has no vocabulary size, but most have a vocabulary of 5000",
        "input1 has no shape, which batching needs",
        "target1 has no shape, which batching needs",
        "input2 has 9 values, but most have 8 values",
    ]


@pytest.mark.parametrize("mode", ["tts", "mt", "vc"])
def test_valid_corpus_passes_in_each_mode(tmp_path, mode):
    utterances = write_mode_corpus(tmp_path, mode, 5)
    for entry in utterances.values():
        entry["output"] += entry["input"][1:] if mode == "vc" else []
    assert collect_error_details(tmp_path, utterances) == {}


def test_shape_preserving_preprocessing_failure_is_reported(tmp_path):
    write_corpus(tmp_path, "plain ark", 2, dim=4)
    kaldiio.save_ark(str(tmp_path / "cmvn.ark"), {"utt0000000": np.ones((2, 5))})
    (tmp_path / "utt2spk").write_text("utt0000000 utt0000000\nutt0000001 unheard\n")
    (tmp_path / "a.yaml").write_text(
        "process: [{type: cmvn, stats: cmvn.ark, filetype: ark, utt2spk: utt2spk}]"
    )
    result = run_check(tmp_path, "data.json", "--preprocess-conf", "a.yaml")
    assert "preprocessing failed (1)" in result.stdout and "unheard" in result.stdout
