"""Reads recordings as int16 samples of shape (frames,) or (frames, channels)."""

import io
import os
import struct

import numpy as np
import soundfile

from chainer_compat.formats import audio_lengths
from chainer_compat.formats.audio_lengths import is_unknown_size, is_within_tolerance
from chainer_compat.formats.errors import CorpusError, make_truncation_error
from chainer_compat.formats.lazy_arrays import Feature, RawArray
from chainer_compat.formats.sources import ByteSource, FileSource, MemorySource, check_entry_size

MAX_WAV_CHUNKS = 1000

_CHUNK = struct.Struct("<4sI")
_FORMAT = struct.Struct("<HHIIHH")
_PCM16 = np.dtype("<i2")
_UNKNOWN_FRAMES = 2**63 - 1  # libsndfile's frame count if the header has no length.
FULL_SCALE = 32768
# Mixing pushes a few samples past full scale: seldom past 1.5 times, and never past this factor.
MAX_OVERSHOOT = 8


def locate_audio(source: ByteSource, offset: int = 0) -> Feature:
    """Locate a WAV at `offset`, or decode all of `source` in any format that libsndfile reads."""
    if source.peek(offset, 4) == b"RIFF":
        return _locate_wav(source, offset)
    audio_lengths.check_length(source)
    return _decode_audio(source)


def _locate_wav(source: ByteSource, offset: int) -> Feature:
    """Parse the RIFF chunks directly: libsndfile is slower and does not report truncation."""
    format_chunk = b""
    position = offset + 12
    for _ in range(MAX_WAV_CHUNKS):
        head = source.peek(position, _CHUNK.size + _FORMAT.size)
        if len(head) < _CHUNK.size:
            break
        name, size = _CHUNK.unpack_from(head)
        position += _CHUNK.size
        if name == b"fmt ":
            format_chunk = head[_CHUNK.size :]
        elif name == b"data" and len(format_chunk) == _FORMAT.size:
            size = _resolve_data_size(source, offset, position, size)
            return _locate_samples(source, offset, format_chunk, position, size)
        position += size + size % 2
    raise CorpusError("truncated or corrupt: the WAV has no format chunk followed by data")


def _resolve_data_size(source: ByteSource, offset: int, start: int, claimed: int) -> int:
    """Return the size in bytes of the samples at `start`, for which the header gives `claimed`."""
    remaining = source.size - start
    if 0 < claimed <= remaining:
        return claimed
    if offset == 0 and is_unknown_size(claimed):
        return 0 if _is_chunk_start(source, start) else remaining
    is_stream = offset == 0 and is_unknown_size(int.from_bytes(source.peek(4, 4), "little"))
    if claimed and (is_stream or is_within_tolerance(claimed, remaining, start - offset)):
        return remaining
    return claimed


def _is_chunk_start(source: ByteSource, start: int) -> bool:
    """Distinguish a tag chunk after an empty recording from samples of unknown size."""
    head = source.peek(start, _CHUNK.size)
    end = start + _CHUNK.size + int.from_bytes(head[4:], "little")
    return head[:4].rstrip().isalnum() and end <= source.size


def _locate_samples(
    source: ByteSource, offset: int, format_chunk: bytes, start: int, size: int
) -> Feature:
    source.check_range(start, size)
    encoding, channels, _, _, _, bits = _FORMAT.unpack(format_chunk)
    if encoding == 1 and bits == 16 and channels:
        frames = size // (2 * channels)
        return RawArray(source, start, (frames, channels) if channels > 1 else (frames,), _PCM16)
    wav = bytearray(source.read(offset, start + size - offset))
    struct.pack_into("<I", wav, 4, len(wav) - 8)
    struct.pack_into("<I", wav, start - offset - 4, size)
    return _decode_audio(MemorySource(source.name, memoryview(wav)))


def _decode_audio(source: ByteSource) -> np.ndarray:
    stream: int | io.BytesIO
    if isinstance(source, FileSource):
        os.lseek(source.descriptor, 0, os.SEEK_SET)
        # libsndfile closes the descriptor even when it fails to open it.
        stream = os.dup(source.descriptor)
    else:
        stream = io.BytesIO(source.peek(0, source.size))
    try:
        with soundfile.SoundFile(stream) as sound:
            if sound.frames == _UNKNOWN_FRAMES:
                raise CorpusError("the header gives no length; through a pipe, write WAV instead")
            is_float = sound.subtype in ("FLOAT", "DOUBLE")
            check_entry_size(sound.frames * sound.channels * 2)
            samples = sound.read(sound.frames, "float32" if is_float else "int16")
            if sound.format == "FLAC" and len(samples) < sound.frames:
                raise make_truncation_error(sound.frames, "samples", len(samples))
            if sound.format == "MP3":
                audio_lengths.check_mp3(source.peek(0, source.size), sound.samplerate, len(samples))
    except soundfile.LibsndfileError as error:
        raise CorpusError(f"corrupt or unsupported audio: {error.error_string}") from error
    return _to_int16(samples) if is_float else samples


def _to_int16(samples: np.ndarray) -> np.ndarray:
    """Convert the float `samples` of one recording to int16. `samples` is overwritten.

    No header says whether full scale is 1, as in audio tools, or 32768, as in scripts that keep
    Kaldi's values. The scale is inferred from each recording's own samples.
    """
    magnitudes = np.abs(samples)
    peak = magnitudes.max(initial=0)
    if not peak <= FULL_SCALE * MAX_OVERSHOOT:
        raise CorpusError(f"the float samples reach {peak:g}, which 16 bits cannot hold")
    is_loud = peak > MAX_OVERSHOOT or np.count_nonzero(magnitudes > 1.5) > magnitudes.size / 20
    if not (is_loud or (magnitudes == np.rint(magnitudes)).all()):
        samples *= FULL_SCALE
    np.rint(samples, out=samples)
    return samples.clip(-FULL_SCALE, FULL_SCALE - 1, out=samples).astype(np.int16)
