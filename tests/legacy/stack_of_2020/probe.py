"""Computes features, losses, gradients and n-best lists with an old ESPnet, from seeded inputs.

The JSON files here are what `python probe.py OUT.json` wrote on Python 3.7 with torch 1.4.0,
NumPy 1.18.5, Chainer 6.0.0, librosa 0.7.2 and resampy 0.2.2. It must still run there.
"""

import importlib
import json
import sys

import librosa
import numpy as np
import resampy
import torch
from espnet.transform.spectrogram import logmelspectrogram, spectrogram
from espnet.transform.transformation import Transformation

FEATURE_COUNT, TOKENS = 12, ["<blank>", "<unk>", *"abcde", "<eos>"]
SMALL = "--elayers 1 --eunits 8 --dlayers 1 --dunits 8 --adim 8"
RNN = f"{SMALL} --etype blstmp --eprojs 8 --subsample 1_2 --aconv-chans 2 --aconv-filts 3"
TRANSFORMER = f"{SMALL} --aheads 2 --lsm-weight 0.1"
REQUIRED = "--outdir unused --dict unused"
CTC = "--mtlalpha 0.5 --ctc_type builtin --dropout-rate 0"
SEARCH = "--result-label unused --model unused --beam-size 3 --nbest 3 --maxlenratio 0.5"


def summarize_array(array):
    """Return a few statistics that depend on every element of `array`, mostly on its edges."""
    array = np.asarray(array)
    flat = np.abs(array).ravel().astype(float)
    samples = flat[np.linspace(0, len(flat) - 1, 12).astype(int)]
    return [str(array.dtype), list(array.shape), [flat.mean(), *samples.tolist()]]


def compute_features():
    time = np.arange(4000)
    noise = np.random.RandomState(0).randn(4000)
    wave = (0.3 * np.sin(time * 0.05) + 0.05 * noise).astype(np.float32)
    pause = wave * np.interp(time, [0, 900, 1100, 3000, 3200], [1e-4, 1e-4, 1, 1, 1e-4])
    spectrum = librosa.stft(wave, 256, 64)
    fbank = {"type": "fbank", "fs": 16000, "n_mels": FEATURE_COUNT, "n_fft": 256, "n_shift": 64}
    results = {
        "fbank": logmelspectrogram(wave, 16000, FEATURE_COUNT, 256, 64),
        "spectrogram": spectrogram(wave.astype(np.float64), 256, 64),
        "preprocess": Transformation({"process": [fbank, {"type": "delta"}]})(wave),
        "stft": spectrum,
        "istft": librosa.istft(spectrum, 64, 256, "hann"),
        "griffinlim": librosa.griffinlim(np.abs(spectrum), 2, 64, random_state=0),
        "mel": librosa.filters.mel(16000, 256, FEATURE_COUNT, norm=1),
        "mfcc": librosa.feature.mfcc(wave, 16000, n_mfcc=5, n_fft=256, n_mels=FEATURE_COUNT),
        "trim": librosa.effects.trim(pause, 30, np.max, 512, 128)[1],
        "resample": librosa.resample(wave, 16000, 12000),
        "resampy": resampy.resample(wave, 16000, 8000, filter="kaiser_fast"),
    }
    return {name: summarize_array(array) for name, array in results.items()}


def build_model(program, module, options, *sizes):
    parser = importlib.import_module(f"espnet.bin.{program}").get_parser()
    path, name = module.split(":")
    cls = getattr(importlib.import_module(f"espnet.nets.{path}"), name)
    cls.add_arguments(parser)
    arguments, _ = parser.parse_known_args(f"{REQUIRED} {options}".split())
    vars(arguments).update(char_list=TOKENS, spk_embed_dim=None, spc_dim=None)
    model = cls(*sizes, arguments)
    is_torch = isinstance(model, torch.nn.Module)
    named = model.named_parameters() if is_torch else model.namedparams()
    random = np.random.RandomState(1)
    for _, weight in sorted(named, key=lambda pair: pair[0]):
        values = random.uniform(-0.7, 0.7, weight.shape).astype(np.float32)
        weight.data = torch.from_numpy(values) if is_torch else values
    return model, arguments


def parse_search_options(program, options=""):
    parser = importlib.import_module(f"espnet.bin.{program}").get_parser()
    return parser.parse_known_args(f"{SEARCH} {options}".split())[0]


def make_batch():
    speech = np.random.RandomState(2).randn(2, 24, FEATURE_COUNT).astype(np.float32)
    speech[1, 19:] = 0
    text = torch.tensor([[2, 3, 3, 4], [5, 6, -1, -1]])
    return torch.from_numpy(speech), torch.tensor([24, 19]), text


