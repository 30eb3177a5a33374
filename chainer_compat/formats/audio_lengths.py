"""Distinguishes a truncated recording from an inexact header. libsndfile reports neither."""

import re
import struct

from chainer_compat.formats.errors import CorpusError, make_truncation_error
from chainer_compat.formats.sources import ByteSource

# The placeholder sizes that sox, ffmpeg and others write when their output is a pipe.
_UNKNOWN_SIZES = range(0x7F000000, 0x80000100), range(0xFFFFFF00, 1 << 32), (0, 2**64 - 1)
# Magic bytes -> the size field, and the number of bytes that the size excludes.
_SIZE_FIELDS = {
    b"FORM": (struct.Struct(">4xI"), 8),  # AIFF
    b"RIFX": (struct.Struct(">4xI"), 8),
    b"RF64": (struct.Struct("<20xQ"), 8),
    b"riff": (struct.Struct("<16xQ"), 0),  # Wave64
    b".snd": (struct.Struct(">8xI"), 24),  # AU
}
_WAV_HEADER_BYTES = 44  # The minimum.
_OGG_PAGE = struct.Struct("<5xB20xB")  # flags, number of segments
_MAX_OGG_PAGE_BYTES = 65_307
_END_OF_STREAM_FLAG = 4
_ID3_HEADER, _FRAME_HEADER = 10, 4
# The start of a Layer III frame, with a valid version and bit rate.
_SYNC = re.compile(rb"\xff[\xe2\xe3\xf2\xf3\xfa\xfb][\x10-\xef]")
# A Xing header whose flags are odd, which means that the number of frames comes next.
_FRAME_COUNT = re.compile(rb"(?s)(?:Xing|Info)\0\0\0[\x01\x03\x05\x07\x09\x0b\x0d\x0f](.{4})")
_MPEG1_KILOBITS = (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320)
_MPEG2_KILOBITS = (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160)
# A decoder skips the Xing header's frame, and the encoder's delay and padding.
_SKIPPED_FRAMES = 6


def is_unknown_size(size: int) -> bool:
    """Return whether a header's `size` is a placeholder. Such a stream is read to its end."""
    return any(size in sizes for sizes in _UNKNOWN_SIZES)


def is_within_tolerance(claimed: int, actual: int, header_bytes: int = _WAV_HEADER_BYTES) -> bool:
    """Allow for writers that include the header in `claimed`, or round it up to a block."""
    return claimed - actual <= max(header_bytes, min(claimed // 100, 1024))


def check_length(source: ByteSource) -> None:
    """Raise `CorpusError` if `source`, a non-WAV recording, is shorter than its header claims."""
    head = source.peek(0, 1024)
    if head[:4] == b"OggS":
        if not _has_final_ogg_page(source):
            raise CorpusError("truncated: the Ogg stream has no end")
    elif (claimed := _parse_claimed_size(head)) and not is_within_tolerance(claimed, source.size):
        raise make_truncation_error(claimed, "bytes", source.size)


def _parse_claimed_size(head: bytes) -> int | None:
    if head[:4] in _SIZE_FIELDS:
        field, excluded_bytes = _SIZE_FIELDS[head[:4]]
        (size,) = field.unpack_from(head.ljust(field.size, b"\0"))
        return None if is_unknown_size(size) else size + excluded_bytes
    # libsndfile itself rejects Shorten, SPHERE's embedded compression.
    if head[:7] == b"NIST_1A" and b"embedded" not in head:
        fields = {name: int(n) for name, n in re.findall(rb"\n(\w+) -[is]1? (\d+)(?=\s)", head)}
        frame_bytes = fields.get(b"channel_count", 1) * fields.get(b"sample_n_bytes", 1)
        return 1024 + fields.get(b"sample_count", 0) * frame_bytes
    return None


def _has_final_ogg_page(source: ByteSource) -> bool:
    """Return whether `source` has a complete page with the end-of-stream flag."""
    tail = source.peek(max(source.size - _MAX_OGG_PAGE_BYTES, 0), _MAX_OGG_PAGE_BYTES)
    for page in re.finditer(rb"OggS\0(?=.{22})", tail, re.DOTALL):
        flags, segments = _OGG_PAGE.unpack_from(tail, page.start())
        table = page.start() + _OGG_PAGE.size
        end = table + segments + sum(tail[table : table + segments])
        if flags & _END_OF_STREAM_FLAG and end <= len(tail):
            return True
    return False


def check_mp3(data: bytes, rate: int, samples_read: int) -> None:
    """Raise `CorpusError` if `data` is truncated, or has more samples than `samples_read`.

    libsndfile stops at its expected length, which is only an estimate if the file has no Xing
    header with a frame count. So this counts the frames.
    """
    is_mpeg1 = rate >= 32000
    kilobits, frame_samples = (_MPEG1_KILOBITS, 1152) if is_mpeg1 else (_MPEG2_KILOBITS, 576)
    # The size field of a leading ID3 tag has seven bits per byte.
    tag_size = sum(byte << 7 * index for index, byte in enumerate(data[9:5:-1]))
    start = offset = _ID3_HEADER + tag_size if data.startswith(b"ID3") else 0
    frame_count = 0
    while _SYNC.match(data, offset):
        bit_rate, padding = 1000 * kilobits[data[offset + 2] >> 4], data[offset + 2] >> 1 & 1
        offset += frame_samples // 8 * bit_rate // rate + padding
        frame_count += 1
    if offset > len(data):
        raise CorpusError("truncated: the MP3 ends inside a frame")
    xing_header = _FRAME_COUNT.search(data, start, start + 64)
    claimed = int.from_bytes(xing_header[1], "big") if xing_header else 0
    is_at_end = offset + _FRAME_HEADER > len(data)
    if is_at_end and frame_count < claimed:
        raise make_truncation_error(claimed, "frames", frame_count)
    if samples_read < (frame_count - _SKIPPED_FRAMES) * frame_samples:
        raise CorpusError(
            f"libsndfile reads {samples_read:,} of this MP3's {frame_count * frame_samples:,} "
            "samples, because no header gives the true length; convert it to WAV with sox or ffmpeg"
        )
