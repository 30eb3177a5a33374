"""Reads one object from a Kaldi archive: a matrix, a vector or a recording."""

import io
import re
import struct

import numpy as np

from chainer_compat.formats.audio import locate_audio
from chainer_compat.formats.errors import CorpusError, RejectedEntryError
from chainer_compat.formats.kaldi_compressed import HEADER, locate_compressed
from chainer_compat.formats.lazy_arrays import Feature, RawArray
from chainer_compat.formats.numpy_files import locate_npy
from chainer_compat.formats.sources import ByteSource, MemorySource

# Parsing takes several times the text's size in memory.
MAX_TEXT_BYTES = 1 << 27

_MATRIX_DTYPES: dict[bytes, np.dtype] = {b"\0BFM ": np.dtype("<f4"), b"\0BDM ": np.dtype("<f8")}
_VECTOR_DTYPES: dict[bytes, np.dtype] = {b"\0BFV ": np.dtype("<f4"), b"\0BDV ": np.dtype("<f8")}
# Kaldi writes each integer after one byte that gives its width.
_ONE_SIZE = struct.Struct("<bi")
_TWO_SIZES = struct.Struct("<bibi")
_INTEGER = np.dtype([("width", "i1"), ("value", "<i4")])


def locate_kaldi(source: ByteSource, offset: int) -> Feature:
    if offset >= (size := source.size):
        raise CorpusError(f"truncated file or wrong offset: the file has only {size:,} bytes")
    head = source.peek(offset, 32)
    try:
        if head[:2] == b"\0B":
            return _locate_binary(source, offset, head)
    except struct.error:
        raise CorpusError("truncated: the file ends inside a header") from None
    if head.startswith(b"RIFF"):
        return locate_audio(source, offset)
    if head.startswith(b"fLaC") and offset == 0:
        return locate_audio(source)
    # NPY, AUDIO and PKL are kaldiio's extensions of the format.
    if head.startswith(b"NPY"):
        return locate_npy(_read_embedded_file(source, offset + 3))
    if head.startswith(b"AUDIO"):
        return locate_audio(_read_embedded_file(source, offset + 5))
    if head.startswith(b"PKL"):
        raise RejectedEntryError(
            "the entry is pickled, and unpickling can run code; save it as a matrix"
        )
    if head.lstrip().startswith(b"["):
        return _read_text(source, offset + head.index(b"[") + 1)
    return _read_text_integers(source, offset)


def _locate_binary(source: ByteSource, offset: int, head: bytes) -> Feature:
    tag = head[:5]
    if tag in _MATRIX_DTYPES:
        width, rows, other_width, columns = _TWO_SIZES.unpack_from(head, 5)
        if width == other_width == 4 and rows >= 0 and columns >= 0:
            return RawArray(source, offset + 15, (rows, columns), _MATRIX_DTYPES[tag])
    elif tag == b"\0BCM " or head[2:6] in (b"CM2 ", b"CM3 "):
        start = head.index(b" ") + 1
        end = start + HEADER.size
        return locate_compressed(head[2 : start - 1], source, offset + end, head[start:end])
    elif tag in _VECTOR_DTYPES:
        width, length = _ONE_SIZE.unpack_from(head, 5)
        if width == 4 and length >= 0:
            return RawArray(source, offset + 10, (length,), _VECTOR_DTYPES[tag])
    else:
        width, length = _ONE_SIZE.unpack_from(head, 2)
        if width == 4 and length >= 0:
            integers = RawArray(source, offset + 7, (length,), _INTEGER).read()
            if (integers["width"] == 4).all():
                return integers["value"].copy()
    raise CorpusError(f"corrupt header or unsupported Kaldi type: {head[:15]!r}")


def _read_embedded_file(source: ByteSource, offset: int) -> MemorySource:
    """Read the file at `offset`: one byte for the width of its length, the length, the data."""
    width = source.read(offset, 1)[0]
    length = int.from_bytes(source.read(offset + 1, width), "little")
    return MemorySource(source.name, source.read(offset + 1 + width, length))


def _read_until(end: bytes, source: ByteSource, offset: int) -> bytes:
    blocks = []
    for start in range(offset, offset + MAX_TEXT_BYTES, 1 << 16):
        block, found, _ = source.peek(start, 1 << 16).partition(end)
        blocks.append(block)
        if found:
            return b"".join(blocks)
        if not block or not block.isascii():
            raise CorpusError(f"truncated or corrupt: the text has no closing {end.decode()!r}")
    raise RejectedEntryError(f"the text is longer than the limit of {MAX_TEXT_BYTES:,} bytes")


def _read_text(source: ByteSource, offset: int) -> np.ndarray:
    """Parse the text after a `[`. Kaldi writes a vector on one line and a matrix on several."""
    text = _read_until(b"]", source, offset)
    if not text.decode("ascii").strip():
        return np.empty(0, np.float32)
    return np.loadtxt(io.BytesIO(text), np.float32, comments=None, ndmin=2 if b"\n" in text else 1)


def _read_text_integers(source: ByteSource, offset: int) -> np.ndarray:
    """Parse a line of integers, such as an alignment. Only a preceding key validates `offset`."""
    before = source.peek(max(offset - 1024, 0), min(offset, 1024)).rpartition(b"\n")[2]
    line = source.peek(offset, 32).partition(b"\n")[0]
    is_at_start = re.fullmatch(rb"[^\s\0]+[ \t]", before) if offset else line
    if is_at_start and re.fullmatch(rb"[-0-9 \t\r]*", line):
        return np.array([int(n) for n in _read_until(b"\n", source, offset).split()], np.int32)
    hint = "an archive needs PATH:OFFSET" if offset == 0 else "wrong offset or corrupt file"
    raise CorpusError(f"no Kaldi object starts at byte {offset}: {hint}")
