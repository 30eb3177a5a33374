"""NumPy's .npy files, and .npz archives of them."""

import functools
import io
import struct
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from numpy.lib import format as npy

from chainer_compat.formats.errors import CorpusError, MissingKeyError, RejectedEntryError
from chainer_compat.formats.key_index import KeyIndex
from chainer_compat.formats.lazy_arrays import Feature, RawArray
from chainer_compat.formats.sources import ByteSource, FileSource, MemorySource, check_entry_size

# The signature of a zip member's header, and the lengths of the two fields that follow it.
_MEMBER_HEADER = struct.Struct("<4s22xHH")
# In the order of `ZipMember`'s fields.
_get_fields = attrgetter("header_offset", "compress_type", "compress_size", "file_size", "CRC")


class ZipMember(NamedTuple):
    """The location of one array in an npz file."""

    offset: int
    method: int
    stored_size: int
    size: int
    checksum: int


def locate_npy(source: ByteSource) -> Feature:
    head = source.peek(0, 12)
    if not head.startswith(npy.MAGIC_PREFIX) or len(head) < 12:
        raise CorpusError("truncated, or not an npy file; pickles are not read")
    width = 2 if head[6] == 1 else 4
    start = 8 + width + int.from_bytes(head[8 : 8 + width], "little")
    shape, is_transposed, dtype = _parse_header(source.peek(0, min(start, 10_000)))
    if is_transposed:
        return RawArray(source, start, shape[::-1], dtype).read().T
    return RawArray(source, start, shape, dtype)


# Parsing a header costs more than the read, and utterances of equal length have equal headers.
@functools.lru_cache(maxsize=4096)
def _parse_header(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype]:
    stream = io.BytesIO(header)
    is_first_version = npy.read_magic(stream) == (1, 0)
    parse = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
    try:
        shape, is_transposed, dtype = parse(stream)
    except (SyntaxError, tokenize.TokenError) as error:
        raise CorpusError("corrupt npy header") from error
    if dtype.hasobject:
        raise RejectedEntryError(
            "the array is pickled, and unpickling can run code; save it as numbers"
        )
    if min(shape, default=0) < 0:
        raise CorpusError(f"corrupt npy header: the shape is {shape}")
    return shape, is_transposed, dtype


def scan_npz(file: FileSource) -> Iterator[tuple[str, tuple[int, ...]]]:
    try:
        with open(file.descriptor, "rb", closefd=False) as stream:
            members = zipfile.ZipFile(stream).infolist()
    except zipfile.BadZipFile as error:
        raise CorpusError(f"truncated, or not an npz file: {error}") from error
    return ((info.filename, _get_fields(info)) for info in members)


def find_member(index: KeyIndex, key: str) -> ZipMember:
    found = index.get(key) or index.get(f"{key}.npy")
    if found is None:
        raise MissingKeyError.from_key(key)
    return ZipMember(*found)


def locate_member(file: FileSource, member: ZipMember) -> Feature:
    """Read `member` without a ZipFile, which has a shared position and an object per member."""
    offset, method, stored_size, size, checksum = member
    signature, *lengths = _MEMBER_HEADER.unpack(file.read(offset, _MEMBER_HEADER.size))
    if signature != b"PK\3\4":
        raise CorpusError("corrupt zip member")
    data: bytes | memoryview = file.read(offset + _MEMBER_HEADER.size + sum(lengths), stored_size)
    if method == zipfile.ZIP_DEFLATED:
        check_entry_size(size)
        try:
            data = zlib.decompressobj(-zlib.MAX_WBITS).decompress(data, size + 1)
        except zlib.error as error:
            raise CorpusError(f"corrupt zip member: {error}") from error
    elif method != zipfile.ZIP_STORED:
        raise CorpusError(f"zip method {method} is not one that NumPy writes")
    if zlib.crc32(data) != checksum:
        raise CorpusError("corrupt zip member: the checksum differs")
    return locate_npy(MemorySource(file.name, data))
