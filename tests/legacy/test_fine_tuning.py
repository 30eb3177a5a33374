"""ESPnet's own trainers, given a file of weights as `--resume`."""

import contextlib
import json
import re
import shutil

import numpy as np
import pytest
import torch

from chainer_compat import load_snapshot
from tests.legacy import recipes
from tests.legacy.test_dictionaries import get_training_error, renumber_manifest
from tests.training.recipe import extract_espnet_run

# With the blank, <unk> and <eos>, these are as many tokens as the hidden layers have units.
OLD_TOKENS = "abcde"
NEW_TOKENS = "edxcay"
# The order of the same tokens in the source language's own dictionary.
SOURCE_TOKENS = "cyeadx"

TRANSFORMER_TENSORS = r"decoder\.(embed\.0|output_layer)\..*"
RNN_TENSORS = r"(dec.embed|dec.output|ctc.ctc_lo).\w+"
CHAINER = "--backend chainer"
# The trainer, its options, and the tensors that the dictionary indexes.
MODELS = {
    "asr_rnn": ("asr_rnn", "", RNN_TENSORS),
    "asr_transformer": ("asr_transformer", "", rf"{TRANSFORMER_TENSORS}|ctc\.ctc_lo\..*"),
    "asr_mix": ("asr_mix", "", RNN_TENSORS),
    "transducer": ("asr_transducer", "", r"dec\.embed\.weight|.*joint_network\.lin_out\..*"),
    "tied_mt": (
        "mt",
        "--tie-src-tgt-embedding true --tie-classifier true",
        rf"{TRANSFORMER_TENSORS}|encoder\.embed\.0\.weight",
    ),
    "tts": ("tts", "--weight-decay 0", r"encoder\.embed\.0\.weight"),
    "vc": ("vc", "--weight-decay 0 --eval-interval-epochs 1", ""),
    "lm": ("lm", "", r"predictor\.(embed|lo)\..*"),
    "chainer_asr": ("asr_rnn", CHAINER, RNN_TENSORS),
    "chainer_lm": ("lm", CHAINER, r"predictor/(embed|lo)/.*"),
}


def write_corpus(directory, tokens):
    directory.mkdir()
    recipes.write_corpora(directory, (("train", 16), ("valid", 2)), (20, 24), tokens=tokens)
    return directory


@pytest.fixture(scope="module")
def old_corpus(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("old") / "data", OLD_TOKENS)


@pytest.fixture(scope="module")
def new_corpus(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("new") / "data", NEW_TOKENS)


def get_options(trainer, corpus, options="", updates_weights=True):
    """Return the options for one epoch on `corpus`. A gradient clipped to 0 changes no weight."""
    _, arguments = recipes.build_command_line(trainer, corpus, "{out}")
    quick = "--epoch 1" if trainer == "lm" else "--epochs 1 --num-save-attention 0"
    clipping = "--gradclip 0" if trainer == "lm" else "--grad-clip 0"
    return " ".join([*arguments, quick, "" if updates_weights else clipping, options])


def get_best_model(trainer, directory):
    return directory / ("rnnlm.model.best" if trainer == "lm" else "model.loss.best")


def train_source(server, trainer, corpus, directory, options=""):
    server.train(trainer, directory, get_options(trainer, corpus, f"{options} --seed 2"))
    return get_best_model(trainer, directory)


@pytest.fixture(scope="module")
def transformer_weights(espnet, old_corpus, tmp_path_factory):
    """The best model of a finished run; tests must not modify its directory."""
    return train_source(espnet, "asr_transformer", old_corpus, tmp_path_factory.mktemp("source"))


def fine_tune(server, trainer, corpus, source, directory, options=""):
    """Return the log, and the weights that the new run has started from."""
    options = get_options(trainer, corpus, f"{options} --resume {source}", updates_weights=False)
    return server.train(trainer, directory, options), read_weights(
        get_best_model(trainer, directory)
    )


def read_weights(path):
    weights = load_snapshot(path).items()
    return {k: np.asarray(v) for k, v in weights if not re.search("running_|num_batches", k)}


def get_ids(tokens):
    return {token: index for index, token in enumerate(["<blank>", "<unk>", *tokens, "<eos>"])}


def assert_rows_follow_tokens(old, new, vocabularies):
    """`vocabularies` maps a pattern of tensor names to the old tokens and the new ones."""
    assert new.keys() == old.keys()
    assert all(any(re.fullmatch(p, name) for name in new) for p in vocabularies if p)
    for name, value in new.items():
        pair = next((v for pattern, v in vocabularies.items() if re.fullmatch(pattern, name)), None)
        if pair is None:
            assert np.array_equal(value, old[name]), name
            continue
        old_ids, new_ids = map(get_ids, pair)
        assert len(value) == len(new_ids)
        for token in old_ids.keys() & new_ids.keys():
            assert np.array_equal(value[new_ids[token]], old[name][old_ids[token]]), (name, token)


