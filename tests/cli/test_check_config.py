"""`check --config`, compared with ESPnet's models, and the grouping of errors by file."""

import argparse
import contextlib
import importlib
import json
import shutil
import sys

import numpy as np
import pytest
import torch
import yaml
from hypothesis import given
from hypothesis import strategies as st

import chainer_compat
from chainer_compat.cli.batches.configs import merge_configs
from chainer_compat.cli.check.model import make_requirements
from chainer_compat.cli.check.subsampling import Encoder, Layer
from tests.cli.test_check import run_check
from tests.corpora import write_corpus
from tests.legacy import recipes
from tests.legacy.isolation import run_isolated  # noqa: F401
from tests.releases import install_release

WIDTH = 16
LENGTHS = [*range(1, 20), 47]
SIZES = {"elayers": 1, "eunits": 2, "eprojs": 2, "dlayers": 1, "dunits": 2, "adim": 2, "aheads": 1}


def make_config(module, backend="pytorch", **settings):
    return {"model_module": f"espnet.nets.{backend}_backend.e2e_{module}:E2E", **SIZES, **settings}


MODEL_CONFIGS = [
    *(
        make_config("asr", etype=f"{prefix}{cell}{suffix}", elayers=2, subsample="2_2_1_2")
        for prefix, cell in (("", "blstm"), ("", "gru"), ("vgg", "lstm"), ("vgg", "bgru"))
        for suffix in ("", "p")
    ),
    make_config("asr", elayers=3, subsample="1_2_2_1_1"),
    make_config("asr", "chainer", etype="blstmp", elayers=2, subsample="1_3_2"),
    make_config("asr", "chainer", etype="vggblstm"),
    make_config("asr_transformer", "chainer"),
    make_config("asr_transformer"),
    *(
        make_config("asr_transformer", transformer_input_layer=layer)
        for layer in ("linear", "conv2d-scaled-pos-enc", "conv2d6", "conv2d8", "vgg2l")
    ),
    *(make_config("asr_conformer", transformer_input_layer=layer) for layer in ("conv2d", "vgg2l")),
    make_config("asr_transducer", etype="blstmp", subsample="1_2"),
    make_config(
        "asr_transducer",
        etype="transformer",
        transformer_enc_input_layer="vgg2l",
        enc_block_arch=[{"type": "transformer", "d_hidden": 2, "d_ff": 2, "heads": 1}],
    ),
]


def measure_encoders(directory):
    """Return each model's encoder output length for each of `LENGTHS`; 0 where it raises."""
    sys.path.insert(0, str(directory))
    chainer_compat.enable()
    results = []
    for config in MODEL_CONFIGS:
        model_class = importlib.import_module(config["model_module"].partition(":")[0]).E2E
        parser = importlib.import_module("espnet.bin.asr_train").get_parser(required=False)
        model_class.add_arguments(parser)
        defaults = vars(parser.parse_args([])) | {"char_list": list("abc"), "mtlalpha": 0}
        model = model_class(WIDTH, 3, argparse.Namespace(**defaults | config))
        results.append([measure_length(model, length) for length in LENGTHS])
    return results


def measure_length(model, length):
    features = np.ones((length, WIDTH), np.float32)[:: model.subsample[0]]
    batch, lengths = features[None], np.array([len(features)])
    if not isinstance(model, torch.nn.Module):
        is_rnn = hasattr(model, "enc")
        return int(
            (model.enc([features], lengths) if is_rnn else model.encoder(batch, lengths))[-1][0]
        )
    with contextlib.suppress(RuntimeError), torch.no_grad():
        if hasattr(model, "enc"):
            return int(model.enc(torch.from_numpy(batch), lengths)[1][0])
        return model.encoder(torch.from_numpy(batch), None)[0].shape[1]
    return 0


def test_encoder_lengths_equal_those_of_espnet_models(run_isolated):  # noqa: F811
    results = run_isolated(measure_encoders, install_release("0.9.6"))
    for config, expected in zip(MODEL_CONFIGS, results, strict=True):
        (encoder,) = make_requirements(config).encoders
        assert list(map(encoder.count_frames, LENGTHS)) == expected, config


@given(st.lists(st.builds(Layer, st.integers(1, 5), st.integers(1, 4))), st.integers(1, 9))
def test_minimum_input_length_inverts_frame_count(layers, output_length):
    encoder = Encoder("", layers)
    length = encoder.count_input_frames(output_length)
    assert encoder.count_frames(length - 1) < encoder.count_frames(length) == output_length


def make_entry(input_count, *texts):
    inputs = [{"name": f"input{index + 1}"} for index in range(input_count)]
    outputs = [{"name": f"target{i + 1}", "tokenid": text} for i, text in enumerate(texts)]
    return {"input": inputs, "output": outputs}


@given(st.integers(1, 9), st.lists(st.integers(1, 2), min_size=1, max_size=6))
def test_ctc_error_is_reported_for_infinite_loss(length, tokens):
    log_probs = torch.zeros(length, 3).log_softmax(1)
    loss = torch.nn.functional.ctc_loss(log_probs, torch.tensor(tokens), [length], [len(tokens)])
    errors = make_requirements({}).iter_errors(make_entry(1, " ".join(map(str, tokens))), [length])
    assert [cause for cause, _ in errors] == ["too short for CTC"] * int(loss.isinf())


