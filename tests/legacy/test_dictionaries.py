"""Dictionaries as users save them, and ids that mean other tokens than they did in training."""

import argparse
import builtins
import contextlib
import json
import os
import re
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from chainer_compat.legacy.dictionary import token_checks, token_lists
from chainer_compat.legacy.dictionary.parser import normalize_dictionary, read_dictionary
from tests.legacy import recipes
from tests.training.recipe import extract_espnet_run

QUICK = "--epochs 1 --num-save-attention 0"
TOKENS = ["<unk>", *recipes.TOKENS]
SWAPPED = ["<unk>", *"abcdfe"]


@pytest.fixture(autouse=True)
def restore_open(monkeypatch):
    monkeypatch.setattr(builtins, "open", builtins.open)


def write_dictionary(path, tokens, separator=" ", newline="\n", prefix="", suffix=""):
    lines = (f"{token}{separator}{index}{newline}" for index, token in enumerate(tokens, 1))
    path.write_bytes(f"{prefix}{''.join(lines)}{suffix}".encode())
    return str(path)


def write_manifest(path, *utterances):
    """Each utterance is a list of `(token, tokenid)` strings, one for each output."""
    outputs = ([{"token": token, "tokenid": ids} for token, ids in each] for each in utterances)
    path.write_text(json.dumps({"utts": {f"u{i}": {"output": o} for i, o in enumerate(outputs)}}))
    return str(path)


def renumber_manifest(source, directory, tokens, output_index=0):
    document = json.loads(source.read_text())
    for entry in document["utts"].values():
        output = entry["output"][output_index]
        output["tokenid"] = " ".join(str(tokens.index(t) + 1) for t in output["token"].split())
    (directory / source.name).write_text(json.dumps(document))
    return directory / source.name


def get_training_error(espnet, trainer, output_directory, options):
    espnet.start_training(trainer, output_directory, options)
    assert espnet.wait() == 1
    return (output_directory / "output").read_text().splitlines()[-1]


@given(
    tokens=st.lists(st.text('a7▁</>"\u3000\xa0', min_size=1, max_size=3), min_size=1, max_size=6),
    separator=st.sampled_from([" ", "\t", "   ", " \t"]),
    newline=st.sampled_from(["\n", "\r\n", "\r", " \n", "\n\n"]),
    prefix=st.sampled_from(["", "\ufeff"]),
    suffix=st.sampled_from(["", "\n", "\r\n \r\n"]),
)
def test_read_dictionary_ignores_spacing(
    tmp_path_factory, tokens, separator, newline, prefix, suffix
):
    path = tmp_path_factory.getbasetemp() / "spacing.txt"
    assert (
        read_dictionary(write_dictionary(path, tokens, separator, newline, prefix, suffix))
        == tokens
    )


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"<unk>\t1\nNew York\t2\n", "line 2: expected a token and its id, got 3 fields"),
        (b"<unk>\n\na\n", "line 2: blank line before 'a', whose id may be 2 or 3"),
        ("<unk> 1\né 2\n".encode("latin-1"), "line 2: not UTF-8"),
        ("<unk> 1\n".encode("utf-16"), "line 1: not UTF-8"),
    ],
)
def test_read_dictionary_names_ambiguous_line(tmp_path, contents, message):
    (tmp_path / "dict").write_bytes(contents)
    with pytest.raises(ValueError, match=message):
        read_dictionary(str(tmp_path / "dict"))


def test_normalize_dictionary_changes_what_is_read_but_not_the_file(tmp_path):
    original_open = builtins.open
    normalize_dictionary(write_dictionary(tmp_path / "clean", TOKENS))
    assert builtins.open is original_open
    normalize_dictionary(path := write_dictionary(tmp_path / "dict", TOKENS, "\t"))
    with open(path, encoding="utf-8") as file:
        assert file.read() == (tmp_path / "clean").read_text()
    assert (tmp_path / "dict").read_text().startswith("<unk>\t1\n")


def test_lm_trains_identically_from_unnormalized_dictionary(espnet, tmp_path):
    path = write_dictionary(tmp_path / "dict", TOKENS, "\t", "\r\n", "\ufeff", "\r\n\r\n")
    options = "--epoch 1 --report-interval-iters 2"
    espnet.train("lm", tmp_path / "clean", options)
    espnet.train("lm", tmp_path / "unnormalized", f"{options} --dict {path}")
    assert recipes.read_results(tmp_path / "unnormalized") == recipes.read_results(
        tmp_path / "clean"
    )
    assert json.loads((tmp_path / "unnormalized/model.json").read_text())["dict"] == path


