"""The vocabularies of ESPnet's models, and the arguments that their constructors take."""

import argparse
import contextlib
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from chainer_compat.legacy.dictionary import token_lists
from chainer_compat.training.output.atomic_write import MODEL_CONFIG
from chainer_compat.training.trainer_protocol import ModelDescription, Vocabulary

# By interface: each output's vocabulary, and which of `[idim, odim]` in model.json is its size.
_OUTPUTS = {
    "MTInterface": (("dictionary", 1), ("source vocabulary", 0)),
    "STInterface": (("dictionary", 1), ("source vocabulary", 1)),
    "TTSInterface": (("text vocabulary", 0),),
}
_DEFAULT_OUTPUTS = (("dictionary", 1),)
# What `build_larger_model` adds to `[idim, odim]`.
_ADDED_ROWS = (1, 2)
# The modules of an ST model that its auxiliary tasks train on the source language.
_ST_SOURCE_MODULES = ("ctc", "dec_asr", "decoder_asr", "embed_mt", "encoder_mt")
# The values of --teacher-model and --bce-pos-weight.
_CONFIGURED_TENSORS = re.compile(r"teacher\..*|.*bce_criterion\.pos_weight")


class EspnetModelDescription(ModelDescription):
    """Describes `model`, whose trainer has parsed `arguments` and written `config_path`."""

    def __init__(self, model: Any, arguments: Mapping[str, Any], config_path: Path) -> None:
        self._model, self._arguments = model, arguments
        classes = [cls.__name__ for cls in type(model).__mro__]
        self._interface = next((name for name in _OUTPUTS if name in classes), "")
        self._outputs = _OUTPUTS.get(self._interface, _DEFAULT_OUTPUTS)
        if self._interface == "STInterface" and not any(
            getattr(model, name, None) is not None for name in _ST_SOURCE_MODULES
        ):
            self._outputs = self._outputs[:1]
        self._sizes = _read_sizes(config_path)
        lists = token_lists.get_token_lists(arguments)
        if not (any(lists) and (self._sizes or _has_dictionary(arguments))):  # As in VC.
            self._outputs = ()
        self.vocabularies = self._make_vocabularies(arguments, lists, self._sizes)

    def _make_vocabularies(
        self, arguments: Mapping[str, Any], lists: list[list[str]], sizes: list[Any]
    ) -> list[Vocabulary]:
        dictionary = _assign_roles(lists[0]) if _has_dictionary(arguments) else []
        vocabularies = []
        for index, (name, size_index) in enumerate(self._outputs):
            known = lists[index] if lists[index:] else []
            size = sizes[size_index] if sizes else len(dictionary)
            # Nearly every recipe of MT and ST has one dictionary for both languages.
            is_joint = size == len(dictionary) and any(known) and _is_subset(known, dictionary)
            if dictionary and (index == 0 or is_joint):
                tokens = dictionary
            else:
                tokens = _assign_roles(["", "<unk>", *known[2:], *[""] * size][:size])
            vocabularies.append(Vocabulary(name, tokens))
        return vocabularies

    def read_vocabularies(self, weights_path: Path | None) -> list[Vocabulary]:
        if not self._outputs:
            return []
        weights_path = weights_path or Path(self._arguments.get("resume") or ".")
        paths = [path.parent / MODEL_CONFIG for path in (weights_path.resolve(), weights_path)]
        config_path = next(filter(Path.is_file, paths), paths[-1])
        arguments, sizes = (
            token_lists.read_model_arguments(str(config_path)),
            _read_sizes(config_path),
        )
        if not (sizes or _has_dictionary(arguments)):
            reason = (
                f"{config_path} is missing or names no tokens. Put the model.json that it was "
                "trained with beside it"
            )
            return [Vocabulary(new.name, [], reason) for new in self.vocabularies]
        lists = token_lists.read_model_token_lists(str(config_path))
        vocabularies = self._make_vocabularies(arguments, lists, sizes)
        if token_lists.RECORDED_LISTS in arguments:
            return vocabularies
        return [
            self._complete_vocabulary(index, vocabularies, arguments, config_path)
            for index in range(len(vocabularies))
        ]

    def _complete_vocabulary(
        self, index: int, saved: list[Vocabulary], arguments: Mapping[str, Any], config_path: Path
    ) -> Vocabulary:
        """Add the training data's tokens to `saved[index]`, for a model.json that ESPnet wrote."""
        name, tokens = saved[index].name, saved[index].tokens
        if _has_dictionary(arguments) and tokens is saved[0].tokens:
            return saved[index]
        is_joint_now = self.vocabularies[index].tokens is self.vocabularies[0].tokens
        if any(tokens[2:-1]):  # They are from --valid-json, so the recipe's data is in place.
            with contextlib.suppress(IndexError, KeyError, OSError):
                if os.path.getmtime(arguments["train_json"]) < config_path.stat().st_mtime:
                    pairs = token_lists.read_token_pairs(arguments["train_json"])[index]
                    trained = token_lists.to_token_list(pairs) + [""] * len(tokens)
                    return Vocabulary(name, [a or b for a, b in zip(tokens, trained, strict=False)])
        elif index and is_joint_now and len(tokens) == len(saved[0].tokens):
            return Vocabulary(name, saved[0].tokens)
        reason = (
            f"{config_path} does not list its tokens, and its data.json files have moved or changed"
        )
        return Vocabulary(name, tokens, reason)

    def build_larger_model(self) -> Any:
        arguments, model = argparse.Namespace(**self._arguments), self._model
        added_tokens = [f"<added{index}>" for index in range(_ADDED_ROWS[1])]
        if getattr(arguments, "char_list", None):
            arguments.char_list = [*arguments.char_list, *added_tokens]
        if getattr(arguments, "char_list_dict", None):
            arguments.n_vocab = size = arguments.n_vocab + len(added_tokens)
            if hasattr(model, "predictor"):  # The Chainer backend's, and torch's before 0.6.
                options = (
                    arguments.layer,
                    arguments.unit,
                    *([arguments.type] if "type" in arguments else []),
                )
                return type(model)(type(model.predictor)(size, *options))
            return type(model)(size, arguments)
        arguments.teacher_model = None  # FastSpeech would require it to have the same sizes.
        sizes = list(self._sizes)
        is_tied = getattr(arguments, "tie_src_tgt_embedding", False)
        for size_index in {size_index for _, size_index in self._outputs}:
            sizes[size_index] += _ADDED_ROWS[1 if is_tied else size_index]
        return type(model)(*sizes, arguments)

    def identify_vocabulary(self, tensor_name: str, added_rows: int) -> int:
        if self._interface == "STInterface":
            return int(tensor_name.partition(".")[0] in _ST_SOURCE_MODULES)
        return int(self._interface == "MTInterface" and added_rows == _ADDED_ROWS[0])

    def is_configured(self, tensor_name: str) -> bool:
        return self._interface == "TTSInterface" and bool(
            _CONFIGURED_TENSORS.fullmatch(tensor_name)
        )


def _has_dictionary(arguments: Mapping[str, Any]) -> bool:
    return bool(arguments.get("char_list") or arguments.get("char_list_dict"))


def _read_sizes(config_path: Path) -> list[Any]:
    """Return `[idim, odim]`, or [] for a language model's file and an unreadable one."""
    # `open` gives the running trainer's own file while its write is deferred.
    with contextlib.suppress(OSError, ValueError), open(config_path, "rb") as file:
        if isinstance(config := json.load(file), list) and len(config) == 3:
            return config[:2]
    return []


def _assign_roles(tokens: list[str]) -> list[str]:
    """Name the first and the last id by their roles, whichever symbols a fork has for them."""
    return ["<blank>", *tokens[1:-1], "<mask>" if tokens[-1:] == ["<mask>"] else "<eos>"]


def _is_subset(known: list[str], dictionary: list[str]) -> bool:
    """Return whether each token of `known` has the same id in `dictionary`."""
    pairs = zip(known, dictionary, strict=False)
    return len(known) <= len(dictionary) and all(token in ("", other) for token, other in pairs)
