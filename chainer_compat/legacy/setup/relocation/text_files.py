"""Finding the values in each type of text file, as edits that leave every other byte in place."""

import contextlib
import itertools
import json
import os
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import BinaryIO

import yaml

from chainer_compat.legacy.setup.relocation.values import PathMapper, rewrite_value

# The start and end offsets of the bytes to replace, and their replacement.
type Edit = tuple[int, int, bytes]
type Scanner = Callable[[BinaryIO, PathMapper], Iterator[Edit]]

_CHUNK_BYTES = 2**20
_LOOKAHEAD_BYTES = 2**12
_MAX_TOKEN_BYTES = 2**24
_STRING = r'"(?:[^"\\]++|\\.)*+"'
_TEXT_KEY = r'"(?:(?:rec_)?(?:text|token)|utt2spk|name)"\s*+:\s*+(?=")'
# Skips a bounded number of tokens, and then captures the next string unless it is a key. Utterance
# ids and transcripts identify the data, so they are never rewritten.
_JSON_TOKENS = re.compile(
    rf"""
    (?: [^"]{{1,256}}+
      | {_TEXT_KEY} {_STRING}
      | (?!{_TEXT_KEY}) (?: "(?:[^"\\/]++|\\[^/])*+" | {_STRING} (?=\s*+:) )
    ){{0,200}}+
    (?: (?!{_STRING}\s*+:) ({_STRING}) )?
    """.encode(),
    re.VERBOSE,
)
# In each, group 1 is the value.
_SCP_LINE = re.compile(rb"\s*\S+\s+(.*\S)")
_LIST_LINE = re.compile(rb"(?:\xef\xbb\xbf)?+\s*+(?!#)(.*\S)")
_CONFIG_LINE = re.compile(
    rb"(?:\xef\xbb\xbf)?+\s*+(?![#;])(?:[\w.-]+\s*[=:]\s*)?(.*?\S)(?=\s+#|\s*\Z)"
)


class BinaryFileError(ValueError):
    """The file has the name of a text file, but contains a NUL byte."""


def _check_text(data: bytes) -> bytes:
    if 0 in data:
        raise BinaryFileError
    if len(data) > _MAX_TOKEN_BYTES:
        raise ValueError(f"a line, string or YAML document exceeds {_MAX_TOKEN_BYTES:,} bytes")
    return data


def _decode(data: bytes) -> str:
    return data.decode("utf-8", "surrogateescape")


def _encode(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def _scan_lines(pattern: re.Pattern[bytes], file: BinaryIO, map_path: PathMapper) -> Iterator[Edit]:
    offset = 0
    while line := _check_text(file.readline(_MAX_TOKEN_BYTES + 1)):
        if b"/" in line and (match := pattern.match(line)):
            value = os.fsdecode(match[1])
            if (rewritten := rewrite_value(value, map_path)) != value:
                yield offset + match.start(1), offset + match.end(1), os.fsencode(rewritten)
        offset += len(line)


def _scan_json(file: BinaryIO, map_path: PathMapper) -> Iterator[Edit]:
    buffer, offset, position, is_complete = b"", 0, 0, False
    while True:
        match = _JSON_TOKENS.match(buffer, position)
        assert match  # Every part of the pattern is optional.
        is_stalled = match.end() == position
        if not is_complete and (is_stalled or match.end() > len(buffer) - _LOOKAHEAD_BYTES):
            is_complete = not (chunk := file.read(_CHUNK_BYTES))
            buffer, offset, position = _check_text(buffer[position:] + chunk), offset + position, 0
            continue
        if is_stalled:
            return
        position = match.end()
        if (literal := match[1]) and (rewritten := _rewrite_literal(literal, map_path)):
            yield offset + match.start(1), offset + position, rewritten


def _rewrite_literal(literal: bytes, map_path: PathMapper) -> bytes | None:
    """Rewrite a JSON string, and retain its style of escaping. Return None if it is unchanged."""
    text = _decode(literal)
    value = json.loads(text, strict=False) if "\\" in text else text[1:-1]
    if (rewritten := rewrite_value(value, map_path)) == value:
        return None
    is_escaped = text.isascii() and ("\\u" in text or not rewritten.isprintable())
    encoded = json.dumps(rewritten, ensure_ascii=is_escaped)
    return _encode(encoded.replace("/", "\\/") if "\\/" in text else encoded)


def _scan_yaml(file: BinaryIO, map_path: PathMapper) -> Iterator[Edit]:
    text = _decode(_check_text(file.read(_MAX_TOKEN_BYTES + 1)))
    try:
        tokens = list(yaml.scan(text)) if "/" in text else []
    except yaml.YAMLError as error:
        raise ValueError(f"not valid YAML: {' '.join(str(error).split())}") from error
    for previous, token in itertools.pairwise(tokens):
        if not isinstance(token, yaml.ScalarToken) or isinstance(previous, yaml.KeyToken):
            continue
        if (rewritten := rewrite_value(token.value, map_path)) != token.value:
            start, end = token.start_mark.index, token.end_mark.index
            source = _format_scalar(text[start:end], token.value.strip(), rewritten)
            yield len(_encode(text[:start])), len(_encode(text[:end])), _encode(source)


def _format_scalar(source: str, old: str, new: str) -> str:
    """Return the YAML scalar `source` with the value `new`, in double quotes if that needs them."""
    edited = source.replace(old, new.strip())
    with contextlib.suppress(yaml.YAMLError):
        # A comma or bracket would end a plain scalar inside a flow collection.
        has_new_indicator = any(char in new and char not in old for char in ",[]{}?")
        if yaml.safe_load(edited) == new and not has_new_indicator:
            return edited
    return json.dumps(new, ensure_ascii=False) + source[len(source.rstrip()) :]


_SCANNERS: dict[str, Scanner] = {
    r".*\.jsonl?": _scan_json,
    r".*\.ya?ml": _scan_yaml,
    r".*\.scp(\.\d+)?": partial(_scan_lines, _SCP_LINE),
    r".*(\.f?list|\.lst|_list)": partial(_scan_lines, _LIST_LINE),
    r".*\.(conf|config|cfg|ini)": partial(_scan_lines, _CONFIG_LINE),
}


def get_scanner(name: str) -> Scanner | None:
    """Return the scanner for a file called `name`, or None if such a file is never rewritten."""
    return next(
        (scan for pattern, scan in _SCANNERS.items() if re.fullmatch(pattern, name.lower())), None
    )
