"""Releases of 2020 and 2021 train, resume exactly and decode, unedited."""

import json

import pytest

from tests.legacy.recipes import EspnetServer, read_log, read_results

QUIET = "--num-save-attention 0 --report-interval-iters 5"
TRANSDUCER = (
    "asr_train --model-module espnet.nets.pytorch_backend.e2e_asr_transducer:E2E --epochs 3 "
    "--backend pytorch --ngpu 0 --outdir {out} --dict {data}/dict --batch-size 4 --criterion loss "
    "--train-json {data}/asr_train.json --valid-json {data}/asr_valid.json --opt adam "
    "--etype blstm --elayers 1 --eunits 8 --eprojs 8 --dlayers 1 --dunits 8 --joint-dim 8 "
    "--dec-embed-dim 8 --mtlalpha 1"
)
DECODE = (
    "asr_recog --ngpu 0 --beam-size 2 --model {out}/model.loss.best "
    "--recog-json {data}/asr_valid.json --result-label {out}/decoded.json"
)


@pytest.fixture(scope="module", params=["0.8.0", "0.9.6", "0.10.6"])
def old_espnet(request, corpora):
    server = EspnetServer(corpora, request.param)
    yield server
    server.close()


def read_hypotheses(output_directory):
    entries = json.loads((output_directory / "decoded.json").read_text())["utts"].values()
    return [entry["output"][0]["rec_tokenid"] for entry in entries]


def test_transformer_with_spec_augment_resumes_exactly_and_decodes(old_espnet, tmp_path):
    options = f"{QUIET} --epochs 2 --preprocess-conf {{data}}/specaug.yaml --n-iter-processes 1"
    options += " --dropout-rate 0.2 --save-interval-iters 3 --transformer-warmup-steps 5"
    old_espnet.train("asr_transformer", uninterrupted := tmp_path / "uninterrupted", options)
    old_espnet.train(
        "asr_transformer",
        resumed := tmp_path / "rest",
        f"{options} --resume {uninterrupted}/snapshot.iter.3",
    )
    assert read_results(resumed) == {
        k: v for k, v in read_results(uninterrupted).items() if k != "snapshot.iter.3"
    }
    old_espnet.run(f"{DECODE} --backend pytorch --api v2 --batchsize 0 --ctc-weight 0.3", resumed)
    assert len(read_hypotheses(resumed)) == 6


def test_attention_is_plotted_and_batches_are_decoded(old_espnet, tmp_path):
    old_espnet.train("asr_transformer", tmp_path / "plots", "--epochs 1 --num-save-attention 1")
    assert (tmp_path / "plots/snapshot.ep.1").exists()
    old_espnet.train("asr_rnn", tmp_path, f"{QUIET} --epochs 1")
    old_espnet.run(f"{DECODE} --backend pytorch --batchsize 2 --ctc-weight 0.3", tmp_path)
    assert len(read_hypotheses(tmp_path)) == 6


def test_chainer_backend_trains_with_warp_ctc_and_decodes(old_espnet, tmp_path):
    old_espnet.train(
        "asr_rnn", tmp_path, f"{QUIET} --epochs 1 --backend chainer --ctc_type warpctc"
    )
    assert read_log(tmp_path)[-1]["main/loss_ctc"] > 0
    old_espnet.run(f"{DECODE} --backend chainer --ctc-weight 0.3", tmp_path)
    assert len(read_hypotheses(tmp_path)) == 6


def test_transducer_loss_decreases(old_espnet, tmp_path):
    old_espnet.run(f"{TRANSDUCER} {QUIET}", tmp_path)
    first, *_, last = read_log(tmp_path)
    assert 0 < last["main/loss"] < first["main/loss"]


@pytest.mark.parametrize("trainer", ["asr_rnn", "asr_mix", "lm", "mt", "st", "tts"])
def test_data_parallel_replicas_report_from_threads(old_espnet, tmp_path, trainer):
    epochs = "--epoch 1" if trainer == "lm" else f"{QUIET} --epochs 1"
    old_espnet.train(trainer, tmp_path, f"{epochs} --ngpu 2 --report-interval-iters 1")
    assert any("validation/main/loss" in entry for entry in read_log(tmp_path))