LONG_TEXT = "1 2 " * 5
TRANSFORMER = "model-module: espnet.nets.pytorch_backend.e2e_%s_transformer:E2E"


@pytest.mark.parametrize(
    ("config", "entry", "expected"),
    [
        ("mtlalpha: 0", make_entry(1, LONG_TEXT), []),
        ("mtlalpha: 0", make_entry(2, "1"), ["takes 1 input(s), but the entry has input1, input2"]),
        ("mtlalpha: 0", make_entry(1), ["takes 1 output(s), but the entry has none"]),
        ("model-module: e2e_asr_transducer:E2E\netype: blstm", make_entry(1, LONG_TEXT), []),
        ("elayers-sd: 1", make_entry(1, "1", LONG_TEXT), ["target2 need 10"]),
        ("num-encs: 2\netype: [blstm, vggblstm]", make_entry(2, "1 1"), ["input2 has 8 frames, 2"]),
        ("asr-weight: 0.1\nmtlalpha: 0.5", make_entry(1, LONG_TEXT, "1"), []),
        ("asr-weight: 0.1\nmtlalpha: 0.5", make_entry(1, "1", LONG_TEXT), ["target2 need 10"]),
        ("asr-weight: 0\nmtlalpha: 0.5", make_entry(1, "1", LONG_TEXT), []),
        (TRANSFORMER % "st", make_entry(1, "1"), ["st training takes 2 output(s)"]),
        (TRANSFORMER % "mt", make_entry(0, "1", "1"), []),
        ("tie-classifier: false", make_entry(0, "1"), ["mt training takes 2 output(s)"]),
        (TRANSFORMER % "tts", make_entry(2, LONG_TEXT), []),
        ("postnet-layers: 5\nuse-speaker-embedding: true", make_entry(1, "1"), ["2 input(s)"]),
        (
            f"{TRANSFORMER % 'vc'}\ntransformer-input-layer: conv2d\nencoder-reduction-factor: 2",
            make_entry(1, "1"),
            ["needs a feat in target1", "the input layer conv2d needs 14"],
        ),
    ],
)
def test_config_determines_requirements(tmp_path, config, entry, expected):
    (tmp_path / "train.yaml").write_text(config)
    model = make_requirements(merge_configs([tmp_path / "train.yaml"]))
    details = [detail for _, detail in model.iter_errors(entry, [8] * len(entry["input"]))]
    assert len(details) == len(expected), details
    assert all(fragment in detail for fragment, detail in zip(expected, details, strict=True))


def test_recipe_directory_implies_task_of_default_model(tmp_path):
    (path := tmp_path / "mt1/conf/train.yaml").parent.mkdir(parents=True)
    path.write_text("etype: blstm")
    assert merge_configs([path])["task"] == "mt"


def test_check_reports_short_utterances_and_groups_speaker_embeddings(tmp_path):
    recipes.write_corpora(tmp_path, [("train", 6)], frames=(40, 50))
    entries = json.loads((tmp_path / "asr_train.json").read_text())["utts"]
    np.save(tmp_path / "speaker.npy", np.ones(4))
    for entry in entries.values():
        entry["input"].append({"name": "input2", "feat": "speaker.npy", "filetype": "npy"})
    for uttid, length in (("train1", 6), ("train2", 7)):
        entries[uttid]["input"][0]["feat"] += f"[0:{length - 1}]"
        entries[uttid]["input"][0]["shape"][0] = length
    entries["train2"]["output"][0].update(tokenid="2 2", shape=[2, 9])
    (tmp_path / "data.json").write_text(json.dumps({"utts": entries}))
    (tmp_path / "train.yaml").write_text(yaml.dump(make_config("asr_transformer")))
    result = run_check(tmp_path, "data.json", "--config", "train.yaml")
    assert (result.returncode, result.stderr) == (1, "")
    assert [line.strip() for line in result.stdout.splitlines() if line.startswith(" ")] == [
        "train0 and 5 more: asr training takes 1 input(s), but the entry has input1, input2",
        "train1: input1 has 6 frames, the input layer conv2d needs 7",
        "train2: input1 has 7 frames, 1 after the input layer conv2d, "
        "and the 2 tokens of target1 need 3",
    ]


@pytest.mark.parametrize(
    ("config", "status", "message"),
    [("etype: tcn", 0, "lengths are not checked"), ("mtlalpha: high", 2, "train.yaml: mtlalpha")],
)
def test_unusable_config_is_reported_in_one_line(tmp_path, config, status, message):
    write_corpus(tmp_path, "npy", 2)
    (tmp_path / "train.yaml").write_text(config)
    result = run_check(tmp_path, "data.json", "--config", "train.yaml")
    assert (result.returncode, result.stderr.count("\n")) == (status, 1)
    assert message in result.stderr


@pytest.mark.parametrize("storage", ["plain ark", "HDF5", "npy"])
def test_moved_corpus_gives_few_lines_and_suggests_relocate(tmp_path, storage):
    (tmp_path / "old").mkdir()
    write_corpus(tmp_path / "old", storage, 60, (3, 4), 2)
    shutil.move(tmp_path / "old", tmp_path / "new")
    output = run_check(tmp_path / "new", "data.json").stdout
    assert len(output.splitlines()) <= 10 and output.count("chainer-compat relocate") == 1
    assert output.endswith("Errors in 60 of 60 utterances: missing file (60)\n")
