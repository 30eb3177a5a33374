"""The fast path for indexing a data.json: one parse, one block at a time.

A regular expression guesses where an entry ends, and msgspec verifies the guess by parsing the
block up to that offset as a complete object. An unverifiable file raises, and the caller uses
`json`.
"""

import codecs
import contextlib
import io
import json
import re
import uuid
from array import array
from collections.abc import Callable, Iterator
from itertools import islice, pairwise
from typing import Any

import msgspec
import numpy as np

from chainer_compat.corpus.manifest.index import (
    IndexBuilder,
    ManifestIndex,
    RegularEntry,
    StrictEntry,
    TranscribedEntry,
)

# Small enough to stay in the CPU cache across all passes over a block.
BLOCK_BYTES = 1 << 19
GUESSES_PER_BLOCK = 16

_UTTS_START = re.compile(rb'[{,]\s*"utts"\s*:\s*(\{)')
_ENTRY_SEPARATOR = re.compile(rb'\}\s*(,)\s*"[^"]*"\s*:\s*\{')
_OPEN, _CLOSE, _COMMA = b"{},"
# Not strict, so that ["100", "80"] is a regular shape.
_decode_regular = msgspec.json.Decoder(dict[str, RegularEntry], strict=False).decode
_strict_decoders = (
    msgspec.json.Decoder(dict[str, TranscribedEntry]),
    msgspec.json.Decoder(dict[str, StrictEntry]),
)
_split_object = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode

BinaryFile = io.BufferedIOBase
# Parses an object of entries. It raises `msgspec.DecodeError` for malformed JSON.
_Parser = Callable[[bytearray | memoryview], dict[str, Any]]
_Locations = tuple[np.ndarray, list[Any]]


def scan_manifest(file: BinaryFile, with_hashes: bool = False) -> ManifestIndex:
    """Index `file`, which must be strict UTF-8 JSON with unique ids.

    `with_hashes` asks for `entry_hashes`, which saves a trainer a second pass over the entries.
    """
    builder = IndexBuilder()
    hashes = array("q")
    for offset, block, entries in iter_blocks(
        file, _parse_strictly if with_hashes else _parse_entries
    ):
        _check_utf8(block)
        locations = None
        if isinstance(next(iter(entries.values()), None), StrictEntry):
            builder.add_hashes(entries)
        if any(entries.values()):
            stream_counts = builder.add_shapes(entries.values())
            if "}" not in "".join(entries):  # A brace in an id would look like the end of an entry.
                locations = _locate_by_counting(block, stream_counts)
        starts, texts = locations or _locate_by_searching(block)
        builder.add_offsets(entries, offset + starts, texts)
        hashes.fromlist(list(map(hash, entries)))
    if not np.diff(np.sort(hashes)).all():
        raise ValueError("an id may be repeated")
    return builder.build()


def iter_blocks(
    file: BinaryFile, parse: _Parser
) -> Iterator[tuple[int, bytearray, dict[str, Any]]]:
    """Yield each block's offset, its bytes enclosed in braces, and its entries from `parse`."""
    head = file.read(BLOCK_BYTES)
    utts_start = _UTTS_START.search(head)
    if not utts_start:
        raise ValueError('no "utts" near the start')
    json.loads(head[: utts_start.end()] + b"}}")  # Raises unless this "utts" is at the top level.

    offset, size = utts_start.start(1), BLOCK_BYTES
    while True:
        block = bytearray(size)
        file.seek(offset)
        del block[file.readinto(block) :]
        block[:1] = b"{"  # Replaces the comma that follows the previous block.
        if len(block) < size:
            del block[_find_utts_end(block) :]
            yield offset, block, parse(block)
            return
        if found := _parse_complete_entries(block, parse):
            entries, comma = found
            del block[comma + 1 :]
            yield offset, block, entries
            offset, size = offset + comma, BLOCK_BYTES
        else:
            size *= 2


def _parse_complete_entries(block: bytearray, parse: _Parser) -> tuple[dict[str, Any], int] | None:
    """Parse `block` up to a comma between two entries, near its end. Also return that offset."""
    for guess in islice(_ENTRY_SEPARATOR.finditer(block, len(block) * 15 // 16), GUESSES_PER_BLOCK):
        comma = guess.start(1)
        block[comma] = _CLOSE
        try:
            return parse(memoryview(block)[: comma + 1]), comma
        except msgspec.DecodeError:
            block[comma] = _COMMA
    return None


def _parse_strictly(text: bytearray | memoryview) -> dict[str, Any]:
    """Map each id to its `StrictEntry`. If any entry has another form, call `_parse_entries`."""
    for decoder in _strict_decoders:
        with contextlib.suppress(msgspec.ValidationError):
            return decoder.decode(text)
    return _parse_entries(text)


def _parse_entries(text: bytearray | memoryview) -> dict[str, Any]:
    """Map each id to its `RegularEntry`, or every id to None if any entry is irregular."""
    try:
        return _decode_regular(text)
    except msgspec.ValidationError:
        return dict.fromkeys(_split_object(text))


def _find_utts_end(block: bytearray) -> int:
    """Parse the file's last `block`, including trailing keys, and return where "utts" ends."""
    unique_key = uuid.uuid4().hex
    rest = _split_object(f'{{"{unique_key}":{block.decode()}')
    if "utts" in rest:
        raise ValueError('a later "utts" replaces this one')
    return len(rest[unique_key])


def _check_utf8(block: bytearray) -> None:
    """Validate `block`, because msgspec does not validate the values that it skips."""
    if not block.isascii():  # Chunks that fit in the CPU cache decode twice as fast.
        pieces: Any = (block[start : start + (1 << 16)] for start in range(0, len(block), 1 << 16))
        for _ in codecs.iterdecode(pieces, "utf-8"):
            pass


def _locate_by_counting(block: bytearray, stream_counts: np.ndarray) -> _Locations | None:
    """Locate entries by their opening braces. Return None if `block` has any other braces."""
    braces = np.flatnonzero(np.frombuffer(block, np.uint8) == _OPEN)[1:]
    object_counts = stream_counts + 1
    if len(braces) != object_counts.sum():
        return None
    starts = braces[object_counts.cumsum() - object_counts]
    view = memoryview(block)
    limits = pairwise([*starts.tolist(), len(block) - 1])
    return starts, [view[start : block.rfind(_CLOSE, start, limit) + 1] for start, limit in limits]


def _locate_by_searching(block: bytearray) -> _Locations:
    """Locate entries by searching for their bytes, which msgspec returns without offsets."""
    texts: list[Any] = list(_split_object(block).values())
    starts = []
    end = 1
    for text in texts:
        # The entry nearly always starts at the next brace, which is faster to verify than to find.
        start = block.find(_OPEN, end, end + 256)
        if not block.startswith(text, start):
            start = block.index(text, end)
        starts.append(start)
        end = start + len(text)
    return np.array(starts, np.int64), texts
