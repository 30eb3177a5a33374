"""Tiny corpora and command lines for each of ESPnet's trainers."""

import json
import os
import subprocess
import sys
from pathlib import Path

import kaldiio
import numpy as np
import torch

from chainer_compat import load_snapshot
from tests.releases import install_release

RUN_COMMAND = [sys.executable, "-m", "chainer_compat", "run"]
TOKENS = "abcdef"
FEATURE_COUNT = 10

_NETS = "--model-module espnet.nets.pytorch_backend"
_DATA = "--train-json {data}/%s_train.json --valid-json {data}/%s_valid.json --batch-size 4"
_SMALL = "--elayers 1 --eunits 8 --dlayers 1 --dunits 8 --adim 8"
_TEXT = f"{_SMALL} --dict {{data}}/dict"
_RNN = "--etype blstmp --eprojs 8 --subsample 1_1 --aconv-chans 2 --aconv-filts 3"
_TACOTRON = "--prenet-units 8 --postnet-layers 0 --econv-layers 1 --econv-chans 8"
_SPEECH = f"{_SMALL} --aheads 2 --eprenet-conv-layers 0 --dprenet-units 8 --postnet-layers 0"


def _format_command(task, options):
    return f"{task}_train --epochs 3 {_DATA % (task, task)} {options}"


# The minimal options of each trainer.
TRAINERS = {
    "asr_rnn": _format_command("asr", f"{_TEXT} {_RNN} --mtlalpha 0.5"),
    "asr_transformer": _format_command(
        "asr", f"{_TEXT} {_NETS}.e2e_asr_transformer:E2E --aheads 2 --opt noam --mtlalpha 0.3"
    ),
    "mt": _format_command("mt", f"{_TEXT} {_NETS}.e2e_mt_transformer:E2E --aheads 2 --opt noam"),
    "st": _format_command("st", f"{_TEXT} {_NETS}.e2e_st_transformer:E2E --aheads 2 --opt noam"),
    "tts": _format_command(
        "tts", f"{_SPEECH} {_NETS}.e2e_tts_transformer:Transformer --embed-dim 8"
    ),
    "vc": _format_command("vc", f"{_SPEECH} {_NETS}.e2e_vc_transformer:Transformer"),
    "vc_default": _format_command("vc", f"{_SMALL} {_TACOTRON}"),
    "asr_mix": f"asr_train --epochs 3 {_DATA % ('st', 'st')} {_TEXT} {_RNN} --num-spkrs 2 "
    f"{_NETS}.e2e_asr_mix:E2E --etype vggblstmp --elayers-sd 1 --subsample 1_1_1",
    "lm": "lm_train --epoch 3 --dict {data}/dict --train-label {data}/train.txt "
    "--valid-label {data}/valid.txt --layer 1 --unit 8 --batchsize 4",
}

_SPEC_AUGMENT = """process:
  - {type: freq_mask, F: 4, n_mask: 2, inplace: true, replace_with_zero: false}
  - {type: time_mask, T: 6, n_mask: 2, inplace: true, replace_with_zero: false}
"""

# Further models of the trainers above.
MORE_MODELS = {
    "asr_transducer": _format_command(
        "asr",
        f"{_NETS}.e2e_asr_transducer:E2E --dict {{data}}/dict --criterion loss --opt adam "
        "--etype blstm --elayers 1 --eunits 8 --eprojs 8 --dlayers 1 --dunits 8 --joint-dim 8 "
        "--dec-embed-dim 8 --mtlalpha 1",
    ),
    "tts_tacotron2": _format_command(
        "tts", f"{_SMALL} {_TACOTRON} --embed-dim 8 --use-guided-attn-loss true"
    ),
}


def write_corpora(
    directory,
    sizes=(("train", 20), ("valid", 6)),
    frames=(20, 40),
    features=FEATURE_COUNT,
    tokens=TOKENS,
    token_counts=(2, 5),
):
    rng = np.random.default_rng(0)
    words = ["<unk>", *tokens]
    (directory / "dict").write_text("".join(f"{word} {i + 1}\n" for i, word in enumerate(words)))
    (directory / "specaug.yaml").write_text(_SPEC_AUGMENT)
    for split, utterance_count in sizes:
        tasks = {task: {} for task in ("asr", "mt", "st", "tts", "vc")}
        with (directory / f"{split}.ark").open("wb") as ark:
            for key in (f"{split}{i}" for i in range(utterance_count)):
                source, target = (_write_input(ark, key, rng, frames, features) for _ in range(2))
                first, second = (
                    _make_output(f"target{n}", rng, tokens, token_counts) for n in (1, 2)
                )
                tasks["asr"][key] = tasks["tts"][key] = {"input": [source], "output": [first]}
                tasks["mt"][key] = {"input": [], "output": [first, second]}
                tasks["st"][key] = {"input": [source], "output": [first, second], "lang": "de"}
                tasks["vc"][key] = {"input": [source], "output": [{**target, "name": "target1"}]}
        for task, utterances in tasks.items():
            entries = {key: {**entry, "utt2spk": "s"} for key, entry in utterances.items()}
            (directory / f"{task}_{split}.json").write_text(json.dumps({"utts": entries}))
        lines = [entry["output"][0]["token"] + "\n" for entry in tasks["asr"].values()]
        (directory / f"{split}.txt").write_text("".join(lines))


