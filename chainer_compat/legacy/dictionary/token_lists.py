"""Which token each id means, according to a data.json, a model.json or a trainer's arguments."""

import io
import itertools
import json
import os
from collections import Counter
from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np

from chainer_compat.corpus.manifest.scan import iter_blocks

# The argument, and thereby the key in model.json, for the outputs that --dict does not describe:
# a TTS model's text, and the source language of MT and ST.
RECORDED_LISTS = "output_token_lists"
# Id 0 is the blank. Id 1 is <unk>, which recog_wav.sh gives to all of its dummy transcript.
FIRST_TOKEN_ID = 2

# Of a larger data.json, every utterance with a new id is read, and at most this many others.
_SAMPLED_UTTERANCES = 10_000
_MAX_TOKEN_ID = 2**24

# An output's `(id, token)` pairs, each with the id of an utterance in which it occurs.
TokenPairs = dict[tuple[int, str], str]


class _Output(msgspec.Struct, gc=False):
    token: str = ""
    tokenid: str = ""


class _Entry(msgspec.Struct, gc=False):
    output: tuple[_Output, ...] = ()


_decode_entries = msgspec.json.Decoder(dict[str, _Entry]).decode


def read_token_pairs(path: object) -> list[TokenPairs]:
    """Return the pairs of each output. The list is empty unless `path` is a regular data.json."""
    if not (isinstance(path, str) and os.path.isfile(path)):  # A pipe can be read only once.
        return []
    try:
        with io.BufferedReader(io.FileIO(path)) as file:
            return scan_token_pairs(file)
    except (OSError, ValueError, msgspec.DecodeError):  # The program reports its own error.
        return []


def scan_token_pairs(file: io.BufferedIOBase) -> list[TokenPairs]:
    """Return the pairs of each output of the data.json `file`, which is read block by block."""
    selectors: list[_OutputSelector] = []
    for _, _, entries in iter_blocks(file, _decode_entries):
        for index in itertools.count():
            outputs = [(key, e.output[index]) for key, e in entries.items() if e.output[index:]]
            if not outputs:
                break
            if index == len(selectors):
                selectors.append(_OutputSelector())
            selectors[index].add_outputs(outputs)
    return [_collect_pairs(selector.list_selected()) for selector in selectors]


class _OutputSelector:
    """Selects evenly spaced outputs, and each output in which an id occurs for the first time."""

    def __init__(self) -> None:
        self._sample: list[tuple[str, _Output]] = []
        self._with_new_ids: list[tuple[str, _Output]] = []
        self._count, self._stride = 0, 1
        self._is_seen = np.zeros(_MAX_TOKEN_ID + 1, bool)
        self._is_seen[-1] = True  # The id that separates two outputs.

    def add_outputs(self, outputs: list[tuple[str, _Output]]) -> None:
        self._sample += outputs[-self._count % self._stride :: self._stride]
        self._count += len(outputs)
        while len(self._sample) > _SAMPLED_UTTERANCES:
            self._sample, self._stride = self._sample[::2], self._stride * 2
        self._with_new_ids += self._select_new_ids(outputs)

    def list_selected(self) -> list[tuple[str, _Output]]:
        return self._sample if self._stride == 1 else self._sample + self._with_new_ids

    def _select_new_ids(self, outputs: list[tuple[str, _Output]]) -> list[tuple[str, _Output]]:
        try:
            text = " -1 ".join([output.tokenid for _, output in outputs])
            ids = np.fromstring(text, np.int64, sep=" ")
            offsets, separators = np.flatnonzero(~self._is_seen[ids]), np.flatnonzero(ids < 0)
            if len(separators) >= len(outputs):
                raise ValueError("a token id is negative")
        except (IndexError, ValueError):
            if len(outputs) == 1:
                return outputs
            return [selected for output in outputs for selected in self._select_new_ids([output])]
        new_ids, first_indices = np.unique(ids[offsets], return_index=True)
        self._is_seen[new_ids] = True
        return [outputs[row] for row in np.unique(separators.searchsorted(offsets[first_indices]))]


def _collect_pairs(outputs: list[tuple[str, _Output]]) -> TokenPairs:
    pairs: dict[tuple[bytes, bytes], str] = {}
    for uttid, output in outputs:
        # Bytes split at ASCII whitespace only, as sym2int.pl does.
        ids, tokens = output.tokenid.encode().split(), output.token.encode().split()
        if len(ids) == len(tokens):
            pairs.update(zip(zip(ids, tokens, strict=True), itertools.repeat(uttid)))
    return {
        (int(token_id), token.decode()): uttid
        for (token_id, token), uttid in pairs.items()
        if token_id.isdigit() and FIRST_TOKEN_ID <= int(token_id) < _MAX_TOKEN_ID
    }


def to_token_list(pairs: TokenPairs) -> list[str]:
    """Return the tokens by id, with "" for an id that has none, or several as --oov's has."""
    counts = Counter(token_id for token_id, _ in pairs)
    tokens = {token_id: token for token_id, token in pairs if counts[token_id] == 1}
    return [tokens.get(token_id, "") for token_id in range(max(tokens, default=-1) + 1)]


def normalize_token(token: str) -> str:
    """Remove the BOM, tab, id and line end that ESPnet's own parser leaves in a token."""
    return b"".join(token.removeprefix("\ufeff").encode().split()[:1]).decode()


def get_token_lists(arguments: Mapping[str, Any]) -> list[list[str]]:
    """Return each output's tokens by id, from a trainer's arguments or those in a model.json."""
    recorded, tokens = arguments.get(RECORDED_LISTS) or [], arguments.get("char_list")
    if not tokens and (ids := arguments.get("char_list_dict")):  # A language model's.
        by_id = {token_id: token for token, token_id in ids.items()}
        tokens = [by_id.get(token_id, "") for token_id in range(max(by_id) + 1)]
    if not (isinstance(tokens, list) and tokens and all(isinstance(t, str) for t in tokens)):
        return recorded
    tokens = list(map(normalize_token, tokens))
    if (speaker_count := arguments.get("num_spkrs") or 1) > 1:
        return [tokens] * speaker_count
    return [tokens, tokens] if arguments.get("tie_src_tgt_embedding") else [tokens, *recorded[1:]]


def read_model_arguments(path: str) -> dict[str, Any]:
    """Return the trainer's arguments from the model.json at `path`; {} if it has none."""
    try:
        # Unlike `open`, FileIO gives the stored file while a trainer's write of it is deferred.
        with io.FileIO(path) as file:
            config = json.load(file)
    except (OSError, ValueError):
        return {}
    arguments = config[-1] if isinstance(config, list) and config else config
    return arguments if isinstance(arguments, dict) else {}


def read_model_token_lists(path: str) -> list[list[str]]:
    """Return the token lists of the model that the model.json at `path` describes."""
    arguments = read_model_arguments(path)
    if RECORDED_LISTS not in arguments and _has_original_data(path, arguments):
        arguments[RECORDED_LISTS] = list(
            map(to_token_list, read_token_pairs(arguments["valid_json"]))
        )
    return get_token_lists(arguments)


def _has_original_data(path: str, arguments: Mapping[str, Any]) -> bool:
    """Return whether --valid-json still names the file that the model was validated on."""
    try:
        is_same_recipe = os.path.samefile(arguments["outdir"], os.path.dirname(path) or ".")
        return is_same_recipe and os.path.getmtime(arguments["valid_json"]) < os.path.getmtime(path)
    except (KeyError, OSError, TypeError):
        return False