def read_files(directory):
    """Omit the server's capture of the log, and the lock that only `atexit` would remove."""
    paths = [path for path in directory.glob("[!.]*") if path.is_file()]
    return {path.name: path.read_bytes() for path in paths if path.name != "output"}


@pytest.mark.parametrize("model", MODELS)
def test_rows_follow_their_tokens_in_another_dictionary(
    espnet, old_corpus, new_corpus, tmp_path, model
):
    trainer, options, pattern = MODELS[model]
    source = train_source(espnet, trainer, old_corpus, tmp_path / "old", options)
    log, weights = fine_tune(espnet, trainer, new_corpus, source, tmp_path / "new", options)
    assert_rows_follow_tokens(read_weights(source), weights, {pattern: (OLD_TOKENS, NEW_TOKENS)})
    assert f"a new run starts from the weights of {source}" in log
    assert ("Remapped 7 rows" in log) == ("2 new tokens" in log and "(x y)" in log) == bool(pattern)


@pytest.mark.parametrize(
    ("trainer", "options", "source_pattern"),
    [
        ("mt", "", r"encoder\.embed\.0\.weight"),
        (
            "st",
            "--asr-weight 0.2 --mtlalpha 0.5 --mt-weight 0.2",
            r"(decoder_asr\.(embed\.0|output_layer)|encoder_mt\.embed\.0|ctc\.ctc_lo)\..*",
        ),
    ],
)
def test_source_language_follows_its_own_vocabulary(
    espnet, old_corpus, tmp_path, trainer, options, source_pattern
):
    corpus = write_corpus(tmp_path / "data", NEW_TOKENS)
    for split in ("train", "valid"):
        renumber_manifest(corpus / f"{trainer}_{split}.json", corpus, ["<unk>", *SOURCE_TOKENS], 1)
    source = train_source(espnet, trainer, old_corpus, tmp_path / "old", options)
    _, weights = fine_tune(espnet, trainer, corpus, source, tmp_path / "new", options)
    vocabularies = {
        TRANSFORMER_TENSORS: (OLD_TOKENS, NEW_TOKENS),
        source_pattern: (OLD_TOKENS, SOURCE_TOKENS),
    }
    assert_rows_follow_tokens(read_weights(source), weights, vocabularies)


def test_new_token_keeps_initial_value_in_dictionary_of_same_size_with_old_keys(
    espnet, transformer_weights, tmp_path
):
    trainer, _, pattern = MODELS["asr_transformer"]
    corpus = write_corpus(tmp_path / "data", "xdcba")
    renamed = {
        name.replace("encoder.embed.", "encoder.input_layer.")
        .replace("r.after_norm", "r.norm")
        .replace("decoder.norm.", "decoder.output_norm."): value
        for name, value in torch.load(transformer_weights).items()
    }
    torch.save(renamed, source := tmp_path / "model.avg", _use_new_zipfile_serialization=False)
    shutil.copy(transformer_weights.with_name("model.json"), tmp_path)
    _, weights = fine_tune(espnet, trainer, corpus, source, tmp_path / "new")
    assert_rows_follow_tokens(
        read_weights(transformer_weights), weights, {pattern: (OLD_TOKENS, "xdcba")}
    )
    espnet.train(trainer, tmp_path / "initial", get_options(trainer, corpus, updates_weights=False))
    initial = read_weights(tmp_path / "initial/model.loss.best")
    for name in filter(re.compile(pattern).fullmatch, weights):
        assert np.array_equal(weights[name][2], initial[name][2])
    # Building the model a second time must not have drawn from the run's random generators.
    states = [
        load_snapshot(tmp_path / run / "snapshot.ep.1")["trainer"] for run in ("new", "initial")
    ]
    assert np.array_equal(*(state["chainer_compat/random/torch"] for state in states))


def test_weights_of_torch_1_4_are_remapped(espnet, new_corpus, tmp_path):
    source = extract_espnet_run("asr_rnn", tmp_path) / "model.acc.best"
    config = [recipes.FEATURE_COUNT, 9, {"char_list": list(get_ids(recipes.TOKENS))}]
    source.with_name("model.json").write_text(json.dumps(config))
    _, weights = fine_tune(espnet, "asr_rnn", new_corpus, source, tmp_path / "new")
    vocabularies = {RNN_TENSORS: (recipes.TOKENS, NEW_TOKENS)}
    assert_rows_follow_tokens(read_weights(source), weights, vocabularies)