def _write_input(ark, key, rng, frames, features):
    matrix = rng.normal(size=(rng.integers(*frames), features)).astype(np.float32)
    offset = ark.tell() + len(key) + 1
    kaldiio.save_ark(ark, {key: matrix}, compression_method=2)
    return {"name": "input1", "feat": f"{ark.name}:{offset}", "shape": list(matrix.shape)}


def _make_output(name, rng, vocabulary=TOKENS, token_counts=(2, 5)):
    ids = rng.integers(len(vocabulary), size=rng.integers(*token_counts))
    tokens = [vocabulary[i] for i in ids]
    return {
        "name": name,
        "shape": [len(ids), len(vocabulary) + 3],
        "text": "".join(tokens),
        "token": " ".join(tokens),
        "tokenid": " ".join(str(i + 2) for i in ids),
    }


def build_environment(corpus_directory, version=None):
    """Return the variables with which Python finds the installed ESPnet, or release `version`."""
    directories = [
        corpus_directory,
        version and install_release(version),
        os.environ.get("PYTHONPATH"),
    ]
    paths = map(str, filter(None, directories))
    return {**os.environ, "PYTHONPATH": os.pathsep.join(paths), "OMP_NUM_THREADS": "1"}


def build_command_line(trainer, corpus_directory, output_directory, options=""):
    """Return the program and arguments of `trainer`. Later `options` override earlier ones."""
    command = (TRAINERS | MORE_MODELS)[trainer]
    command = f"{command} --backend pytorch --ngpu 0 --seed 1 --outdir {{out}} {options}"
    program, *arguments = [
        word.format(data=corpus_directory, out=output_directory) for word in command.split()
    ]
    return program, arguments


class EspnetServer:
    """ESPnet's programs, unedited, under `chainer-compat run`."""

    def __init__(self, corpus_directory, version=None, flags=()):
        self.corpus_directory, self._is_running = corpus_directory, False
        self._server = subprocess.Popen(
            [
                *RUN_COMMAND,
                *flags,
                sys.executable,
                "-P",
                Path(__file__).with_name("fork_server.py"),
            ],
            env=build_environment(corpus_directory, version),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def start_training(self, trainer, output_directory, options=""):
        """Return the pid of the new process, which leads its own process group."""
        output_directory.mkdir(exist_ok=True)
        return self.start(
            *build_command_line(trainer, self.corpus_directory, output_directory, options),
            output_directory,
        )

    def start(self, program, arguments, output_directory):
        request = {
            "program": program,
            "arguments": arguments,
            "output": str(output_directory / "output"),
        }
        if self._is_running:  # Otherwise the previous exit status would be read as a pid.
            self.wait()
        print(json.dumps(request), file=self._server.stdin, flush=True)
        self._is_running = True
        return int(self._server.stdout.readline())

    def wait(self):
        self._is_running = False
        return int(self._server.stdout.readline())

    def train(self, trainer, output_directory, options=""):
        """Train to completion, and return the printed output."""
        self.start_training(trainer, output_directory, options)
        return self._wait_for_output(output_directory)

    def run(self, command, output_directory):
        """Run `command`, in which `{data}` and `{out}` are the corpus and output directories."""
        program, *arguments = [
            word.format(data=self.corpus_directory, out=output_directory)
            for word in command.split()
        ]
        self.start(program, arguments, output_directory)
        return self._wait_for_output(output_directory)

    def _wait_for_output(self, output_directory):
        status, output = self.wait(), (output_directory / "output").read_text()
        assert status == 0, output[-3000:]
        return output

    def close(self):
        self._server.communicate()


def list_snapshots(output_directory):
    """Return the snapshots in `output_directory`, oldest first."""
    return sorted(
        output_directory.glob("snapshot.*"), key=lambda path: (read_epoch_detail(path), path.name)
    )


def read_epoch_detail(path):
    state = load_snapshot(path)["trainer"]
    return float(state["extension_triggers/validation/previous_epoch_detail"])


def serialize_weights(weights):
    return {name: tensor.cpu().numpy().tobytes() for name, tensor in weights.items()}


def read_log(output_directory):
    entries = json.loads((output_directory / "log").read_text())
    return [{k: v for k, v in entry.items() if k != "elapsed_time"} for entry in entries]


def read_results(output_directory):
    """Return what two equal runs must share, read with a plain `torch.load` as recipes do."""
    return {
        "log": read_log(output_directory),
        **{
            path.name: serialize_weights(torch.load(path))
            for path in output_directory.glob("*.best")
        },
        **{
            path.name: serialize_weights(torch.load(path)["model"])
            for path in output_directory.glob("snapshot.*")
        },
    }
