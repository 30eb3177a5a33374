"""Readers for the files that a config names: utterance tables, CMVN statistics and recordings."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import h5py
import numpy as np

from chainer_compat.formats.errors import READ_ERRORS, add_error_context
from chainer_compat.formats.kaldi import locate_kaldi
from chainer_compat.formats.lazy_arrays import RawArray, to_array
from chainer_compat.formats.reader import BatchReader, FileCache
from chainer_compat.formats.sources import MemorySource
from chainer_compat.preprocess.step import PreprocessError

Path = str | os.PathLike[str]

_ARK_KEY = re.compile(rb"\s*(\S+) ")


def read_table(path: Path) -> dict[str, str]:
    """Read lines of `key value`, such as utt2spk."""
    table = {}
    with _wrap_read_errors(path), open(path, encoding="utf-8-sig") as lines:
        for number, line in enumerate(lines, 1):
            match line.strip().split(None, 1):
                case [key, value]:
                    table[key] = value
                case [key]:
                    raise ValueError(f"line {number} has no value after {key!r:.80}")
    return table


def get_table_entry[T](uttid: str | None, table: Mapping[str, T], file: object) -> T:
    """Return `table[uttid]`. Errors name `file`, from which `table` was read."""
    if uttid is None:
        raise PreprocessError(f"{file} is looked up by utterance id, so pass uttid_list")
    try:
        return table[uttid]
    except KeyError:
        raise PreprocessError(f"{file} has no entry for {uttid!r}") from None


def read_numbers(path: Path) -> dict[str, float]:
    """Read lines of `key number`."""
    table = read_table(path)
    with _wrap_read_errors(path):
        return {key: float(value) for key, value in table.items()}


def read_statistics(path: str, filetype: str) -> dict[str | None, np.ndarray]:
    """Read CMVN statistics by speaker. Global statistics have the key None."""
    if filetype in ("mat", "npy"):
        with _wrap_read_errors(None):
            return {None: BatchReader(FileCache(), False).read(path, filetype)}
    if filetype == "ark":
        with _wrap_read_errors(path), open(path, "rb") as file:
            return dict(_iter_ark_entries(path, file.read()))
    if filetype == "hdf5":
        with _wrap_read_errors(path), h5py.File(path, "r") as file:
            return {speaker: sums[()] for speaker, sums in file.items()}
    raise PreprocessError(f"filetype must be mat, npy, ark or hdf5, not {filetype!r}")


def _iter_ark_entries(path: str, contents: bytes) -> Iterator[tuple[str, np.ndarray]]:
    if contents.lstrip().startswith((b"\0B", b"[")):
        raise ValueError("the file holds one matrix, not an archive; give filetype: mat")
    source, position = MemorySource(path, contents), 0
    while key := _ARK_KEY.match(contents, position):
        matrix = locate_kaldi(source, key.end())
        sums = to_array(matrix)
        if isinstance(matrix, RawArray):
            position = matrix.offset + sums.nbytes
        elif contents[key.end()]:  # Text; a binary object starts with a zero.
            position = contents.index(b"]", key.end()) + 1
        else:
            raise ValueError("statistics must be uncompressed matrices")
        yield key[1].decode(), sums
    if contents[position:].strip():
        raise ValueError("truncated: the last key has no statistics")


class RecordingTable:
    """Noises or impulse responses by utterance id, read on demand.

    `path` is a table of `utterance-id file` for the `filetype` "list", and an HDF5 file of encoded
    recordings for "sound.hdf5".
    """

    def __init__(self, path: Path, filetype: str) -> None:
        if filetype == "list":
            self._feats = read_table(path)
        elif filetype == "sound.hdf5":
            with _wrap_read_errors(path), h5py.File(path, "r") as file:
                self._feats = {uttid: f"{path}:{uttid}" for uttid in file}
        else:
            raise PreprocessError(f"filetype must be list or sound.hdf5, not {filetype!r}")
        if not self._feats:
            raise PreprocessError(f"{path} lists no recordings")
        self.uttids = list(self._feats)
        self._path = path
        self._filetype = "sound" if filetype == "list" else filetype
        self._indexes = FileCache()

    def read_recording(self, uttid: str | None) -> np.ndarray:
        feat = get_table_entry(uttid, self._feats, self._path)
        with _wrap_read_errors(self._path):
            return BatchReader(self._indexes, False).read(feat, self._filetype)


@contextmanager
def _wrap_read_errors(path: Path | None) -> Iterator[None]:
    """Convert a read error into a PreprocessError whose message starts with `path`."""
    try:
        yield
    except READ_ERRORS as error:
        raise PreprocessError(str(add_error_context(error, path) if path else error)) from error
