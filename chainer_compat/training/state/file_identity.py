"""Identifying a config's files by their contents, so that they can be moved or rewritten."""

import codecs
import contextlib
import os
import re
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from chainer_compat.formats.errors import READ_ERRORS
from chainer_compat.preprocess.files import read_statistics
from chainer_compat.training.snapshot.schema import FileIdentity

# A larger file is identified by its size and by this many evenly spaced bytes.
_MAX_READ_BYTES = 2**26
_BLOCK_BYTES = 2**20
_SAMPLED_SPEAKERS = 4
_SAMPLED_RECORDINGS = 16
# A directory's name may contain spaces. A slash after a delimiter starts another path.
_ABSOLUTE_DIRECTORY = re.compile(rb"""(?<![^\s"'=:,])/+(?:[^/\n]*[^/\s"'=:,]/+)*""")


def iter_strings(value: Any) -> Iterator[str]:
    """Yield the strings and paths among the values of a config."""
    if isinstance(value, str | os.PathLike):
        yield os.fsdecode(value)
    elif isinstance(value, Mapping):
        for key in sorted(value, key=str):
            yield from iter_strings(value[key])
    elif isinstance(value, list | tuple):
        for item in value:
            yield from iter_strings(item)


def identify_file(path: str) -> FileIdentity | None:
    """Return the identity of the regular file at `path`, or None if there is no readable one."""
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return None
    if (size := os.path.getsize(path)) > _MAX_READ_BYTES:
        return FileIdentity(_checksum_blocks(path, size))
    if identity := _identify_statistics(path):
        return identity
    with open(path, "rb") as file:
        contents = file.read()
    return FileIdentity(zlib.crc32(contents) if b"\0" in contents else _checksum_text(contents))


def is_same_file(saved: FileIdentity, current: FileIdentity) -> bool:
    """Return whether the contents are equal; for CMVN statistics, equal within a tolerance."""
    if saved.digest != current.digest or not saved.deviations:
        return saved.digest == current.digest
    errors = np.subtract([saved.means, saved.deviations], [current.means, current.deviations])
    # In a bin that contains only dither, recomputing moves the mean by its standard error.
    fraction = np.clip(6 / saved.frame_count**0.5, 0.01, 0.1)
    # The second term covers rounding in a constant bin, whose deviation is zero.
    tolerance = fraction * np.array(saved.deviations) + 1e-3 * np.abs(saved.means)
    return bool(np.all(abs(errors) <= tolerance))


def _checksum_blocks(path: str, size: int) -> int:
    digest = zlib.crc32(str(size).encode())
    with open(path, "rb") as file:
        for offset in range(0, size, max(size * _BLOCK_BYTES // _MAX_READ_BYTES, _BLOCK_BYTES)):
            file.seek(offset)
            digest = zlib.crc32(file.read(_BLOCK_BYTES), digest)
    return digest


def _checksum_text(contents: bytes) -> int:
    """Ignore spacing and the directories of absolute paths; include some of the listed files."""
    lines = [line.split() for line in contents.removeprefix(codecs.BOM_UTF8).splitlines()]
    lines = [words for words in lines if words]
    digest = zlib.crc32(_ABSOLUTE_DIRECTORY.sub(b"", b"\n".join(map(b" ".join, lines))))
    for words in lines[:: len(lines) // _SAMPLED_RECORDINGS + 1]:
        # The size is the same for a recording that was converted again with other dither.
        paths = (b" ".join(words[start:]) for start in (0, 1, -1))
        if path := next((p for p in paths if b"/" in p and os.path.isfile(p)), None):
            digest = zlib.crc32(str(os.path.getsize(path)).encode(), digest)
    return digest


def _identify_statistics(path: str) -> FileIdentity | None:
    """Return None unless `path` contains CMVN statistics in a format that `cmvn` reads."""
    for filetype in ("npy", "hdf5", "ark", "mat"):
        with contextlib.suppress(*READ_ERRORS):
            return _summarize_statistics(read_statistics(path, filetype))
    return None


def _summarize_statistics(statistics: Mapping[str | None, np.ndarray]) -> FileIdentity:
    speakers = sorted(statistics, key=str)
    sums = np.array([statistics[speaker] for speaker in speakers], np.float64)
    # Kaldi's layout: sums and a frame count in the first row, squares and a zero in the second.
    if sums.ndim != 3 or sums.shape[1] != 2 or sums[:, 1, -1].any() or not sums[:, 0, -1].any():
        raise ValueError("not CMVN statistics")
    counts = sums[:, 0, -1].round().tolist()
    # Speakers with the most frames have the lowest variance. The total covers the others.
    indices = np.argsort(counts, kind="stable")[-_SAMPLED_SPEAKERS:] if speakers[1:] else slice(0)
    sums = np.concatenate([sums.sum(axis=0, keepdims=True), sums[indices]])
    moments = np.nan_to_num(sums[:, :, :-1] / np.maximum(sums[:, :1, -1:], 1))
    means = moments[:, 0].reshape(-1)
    deviations = np.sqrt(np.maximum(moments[:, 1].reshape(-1) - means**2, 0))
    digest = zlib.crc32(repr((speakers, counts, sums.shape)).encode(errors="surrogatepass"))
    frame_count = max(float(sums[:, 0, -1].min()), 1)
    return FileIdentity(digest, means.round(6).tolist(), deviations.round(6).tolist(), frame_count)