def test_resume_rejects_other_dictionary_for_copied_snapshot(espnet, tmp_path):
    espnet.train("lm", tmp_path / "first", "--epoch 1")
    snapshot = shutil.copy(tmp_path / "first/snapshot.ep.1", tmp_path)
    options = f"--resume {snapshot} --dict {write_dictionary(tmp_path / 'dict', SWAPPED)}"
    error = get_training_error(espnet, "lm", tmp_path / "second", options)
    assert "id 6 is 'e' in the snapshot and is now 'f'. Restore the dictionary" in error


def test_resume_rejects_other_dictionary_for_espnet_snapshot(espnet, tmp_path):
    output_directory = extract_espnet_run("lm", tmp_path)
    ids = {token: index for index, token in enumerate(["<blank>", *TOKENS, "<eos>"])}
    (output_directory / "model.json").write_text(json.dumps({"char_list_dict": ids}))
    snapshot = max(output_directory.glob("snapshot.ep.*"))
    options = f"--resume {snapshot} --dict {write_dictionary(tmp_path / 'dict', SWAPPED)}"
    for _ in range(2):  # The first attempt must not have replaced model.json.
        error = get_training_error(espnet, "lm", output_directory, options)
        assert "id 6 is 'e' in the model.json beside it and is now 'f'" in error


def test_training_rejects_data_made_with_other_dictionary(espnet, tmp_path):
    path = write_dictionary(tmp_path / "dict", SWAPPED)
    error = get_training_error(espnet, "asr_rnn", tmp_path / "out", f"--dict {path}")
    assert re.search(
        r"id 6 is 'e' in \S+asr_train.json \(utterance \w+\) but 'f' in \S+dict", error
    )
    assert os.listdir(tmp_path / "out") == ["output"]


@pytest.mark.parametrize(
    ("trainer", "output_index", "decoder"),
    [
        ("tts", 0, "tts_decode --out {out}/feats --json"),
        ("mt", 1, "mt_trans --result-label {out}/result --trans-json"),
    ],
)
def test_resume_and_decoding_check_outputs_without_dictionary(
    espnet, tmp_path, trainer, output_index, decoder
):
    output_directory = tmp_path / "out"
    espnet.train(trainer, output_directory, QUICK)
    training, validation = (
        renumber_manifest(
            espnet.corpus_directory / f"{trainer}_{part}.json", tmp_path, SWAPPED, output_index
        )
        for part in ("train", "valid")
    )
    snapshot = output_directory / "snapshot.ep.1"
    options = f"--resume {snapshot} --train-json {training} --valid-json {validation}"
    assert "id 6 is 'e'" in get_training_error(espnet, trainer, output_directory, options)
    with pytest.raises(AssertionError, match=r"id 6 is 'f' in .* but 'e' for the model"):
        espnet.run(f"{decoder} {training} --model {snapshot} --backend pytorch", output_directory)


def check_decoding(directory, utterances, model_arguments=(), **flags):
    arguments = {"char_list": ["<blank>", "<unk>", "<noise>", "a", "b", "<eos>"]}
    (directory / "model.json").write_text(json.dumps([3, 6, arguments | dict(model_arguments)]))
    path = write_manifest(directory / "data.json", *utterances)
    token_checks.check_decoding(argparse.Namespace(model=f"{directory}/model", **flags), path)


@pytest.mark.parametrize(
    "utterance",
    [
        [],
        [("", "")],
        [("X", "1")],
        [("dummy", "3")],
        [("a z b a", "3 1 4 1")],
        [("a z b", "3 2 4")],  # data2json.sh --oov "<noise>"
        [("a \u3000 b", "3 1 4")],
        [("a b", "3 4"), ("x y", "3 4")],  # A source language with its own dictionary.
    ],
)
def test_decoding_accepts_unknown_and_placeholder_tokens(tmp_path, utterance):
    assert check_decoding(tmp_path, [utterance]) is None


