"""A tiny model of each task trains, is stopped by a signal, resumes exactly and decodes."""

import contextlib
import json
import os
import signal
import time
from argparse import Namespace
from functools import partial
from pathlib import Path

import psutil

from chainer_compat.training.resume.summary import summarize_snapshot
from tests.legacy import recipes
from tools.gpu_checks.cases import run_cases

RELEASES = ("0.8.0", "0.9.6", "0.10.6")

_NETS = "--model-module espnet.nets.pytorch_backend"
_COMMON = "--epochs 3 --report-interval-iters 1 --accum-grad 2 --num-save-attention 1"
_TEXT = f"{_COMMON} --patience 0 --dropout-rate 0.2"
_ASR = f"{_TEXT} --preprocess-conf {{data}}/specaug.yaml --n-iter-processes 1"
_NOAM = "--transformer-warmup-steps 5 --transformer-lr 0.5"
# With two layers in one module, dropout is cuDNN's own.
_RNN = f"{_ASR} --etype vggblstm --elayers 2 --subsample 1_1_1"
_LM = "--epoch 3 --report-interval-iters 1 --layer 2 --dropout-rate 0.3 --opt adam"

_RESULT = "--beam-size 2 --batchsize 0 --result-label {out}/decoded.json"
_RECOGNIZE = f"asr_recog {_RESULT} --ctc-weight 0.3 --recog-json {{data}}/asr_valid.json"
_RECOGNIZE_V2 = f"{_RECOGNIZE} --api v2"
_SYNTHESIZE = "--maxlenratio 2 --out {out}/decoded"

# By name: a key of `recipes.TRAINERS`, further options, and the decoder's command line.
CASES = {
    "asr_rnn": ("asr_rnn", _RNN, f"{_RECOGNIZE} --batchsize 2"),
    "asr_rnn_builtin_ctc": ("asr_rnn", f"{_RNN} --ctc_type builtin", _RECOGNIZE_V2),
    "asr_rnn_O1": ("asr_rnn", f"{_RNN} --train-dtype O1", _RECOGNIZE_V2),
    "asr_transformer": ("asr_transformer", f"{_ASR} {_NOAM}", _RECOGNIZE_V2),
    "asr_transformer_O1": ("asr_transformer", f"{_ASR} {_NOAM} --train-dtype O1", _RECOGNIZE_V2),
    "asr_conformer": (
        "asr_transformer",
        f"{_ASR} {_NOAM} {_NETS}.e2e_asr_conformer:E2E --use-cnn-module true --cnn-module-kernel 3",
        _RECOGNIZE_V2,
    ),
    "asr_transducer": ("asr_transducer", f"{_ASR} --num-save-attention 0", _RECOGNIZE),
    "asr_mix": (
        "asr_mix",
        _ASR,
        f"{_RECOGNIZE} --num-spkrs 2 --batchsize 2 --recog-json {{data}}/st_valid.json",
    ),
    "lm": ("lm", _LM, None),
    "lm_O1": ("lm", f"{_LM} --train-dtype O1", None),
    "mt": ("mt", f"{_TEXT} {_NOAM}", f"mt_trans {_RESULT} --trans-json {{data}}/mt_valid.json"),
    "st": ("st", f"{_ASR} {_NOAM}", f"st_trans {_RESULT} --trans-json {{data}}/st_valid.json"),
    "tts": ("tts", _COMMON, f"tts_decode {_SYNTHESIZE} --json {{data}}/tts_valid.json"),
    "tts_tacotron2": (
        "tts_tacotron2",
        _COMMON,
        f"tts_decode {_SYNTHESIZE} --json {{data}}/tts_valid.json",
    ),
    "vc": ("vc", _COMMON, f"vc_decode {_SYNTHESIZE} --json {{data}}/vc_valid.json"),
}
# ESPnet also rejects --train-dtype O1 on the CPU.
_ABSENT = {("0.8.0", "asr_conformer"), ("0.8.0", "vc")}


def run_check(directory: Path, options: Namespace) -> list[str]:
    recipes.write_corpora(directory)
    cases = {
        f"{version} {name}": partial(check_task, directory, version, name, options.gpu_count)
        for version in RELEASES
        for name in CASES
        if (version, name) not in _ABSENT and (options.gpu_count or not name.endswith("O1"))
    }
    return run_cases(cases, options.match, max(len(os.sched_getaffinity(0)) // 2, 1))


def check_task(data: Path, version: str, name: str, gpu_count: int) -> None:
    trainer, options, decoder = CASES[name]
    options += f" --ngpu {gpu_count}"
    unbroken, resumed = (data / f"{version}-{name}-{run}" for run in ("unbroken", "resumed"))
    flags = ["--deterministic", "--auto-resume"]
    with contextlib.closing(recipes.EspnetServer(data, version, flags)) as espnet:
        espnet.train(trainer, unbroken, options)
        pid = espnet.start_training(trainer, resumed, options)
        while psutil.pid_exists(pid) and not (resumed / "snapshot.ep.1").exists():
            time.sleep(0.002)
        os.kill(pid, signal.SIGTERM)
        assert espnet.wait() == 128 + signal.SIGTERM
        assert "Resuming from" in espnet.train(trainer, resumed, options)
        assert recipes.read_results(resumed) == recipes.read_results(unbroken), (
            "the resume was not exact"
        )
        summary = summarize_snapshot(resumed / "snapshot.ep.3")
        assert summary.exact, summary
        if decoder:
            model = "--model {out}/snapshot.ep.3"
            espnet.run(f"{decoder} {model} --backend pytorch --ngpu {gpu_count}", resumed)
            assert count_decoded(resumed) == 6


def count_decoded(directory: Path) -> int:
    if (directory / "decoded.scp").exists():
        return len((directory / "decoded.scp").read_text().splitlines())
    return len(json.loads((directory / "decoded.json").read_text())["utts"])
