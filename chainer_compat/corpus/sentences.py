"""A language model's sentences in one flat token array, and their batches."""

import zlib
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

# The ids of consecutive sentences, concatenated, and the length of each of those sentences.
Chunk = tuple[np.ndarray, np.ndarray]

CHUNK_SENTENCES = 2**13


class Sentences(Sequence[Any]):
    """The sentences of `chunks` as a read-only sequence of int32 arrays."""

    def __init__(self, chunks: Iterable[Chunk]) -> None:
        # The ids are stored in the narrowest integer type.
        # A bytearray grows without a copy, whereas concatenation would double the peak memory.
        tokens, offsets = bytearray(), bytearray(8)
        dtype, token_count, max_length = np.dtype(np.uint8), 0, 0
        for ids, lengths in chunks:
            bounds = (ids.min(initial=0), ids.max(initial=0))
            if (wider := np.result_type(dtype, *map(np.min_scalar_type, bounds))) != dtype:
                tokens, dtype = bytearray(np.frombuffer(tokens, dtype).astype(wider).data), wider
            tokens += ids.astype(dtype).data
            offsets += (token_count + lengths.cumsum(dtype=np.int64)).data
            token_count += len(ids)
            max_length = max(max_length, int(lengths.max(initial=0)))
        tokens += bytes(max_length * dtype.itemsize)
        self._tokens = np.frombuffer(tokens, dtype)[:token_count]
        self._offsets = np.frombuffer(offsets, np.int64)
        # Row i is the `max_length` ids from index i on, so a batch is one indexing operation.
        self._windows = sliding_window_view(np.frombuffer(tokens, dtype), max_length)

    @property
    def token_count(self) -> int:
        return len(self._tokens)

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, index: Any) -> Any:
        index = range(len(self))[index]
        if isinstance(index, range):
            return [self[each] for each in index]
        return self._tokens[self._offsets[index] : self._offsets[index + 1]].astype(np.int32)

    def iter_chunks(self) -> Iterator[tuple[np.ndarray, list[int]]]:
        """Yield the int32 ids of consecutive sentences, and the boundaries between those."""
        for start in range(0, len(self), CHUNK_SENTENCES):
            offsets = self._offsets[start : start + CHUNK_SENTENCES + 1]
            ids = self._tokens[offsets[0] : offsets[-1]].astype(np.int32)
            yield ids, (offsets - offsets[0]).tolist()

    def count_id(self, token_id: int) -> int:
        """Return the number of occurrences of `token_id`."""
        blocks = np.array_split(self._tokens, self.token_count // 2**20 + 1)
        return sum(int(np.count_nonzero(block == token_id)) for block in blocks)

    def compute_checksums(self) -> np.ndarray:
        """Return the CRC-32 of each sentence's int32 array."""
        checksums, start = np.empty(len(self), np.uint32), 0
        for ids, boundaries in self.iter_chunks():
            view = ids.data
            values = [zlib.crc32(view[begin:end]) for begin, end in pairwise(boundaries)]
            checksums[start : (start := start + len(values))] = values
        return checksums

    def make_batches(self, batch_size: int, max_length: int) -> list[np.ndarray]:
        """Return the sentence indices of each batch, longest sentences first, as ESPnet does.

        A positive `max_length` divides `batch_size` by `1 + longest_length // max_length`.
        """
        lengths = np.diff(self._offsets).astype(np.min_scalar_type(self._windows.shape[1]))
        order = np.argsort(~lengths, kind="stable")  # A radix sort, for up to 16 bits.
        batches, start = [], 0
        while start < len(order):
            divisor = int(lengths[order[start]]) // max_length + 1 if max_length > 0 else 1
            batches.append(order[start : (start := start + max(batch_size // divisor, 1))])
        return batches

    def gather_rows(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the sentences at `indices` as rows with arbitrary padding, and their lengths."""
        starts = self._offsets[indices]
        lengths = self._offsets[indices + 1] - starts
        return self._windows[starts, : lengths.max()], lengths


class SentenceBatch(Sequence[Any]):
    """The pairs `(<sos> w1 w2, w1 w2 <eos>)` of the `sentences` at `indices`, as int64 arrays."""

    def __init__(self, sentences: Sentences, indices: np.ndarray, sos: int, eos: int) -> None:
        self._sentences, self._indices, self._sos, self._eos = sentences, indices, sos, eos

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        ids = self._sentences[self._indices[index]]
        return np.append(self._sos, ids), np.append(ids, self._eos)

    def pad_pairs(self, input_padding: int, target_padding: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the matrix of the inputs and the matrix of the targets."""
        rows, lengths = self._sentences.gather_rows(self._indices)
        shape = (len(rows), rows.shape[1] + 1)
        inputs, targets = np.empty(shape, np.int64), np.empty(shape, np.int64)
        inputs[:, 0], inputs[:, 1:] = self._sos, rows
        targets[:, :-1], targets[:, -1] = rows, self._eos
        # A batch has similar lengths, so usually few columns or none contain padding.
        if (first := lengths.min() + 1) < shape[1]:
            is_padding = np.arange(first, shape[1]) > lengths[:, None]
            inputs[:, first:][is_padding] = input_padding
            targets[:, first:][is_padding] = target_padding
            targets[np.arange(len(rows)), lengths] = self._eos
        return inputs, targets
