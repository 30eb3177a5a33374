"""Rejecting data or a language model whose token ids disagree with a dictionary or a model."""

import argparse
import functools
import json
import os
import re
from typing import Any

from chainer_compat.core.background_read import take_result
from chainer_compat.legacy.dictionary import token_lists
from chainer_compat.legacy.dictionary.parser import normalize_dictionary, override_contents
from chainer_compat.legacy.dictionary.token_lists import RECORDED_LISTS, TokenPairs

# The form of a symbol that data2json.sh's --oov may name.
_SPECIAL_SYMBOL = re.compile(r"<.+>|\[.+\]")


def check_training(arguments: argparse.Namespace) -> None:
    """Normalize --dict, and compare it with the training and validation data.

    The tokens of outputs that --dict does not describe are added to `arguments`, which the trainer
    then stores in model.json.
    """
    values = vars(arguments)
    dictionary = values.get("dict")
    has_dictionary = isinstance(dictionary, str) and os.path.isfile(dictionary)
    tokens = []
    if has_dictionary and not _continues_with_blank_tokens(values):
        tokens = ["<blank>", *normalize_dictionary(values["dict"])]
    training, validation = values.get("train_json"), values.get("valid_json")
    recorded = [token_lists.to_token_list(pairs) for pairs in _read_cached_pairs(training)]
    if tokens and recorded:
        recorded[0] = []
    expected = token_lists.get_token_lists(
        {**values, "char_list": tokens, RECORDED_LISTS: recorded}
    )
    for path in (training, validation):
        for index, pairs in enumerate(_read_cached_pairs(path)[: len(expected)]):
            if conflict := _describe_conflict(pairs, expected[index], path):
                is_from_data = expected[index] == recorded[index] if recorded[index:] else False
                raise ValueError(
                    f"{conflict} in {training if is_from_data else dictionary}: it was made with "
                    "another dictionary. Make the training and validation data.json again from the "
                    "dictionary to train with, or give --dict the one that they were made with"
                )
    if any(recorded):
        values[RECORDED_LISTS] = recorded


def _read_cached_pairs(path: Any) -> list[TokenPairs]:
    """Return `read_token_pairs(path)`, cached because trainers parse their arguments twice."""
    is_file = isinstance(path, str) and os.path.isfile(path)
    return _read_pairs(os.path.abspath(path), os.stat(path).st_ctime_ns) if is_file else []


@functools.lru_cache(maxsize=2)
def _read_pairs(path: str, change_time: int) -> list[TokenPairs]:
    pairs = take_result("token pairs", os.stat(path))
    return token_lists.read_token_pairs(path) if pairs is None else pairs


def _continues_with_blank_tokens(values: dict[str, Any]) -> bool:
    """Return whether an existing language model has a row of weights for a blank line."""
    directory = os.path.dirname(values["resume"]) if values["resume"] else values["outdir"]
    saved = token_lists.read_model_arguments(os.path.join(directory, "model.json"))
    ids = saved.get("char_list_dict") or {}
    return "<unk>" in ids and not {"\n", "\r\n"}.isdisjoint(ids) and "\t" not in "".join(ids)


def check_decoding(arguments: argparse.Namespace, data_path: str) -> None:
    """Compare the model's tokens with those of the data at `data_path` and of --rnnlm."""
    values = vars(arguments)
    config_path = _find_config(values, "model")
    _normalize_char_list(config_path)
    expected = token_lists.read_model_token_lists(config_path)
    if not any(expected):
        return
    for pairs, tokens in zip(token_lists.read_token_pairs(data_path), expected, strict=False):
        # Transcripts that consist of a single token throughout are placeholders.
        if len(pairs) > 1 and (conflict := _describe_conflict(pairs, tokens, data_path)):
            raise ValueError(
                f"{conflict} for the model of {config_path}: the data was made with another "
                "dictionary. Make it again from the dictionary and the sentencepiece model that "
                "the model was trained with"
            )
    if isinstance(values.get("rnnlm"), str):
        lm_path = _find_config(values, "rnnlm")
        lm_lists = token_lists.get_token_lists(token_lists.read_model_arguments(lm_path))
        lm_tokens = lm_lists[0] if lm_lists else []
        for token_id, (lm_token, token) in enumerate(zip(lm_tokens, expected[0], strict=False)):
            if lm_token and token and lm_token != token:
                raise ValueError(
                    f"id {token_id} is {lm_token!r} in {lm_path} but {token!r} in {config_path}: "
                    "the language model was trained with another dictionary. Train it with the "
                    "model's dictionary, or give a word-level one to --word-rnnlm"
                )


def _find_config(values: dict[str, Any], flag: str) -> str:
    return values.get(f"{flag}_conf") or os.path.join(os.path.dirname(values[flag]), "model.json")


def _normalize_char_list(config_path: str) -> None:
    """A model that ESPnet trained from a tab-separated dictionary has ids in its `char_list`."""
    tokens = token_lists.read_model_arguments(config_path).get("char_list")
    if isinstance(tokens, list) and any(isinstance(t, str) and "\t" in t for t in tokens):
        with open(config_path, "rb") as file:
            config = json.load(file)
        arguments = config[-1] if isinstance(config, list) else config
        arguments["char_list"] = list(map(token_lists.normalize_token, tokens))
        override_contents(config_path, json.dumps(config).encode())


def _describe_conflict(pairs: TokenPairs, tokens: list[str], path: object) -> str | None:
    """Describe the lowest id that has one token in `pairs` and another in `tokens`."""
    known = set(tokens)
    for (token_id, token), uttid in sorted(pairs.items()):
        expected = tokens[token_id] if token_id < len(tokens) else ""
        is_oov = token not in known and _SPECIAL_SYMBOL.fullmatch(expected)
        if expected and expected != token and not is_oov:
            return f"id {token_id} is {token!r} in {path} (utterance {uttid}) but {expected!r}"
    return None
