"""What the model and the converter of a training config require of each utterance."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from chainer_compat.cli.check.subsampling import (
    Encoder,
    Layer,
    make_rnn_encoder,
    make_transformer_encoder,
)
from chainer_compat.corpus.columns import parse_tokens
from chainer_compat.formats.errors import EntryError

CONVERTER_CAUSE = "unsupported by the converter"
TASKS = ("asr", "st", "mt", "tts", "vc")

Settings = Mapping[str, Any]


@dataclass(frozen=True)
class ModelRequirements:
    """The requirements of one training config.

    Args:
        task: One of `TASKS`.
        counts: For "input" and "output", how many the converter reads.
        allows_more: Whether the converter ignores further inputs and outputs.
        encoders: One for each input that is encoded; None if its subsampling is unknown.
        ctc_outputs: The indices of the outputs that have a CTC loss.
    """

    task: str
    counts: Mapping[str, int]
    allows_more: bool
    encoders: Sequence[Encoder | None] = ()
    ctc_outputs: Sequence[int] = ()

    def iter_errors(
        self, entry: Mapping[str, Any], input_lengths: Sequence[int | None]
    ) -> Iterator[tuple[str, str]]:
        """Yield `(cause, detail)`. In `input_lengths`, an unreadable input is None or 0."""
        for side, count in self.counts.items():
            yield from self._check_side(side, count, entry.get(side, []))
        inputs = zip(entry.get("input", []), input_lengths, self.encoders, strict=False)
        for item, length, encoder in inputs:
            if length and encoder:
                yield from self._check_length(f"{item.get('name')}", length, encoder, entry)

    def _check_side(self, side: str, count: int, items: list[Any]) -> Iterator[tuple[str, str]]:
        if len(items) < count or (len(items) > count and not self.allows_more):
            names = ", ".join(str(item.get("name")) for item in items) or "none"
            detail = f"{self.task} training takes {count} {side}(s), but the entry has {names}"
            if self.task == "asr" and side == "output" and len(items) > count:
                detail += " (ESPnet up to 0.8 ignores the others)"
            yield CONVERTER_CAUSE, detail
        if side == "output":
            is_text = self.task != "vc"
            for item in (item for item in items[:count] if ("tokenid" in item) != is_text):
                key = "tokenid" if is_text else "feat"
                yield CONVERTER_CAUSE, f"{self.task} training needs a {key} in {item.get('name')}"

    def _check_length(
        self, name: str, length: int, encoder: Encoder, entry: Mapping[str, Any]
    ) -> Iterator[tuple[str, str]]:
        if not (frame_count := encoder.count_frames(length)):
            detail = f"{name} has {length} frames, {encoder.name} needs"
            yield "too short for the encoder", f"{detail} {encoder.count_input_frames(1)}"
            return
        for index in self.ctc_outputs:
            # `UtteranceChecker` and `_check_side` report these errors.
            with contextlib.suppress(EntryError, LookupError):
                tokens = parse_tokens((output := entry["output"][index])["tokenid"])
                # An alignment has a frame for each token, and a blank between equal neighbours.
                required_count = len(tokens) + np.count_nonzero(tokens[1:] == tokens[:-1])
                if frame_count < required_count:
                    detail = (
                        f"{name} has {length} frames, {frame_count} after {encoder.name}, and "
                        f"the {len(tokens)} tokens of {output.get('name')} need {required_count}"
                    )
                    yield "too short for CTC", detail


def make_requirements(settings: Settings) -> ModelRequirements:
    """Return the requirements of `settings`, a training config. Missing keys have their default."""
    task = settings.get("task", "asr")
    if task not in TASKS:
        raise ValueError(f"task must be one of {', '.join(TASKS)}, not {task!r}")
    if task == "mt":
        return ModelRequirements(task, {"output": 2}, allows_more=True)
    if task in ("tts", "vc"):
        keys = ("use_speaker_embedding", "use_second_target")
        counts = {"input": 1 + any(_get_value(settings, key, False) for key in keys), "output": 1}
        encoders = [_make_conversion_encoder(settings)] if task == "vc" else []
        return ModelRequirements(task, counts, allows_more=True, encoders=encoders)
    if task == "st":
        has_ctc = all(_get_value(settings, key, 0.0) > 0 for key in ("asr_weight", "mtlalpha"))
        counts, encoders = {"input": 1, "output": 2}, [_make_encoder(settings)]
        return ModelRequirements(task, counts, False, encoders, [1] if has_ctc else [])
    return _make_asr_requirements(settings)


def _make_asr_requirements(settings: Settings) -> ModelRequirements:
    module = str(settings.get("model_module"))
    # A recipe passes `--num-spkrs` on the command line.
    is_mixture = "e2e_asr_mix" in module or "elayers_sd" in settings
    speaker_count = _get_value(settings, "num_spkrs", 2 if is_mixture else 1)
    encoder_count = _get_value(settings, "num_encs", 2 if "mulenc" in module else 1)
    encoders = [_make_encoder(_select_encoder(settings, i)) for i in range(encoder_count)]
    if "transducer" in module:
        has_ctc = any(_get_value(settings, key, False) for key in ("aux_ctc", "use_ctc_loss"))
    else:
        has_ctc = _get_value(settings, "mtlalpha", 0.5) > 0
    counts = {"input": encoder_count, "output": speaker_count}
    allows_more = encoder_count > 1 or speaker_count > 1
    return ModelRequirements("asr", counts, allows_more, encoders, range(speaker_count * has_ctc))


def _select_encoder(settings: Settings, index: int) -> Settings:
    """Return `settings` with the value for encoder `index` in place of each list of values."""
    lists = {key: settings.get(key) for key in ("etype", "elayers", "subsample")}
    selected = {k: v[min(index, len(v) - 1)] for k, v in lists.items() if isinstance(v, list) and v}
    return {**settings, **selected}


def _make_encoder(settings: Settings) -> Encoder | None:
    module = str(settings.get("model_module", ""))
    is_chainer = "chainer_backend" in module or (
        not module and settings.get("backend") == "chainer"
    )
    # The last two keys are the transducer's, in later releases.
    keys = ("transformer_input_layer", "transformer_enc_input_layer", "custom_enc_input_layer")
    input_layer = next((str(settings[key]) for key in keys if key in settings), None)
    if settings.get("etype") in ("transformer", "custom"):
        if "tdnn" in str(settings.get("enc_block_arch")):
            return None
        return make_transformer_encoder(input_layer or "conv2d")
    is_transformer = any(name in module for name in ("transformer", "conformer", "maskctc"))
    if is_transformer or (input_layer and "etype" not in settings and "transducer" not in module):
        return make_transformer_encoder(input_layer or "conv2d", is_chainer)
    is_known = not module or module.startswith("espnet.nets.") or "etype" in settings
    return make_rnn_encoder(settings, is_chainer) if is_known else None


def _make_conversion_encoder(settings: Settings) -> Encoder | None:
    has_prenet = _get_value(settings, "eprenet_conv_layers", 0) != 0
    input_layer = "linear" if has_prenet else settings.get("transformer_input_layer", "linear")
    factor = max(_get_value(settings, "encoder_reduction_factor", 1), 1)
    encoder = make_transformer_encoder(str(input_layer))
    return encoder and Encoder(encoder.name, [Layer(factor, factor), *encoder.layers])


def _get_value[Value](settings: Settings, key: str, default: Value) -> Value:
    """Return `settings[key]`, converted to the type of `default`."""
    try:
        return msgspec.convert(settings.get(key, default), type(default), strict=False)
    except msgspec.ValidationError as error:
        raise ValueError(f"{key.replace('_', '-')}: {error}") from None