def test_tts_model_without_recorded_tokens_needs_its_data_or_the_same_size(
    espnet, new_corpus, tmp_path
):
    trainer, options, pattern = MODELS["tts"]
    corpus = write_corpus(tmp_path / "data", OLD_TOKENS)
    source = train_source(espnet, trainer, corpus, tmp_path / "old", options)
    config = json.loads(source.with_name("model.json").read_text())
    del config[2]["output_token_lists"]
    source.with_name("model.json").write_text(json.dumps(config))
    _, weights = fine_tune(espnet, trainer, new_corpus, source, tmp_path / "new", options)
    assert_rows_follow_tokens(read_weights(source), weights, {pattern: (OLD_TOKENS, NEW_TOKENS)})

    source = shutil.move(source.parent, tmp_path / "moved") / source.name
    log, weights = fine_tune(espnet, trainer, corpus, source, tmp_path / "same", options)
    assert_rows_follow_tokens(read_weights(source), weights, {})
    assert "The text vocabulary has its old size and is loaded by id" in log
    options = get_options(trainer, new_corpus, f"--resume {source}")
    error = get_training_error(espnet, trainer, tmp_path / "refused", options)
    assert "which token each row of encoder.embed.0.weight belongs to" in error


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            "--dunits 12",
            r"decoder\.decoders\.0\.feed_forward\.w_1\.weight has shape \(8, 8\) there",
        ),
        ("--elayers 2", r"it has no encoder\.encoders\.1\."),
        ("--mtlalpha 0", r"this model has no ctc\.ctc_lo\.weight"),
    ],
)
def test_other_mismatch_is_refused_with_tensor_name(
    espnet, transformer_weights, new_corpus, tmp_path, options, message
):
    options = get_options(
        "asr_transformer", new_corpus, f"--resume {transformer_weights} {options}"
    )
    assert re.search(message, get_training_error(espnet, "asr_transformer", tmp_path, options))


def test_weights_without_model_json_are_refused_unless_link_target_has_one(
    espnet, transformer_weights, old_corpus, tmp_path
):
    copy = shutil.copy(transformer_weights, tmp_path)
    options = get_options("asr_transformer", old_corpus, f"--resume {copy}")
    error = get_training_error(espnet, "asr_transformer", tmp_path / "new", options)
    assert re.search(r"each row of \S+\.weight belongs to: .*/model\.json is missing", error)
    (link := tmp_path / "link").symlink_to(transformer_weights)
    log, weights = fine_tune(espnet, "asr_transformer", old_corpus, link, tmp_path / "new")
    assert_rows_follow_tokens(read_weights(link), weights, {})
    assert "Loaded 57 of 57 tensors" in log and "Left as initialized: nothing." in log


@pytest.fixture(scope="module")
def auto_resume_server(corpora):
    with contextlib.closing(recipes.EspnetServer(corpora, flags=["--auto-resume"])) as server:
        yield server


def test_source_in_output_directory_is_never_overwritten(
    espnet, auto_resume_server, transformer_weights, old_corpus, tmp_path
):
    directory = shutil.copytree(transformer_weights.parent, tmp_path / "out")
    expected = read_files(directory)
    options = get_options("asr_transformer", old_corpus, "--resume {out}/model.acc.best")
    for server in (espnet, auto_resume_server):
        error = get_training_error(server, "asr_transformer", directory, options)
        assert "would overwrite it" in error and "--tag" in error
        assert read_files(directory) == expected


@pytest.mark.parametrize("has_first_job_auto_resume", [False, True])
def test_auto_resume_continues_new_run_exactly(
    espnet, auto_resume_server, transformer_weights, new_corpus, tmp_path, has_first_job_auto_resume
):
    trainer = "asr_transformer"
    options = get_options(trainer, new_corpus, f"--resume {transformer_weights}")
    options += " --report-interval-iters 2"
    espnet.train(trainer, tmp_path / "uninterrupted", f"{options} --epochs 2")
    first_server = auto_resume_server if has_first_job_auto_resume else espnet
    first_server.train(trainer, tmp_path / "out", options)
    log = auto_resume_server.train(trainer, tmp_path / "out", f"{options} --epochs 2")
    assert "Resuming from" in log and "Fine-tuning" not in log
    assert recipes.read_results(tmp_path / "out") == recipes.read_results(
        tmp_path / "uninterrupted"
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--freeze-mods encoder.", r"other frozen parameters: encoder\.\S+ is frozen here"),
        ("", "the dictionary has changed"),
    ],
)
def test_refused_snapshot_points_to_fine_tuning(
    espnet, transformer_weights, old_corpus, new_corpus, tmp_path, options, message
):
    corpus, snapshot = (
        old_corpus if options else new_corpus,
        transformer_weights.with_name("snapshot.ep.1"),
    )
    options = get_options("asr_transformer", corpus, f"--resume {snapshot} {options}")
    error = get_training_error(espnet, "asr_transformer", tmp_path, options)
    assert re.search(f"{message}.*fine-tune: give --resume a file of weights", error)
