"""Converting a text file to token ids with array operations on its bytes.

The result equals `[token_ids.get(token, unknown_id) for token in line.split()]` for each line.
"""

import re
from collections.abc import Iterator, Mapping

import numpy as np

from chainer_compat.corpus.sentences import Chunk, Sentences

_CHUNK_BYTES = 2**18  # A chunk's temporary arrays then fit in the CPU's cache.
_NON_ASCII_SPACE = re.compile(r"[^\S\0-\x7f]")
_IS_SPACE = np.array([chr(code).isspace() for code in range(ord(" ") + 1)])
# A key's unused bytes are 0xFF, which UTF-8 never contains. Indexed by the number of used bytes.
_FILLERS = np.array([2**64 - 256**count for count in range(9)], np.uint64)
_EMPTY_KEY = np.uint64(2**64 - 1)
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class _HashTable:
    """Maps the distinct 64-bit `keys` to 1, 2, 3 and so on, and any other key to 0."""

    def __init__(self, keys: list[int]) -> None:
        bit_count = max(len(keys).bit_length() + 3, 12)
        self._shift = np.uint64(64 - bit_count)
        # Linear probing never wraps around, since there is a spare slot for each key.
        self._keys = np.full(2**bit_count + len(keys), _EMPTY_KEY)
        self._values = np.zeros(len(self._keys), np.int32)
        slots = self._compute_slots(np.array(keys, np.uint64)).tolist()
        for value, (key, slot) in enumerate(zip(keys, slots, strict=True), 1):
            while self._values[slot]:
                slot += 1
            self._keys[slot], self._values[slot] = key, value

    def _compute_slots(self, keys: np.ndarray) -> np.ndarray:
        return (keys * _MULTIPLIER >> self._shift).view(np.int64)

    def find_values(self, keys: np.ndarray) -> np.ndarray:
        slots = self._compute_slots(keys)
        pending = np.flatnonzero(self._keys.take(slots) != keys)
        while len(pending := pending[self._values.take(slots[pending]) != 0]):
            slots[pending] += 1
            pending = pending[self._keys.take(slots[pending]) != keys[pending]]
        return self._values.take(slots)


class _Vocabulary:
    """A trie with one hash table for each depth, so that a lookup compares every byte.

    The first key of a token is its first 8 bytes. Each further key is the number of the parent
    node and the next 4 bytes. Node 0 of each depth stands for a prefix that no token has.
    """

    def __init__(self, token_ids: Mapping[str, int], unknown_id: int) -> None:
        self.unknown_id = unknown_id
        self._levels: list[tuple[_HashTable, np.ndarray]] = []
        # The parent node's bytes, the remaining bytes and the id of each token.
        pending = [(b"", t.encode(), i) for t, i in token_ids.items() if t.split() == [t]]
        while pending:
            nodes: dict[int, int] = {}
            ids, longer = np.full(len(pending) + 1, unknown_id, np.int32), []
            for parent, remainder, token_id in pending:
                data = parent + remainder
                key = int.from_bytes(data[:8].ljust(8, b"\xff"), "little")
                node = nodes.setdefault(key, len(nodes) + 1)
                if len(data) > 8:
                    longer.append((node.to_bytes(4, "little"), data[8:], token_id))
                else:
                    ids[node] = token_id
            self._levels.append((_HashTable(list(nodes)), ids))
            pending = longer

    def find_ids(self, words: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """Return the id of each token. `words[i]` is the 8 bytes of the text from index i on."""
        keys = words.take(starts) | _FILLERS.take(lengths, mode="clip")
        table, ids = self._levels[0]
        nodes = table.find_values(keys)
        result = ids.take(nodes)
        indices = np.flatnonzero(lengths > 8)
        nodes = nodes[indices]
        for depth, (table, ids) in enumerate(self._levels[1:]):
            if not len(indices):
                break
            remaining = lengths[indices] - (offset := 8 + 4 * depth)
            keys = words[starts[indices] + offset] | _FILLERS.take(remaining, mode="clip")
            nodes = table.find_values(keys << np.uint64(32) | nodes.astype(np.uint64))
            result[indices] = ids.take(nodes)
            longer = np.flatnonzero(remaining > 4)
            indices, nodes = indices[longer], nodes[longer]
        result[indices] = self.unknown_id  # These are longer than every token.
        return result


def read_sentences(path: str, token_ids: Mapping[str, int]) -> Sentences:
    """Return the lines of the UTF-8 file at `path`. A token not in `token_ids` becomes <unk>."""
    vocabulary = _Vocabulary(token_ids, token_ids["<unk>"])
    return Sentences(_tokenize_lines(lines, vocabulary) for lines in _iter_lines(path))


def _iter_lines(path: str) -> Iterator[bytes]:
    """Yield groups of lines that each end in a line feed, as they would in text mode."""
    with open(path, "rb") as file:
        while lines := file.read(_CHUNK_BYTES) + file.readline():
            if b"\r" in lines:
                lines = lines.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
            yield lines if lines.endswith(b"\n") else lines + b"\n"


def _tokenize_lines(lines: bytes, vocabulary: _Vocabulary) -> Chunk:
    data = np.frombuffer(lines, np.uint8)
    ends = np.flatnonzero(data <= ord(" "))
    separators = data.take(ends)
    is_line_end = separators == ord("\n")
    if ((separators != ord(" ")) ^ is_line_end).any():  # Most control characters are no whitespace.
        is_space = _IS_SPACE[separators]
        ends, is_line_end = ends[is_space], is_line_end[is_space]
    starts = np.concatenate([[0], ends[:-1] + 1])
    lengths = ends - starts
    token_counts = np.flatnonzero(is_line_end) + 1  # Up to the end of each line.
    if not lengths.all():
        nonempty = np.flatnonzero(lengths)
        starts, lengths = starts[nonempty], lengths[nonempty]
        token_counts = np.searchsorted(nonempty, token_counts)
    words = np.ndarray(len(lines), "<u8", lines + bytes(7), strides=(1,))
    ids = vocabulary.find_ids(words, starts, lengths)
    if not lines.isascii():
        # Only an unknown token can contain invalid UTF-8 or a non-ASCII space.
        unknown = np.flatnonzero(ids == vocabulary.unknown_id)
        spans = zip(starts[unknown].tolist(), lengths[unknown].tolist(), strict=True)
        if _NON_ASCII_SPACE.search(b" ".join([lines[i : i + n] for i, n in spans]).decode()):
            return _tokenize_lines(_NON_ASCII_SPACE.sub(" ", lines.decode()).encode(), vocabulary)
    return ids, np.diff(token_counts, prepend=0)