@pytest.mark.parametrize("arguments", [{"num_spkrs": 2}, {"tie_src_tgt_embedding": True}])
def test_decoding_checks_second_output_that_shares_the_dictionary(tmp_path, arguments):
    with pytest.raises(ValueError, match=r"id 3 is 'b' in .* but 'a' for the model"):
        check_decoding(tmp_path, [[("a b", "3 4"), ("a b", "4 3")]], arguments)


def test_decoding_checks_rare_id_outside_the_sample(tmp_path, monkeypatch):
    monkeypatch.setattr(token_lists, "_SAMPLED_UTTERANCES", 2)
    with pytest.raises(ValueError, match=r"id 4 is 'c' in .* \(utterance u77\) but 'b'"):
        check_decoding(tmp_path, [[("c", "4") if i == 77 else ("a", "3")] for i in range(99)])


def test_decoding_checks_old_model_against_its_validation_data(tmp_path):
    path = write_manifest(tmp_path / "valid.json", [("a b", "3 4")])
    arguments = {"char_list": None, "outdir": str(tmp_path), "valid_json": path}
    os.utime(path, (0, 0))
    with pytest.raises(ValueError, match="id 3 is 'b'"):
        check_decoding(tmp_path, [[("a b", "4 3")]], arguments)
    os.utime(path, (2**32, 2**32))  # It was made again after training.
    check_decoding(tmp_path, [[("a b", "4 3")]], arguments)


def test_decoding_rejects_language_model_of_other_dictionary(tmp_path):
    (tmp_path / "lm.json").write_text(json.dumps({"char_list_dict": {"b": 3, "a": 4}}))
    with pytest.raises(ValueError, match=r"id 3 is 'b' in \S+lm.json but 'a'"):
        check_decoding(tmp_path, [], rnnlm="rnnlm", rnnlm_conf=str(tmp_path / "lm.json"))


def test_decoding_normalizes_char_list_from_tab_separated_dictionary(tmp_path):
    tokens = ["<blank>", "<unk>\t1\n", "a\t2\n", "b\t3\n", "<eos>"]
    check_decoding(tmp_path, [[("a b", "2 3")]], {"char_list": tokens})
    with open(tmp_path / "model.json", "rb") as file:
        assert json.load(file)[2]["char_list"] == ["<blank>", "<unk>", "a", "b", "<eos>"]


def test_stale_text_cache_is_rejected(enabled, tmp_path):
    from espnet.lm.lm_utils import load_dataset

    text, ids = tmp_path / "text", {"<unk>": 1, "a": 2, "b": 3}
    text.write_text("a b\nb c a\n")
    for _ in range(2):
        assert load_dataset(str(text), ids, str(tmp_path))[1] == 5
    with pytest.raises(ValueError, match=r"text\.h5 was made from another text or dictionary"):
        load_dataset(str(text), ids | {"a": 3, "b": 2}, str(tmp_path))
    text.write_text("a b\nb c b\n")
    with pytest.raises(ValueError, match="delete the cache"):
        load_dataset(str(text), ids, str(tmp_path))


@pytest.mark.parametrize(("saved_token", "line_count"), [("\n", 3), ("b", 2)])
def test_existing_lm_keeps_its_id_for_trailing_blank_line(tmp_path, saved_token, line_count):
    ids = {"<blank>": 0, "<unk>": 1, "a": 2, saved_token: 3, "<eos>": 4}
    (tmp_path / "model.json").write_text(json.dumps({"char_list_dict": ids}))
    path = write_dictionary(tmp_path / "dict", ["<unk>", "a"], suffix="\n")
    resume = str(tmp_path / "snapshot.ep.1")
    token_checks.check_training(argparse.Namespace(dict=path, outdir="out", resume=resume))
    with open(path, "rb") as file:
        assert len(file.readlines()) == line_count


def test_auto_resume_names_the_changed_id(corpora, tmp_path):
    path = write_dictionary(tmp_path / "dict", TOKENS)
    with contextlib.closing(recipes.EspnetServer(corpora, flags=["--auto-resume"])) as server:
        server.train("lm", tmp_path / "out", f"--epoch 1 --dict {path}")
        write_dictionary(tmp_path / "dict", SWAPPED)
        error = get_training_error(server, "lm", tmp_path / "out", f"--dict {path}")
    assert "id 6 is 'e' in the snapshot and is now 'f'" in error