def run_training_step(model, *inputs):
    """Return the loss before a step, the gradient norm, and the loss after the step."""
    model.eval()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    loss = model(*inputs)
    loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 5)
    optimizer.step()
    return [float(value) for value in (loss.detach(), norm, model(*inputs).detach())]


def format_hypotheses(hypotheses):
    return [[" ".join(str(int(i)) for i in h["yseq"]), float(h["score"])] for h in hypotheses]


def run_recognition(module, options):
    model, _ = build_model("asr_train", module, f"{options} {CTC}", FEATURE_COUNT, len(TOKENS))
    speech, lengths, text = make_batch()
    results = {"learning": run_training_step(model, speech, lengths, text)}
    utterances = [row[:length].numpy() for row, length in zip(speech, lengths)]  # noqa: B905
    search = parse_search_options("asr_recog", "--ctc-weight 0.3")
    with torch.no_grad():
        results["one"] = format_hypotheses(model.recognize(utterances[0], search, TOKENS))
        if "blstmp" in options:
            results["batch"] = [
                *map(format_hypotheses, model.recognize_batch(utterances, search, TOKENS))
            ]
        results["v2"] = format_hypotheses(
            h._asdict() for h in run_beam_search(model, utterances[0])[:3]
        )
    return results


def run_beam_search(model, utterance):
    from espnet.nets.batch_beam_search import BatchBeamSearch
    from espnet.nets.beam_search import BeamSearch
    from espnet.nets.scorer_interface import BatchScorerInterface

    scorers = model.scorers()
    batched = {k: v for k, v in scorers.items() if isinstance(v, BatchScorerInterface)}
    cls, last = BatchBeamSearch if batched.get("decoder") else BeamSearch, len(TOKENS) - 1
    weights = {"decoder": 0.7, "ctc": 0.3}
    search = cls(batched if cls is BatchBeamSearch else scorers, weights, 3, last + 1, last, last)
    return search(torch.as_tensor(model.encode(utterance)), maxlenratio=0.9)


def run_translation():
    module = "pytorch_backend.e2e_st_transformer:E2E"
    model, _ = build_model(
        "st_train", module, f"{TRANSFORMER} --asr-weight 0.3 {CTC}", FEATURE_COUNT, len(TOKENS)
    )
    speech, lengths, text = make_batch()
    steps = run_training_step(model, speech, lengths, text, text)
    with torch.no_grad():
        best = model.translate(speech[0].numpy(), parse_search_options("st_trans"), TOKENS)
    return {"learning": steps, "one": format_hypotheses(best)}


def run_synthesis():
    options = (
        f"{SMALL} --train-json unused --valid-json unused --embed-dim 8 --econv-chans 8 "
        "--prenet-units 8 --postnet-chans 8 --dropout-rate 0 --use-residual true"
    )
    module = "pytorch_backend.e2e_tts_tacotron2:Tacotron2"
    model, _ = build_model("tts_train", module, options, len(TOKENS), FEATURE_COUNT)
    speech, lengths, text = make_batch()
    stops = (torch.arange(24) >= lengths[:, None] - 1).float()
    return run_training_step(model, text.clamp(min=0), torch.tensor([4, 2]), speech, stops, lengths)


def run_chainer_recognition():
    import chainer

    options = f"{RNN} {CTC} --atype location"
    model, _ = build_model(
        "asr_train", "chainer_backend.e2e_asr:E2E", options, FEATURE_COUNT, len(TOKENS)
    )
    speech, lengths, text = make_batch()
    utterances = [chainer.Variable(speech[i, : lengths[i]].numpy()) for i in (0, 1)]
    labels = [chainer.Variable(row[row >= 0].int().numpy()) for row in text]
    with chainer.using_config("train", False):
        loss, *_ = model(utterances, lengths.int().numpy(), labels)
    best = model.recognize(
        speech[0].numpy(), parse_search_options("asr_recog", "--ctc-weight 0.3"), TOKENS
    )
    return {"loss": float(loss.data), "one": format_hypotheses(best)}


def compute_arithmetic():
    numbers = torch.tensor([-7, 7, 12])
    results = [numbers / 2, torch.div(numbers, 5), numbers // 2, 30 / numbers, torch.full((2,), 3)]
    return [[str(result.dtype), result.tolist()] for result in results]


if __name__ == "__main__":
    all_results = {
        "arithmetic": compute_arithmetic(),
        "features": compute_features(),
        "rnn": run_recognition("pytorch_backend.e2e_asr:E2E", f"{RNN} --atype location"),
        "transformer": run_recognition("pytorch_backend.e2e_asr_transformer:E2E", TRANSFORMER),
        "translation": run_translation(),
        "synthesis": run_synthesis(),
        "chainer": run_chainer_recognition(),
    }
    with open(sys.argv[1], "w") as file:
        json.dump(all_results, file, sort_keys=True)
