"""Reads the array for a manifest's `feat` and `filetype`. `_FILE_TYPES` lists the formats."""

import os
from collections.abc import Callable
from typing import Any

import numpy as np

from chainer_compat.formats import errors, feat_syntax, hdf5, numpy_files, scp, sources
from chainer_compat.formats.audio import locate_audio
from chainer_compat.formats.errors import READ_ERRORS, CorpusError, EntryError, add_error_context
from chainer_compat.formats.feat_syntax import MAX_FEAT_LENGTH, split_kaldi, split_key
from chainer_compat.formats.file_versions import recorded_versions
from chainer_compat.formats.kaldi import locate_kaldi
from chainer_compat.formats.key_index import KeyIndex
from chainer_compat.formats.lazy_arrays import Feature, to_array
from chainer_compat.formats.sources import ByteSource, FileSource, FileVersion, MemorySource

MAX_OPEN_FILES = 128
MAX_INDEXES = 1024
# An upper bound on the header that precedes an entry's values.
_HEADER_BYTES = 1024


class FileCache:
    """State that outlives a batch: the indexes of scp and npz files, and idle open files."""

    def __init__(self) -> None:
        self._idle_files: dict[str, FileSource] = {}
        self._pid = os.getpid()
        self._indexes: dict[tuple[str, object], tuple[FileVersion, KeyIndex | str]] = {}

    def get_idle_files(self) -> dict[str, FileSource]:
        """Return the idle files by path. A reader removes a file to use it, so none is shared."""
        if self._pid != os.getpid():
            self._idle_files, self._pid = {}, os.getpid()
        return self._idle_files

    def get_index(self, file: FileSource, scan: Callable[[FileSource], Any]) -> KeyIndex:
        version = file.version
        cached = self._indexes.get((file.name, scan))
        if cached is None or cached[0] != version:
            if len(self._indexes) >= MAX_INDEXES:
                self._indexes.clear()
            try:
                cached = version, KeyIndex(scan(file))
            except CorpusError as error:
                # Cache the error, so that `check` does not rescan the file for each utterance.
                cached = version, str(error)
            self._indexes[file.name, scan] = cached
        if isinstance(cached[1], str):
            raise CorpusError(cached[1])
        return cached[1]

    def __reduce__(self) -> tuple[Any, ...]:
        return FileCache, ()

    def __del__(self, close: Callable[[], None] = hdf5.close_handles) -> None:
        # HDF5 locks an open file against writers. Other readers reopen their files on demand.
        close()


class BatchReader:
    """Reads the features of one batch.

    On a network disk, opening a file costs more than reading an utterance. So arks and HDF5 files
    stay open, and each batch only checks that their paths still refer to the same files.
    """

    def __init__(self, file_cache: FileCache, allow_commands: bool) -> None:
        self._file_cache = file_cache
        self._allow_commands = allow_commands
        self._files: dict[str, FileSource] = {}
        self._idle_files = file_cache.get_idle_files()
        self._ark_paths: set[str] = set()
        self._max_files = sources.get_descriptor_budget(8, MAX_OPEN_FILES)

    def locate(self, feat: str, filetype: str) -> Feature:
        """Validate the header of `feat`. Return a `LazyArray` if `filetype` allows one."""
        if not isinstance(feat, str) or not 0 < len(feat) <= MAX_FEAT_LENGTH:
            if isinstance(feat, os.PathLike):
                return self.locate(os.fspath(feat), filetype)
            raise EntryError(f"feat must be 1 to {MAX_FEAT_LENGTH:,} characters, not {feat!r:.80}")
        try:
            if filetype not in _FILE_TYPES:
                choices = ", ".join(_FILE_TYPES)
                raise errors.UnknownFileTypeError(f"filetype {filetype!r} is none of {choices}")
            locate, _ = _FILE_TYPES[filetype]
            feature = locate(self, feat)
            dtype = feature.dtype
            if not feature.shape or dtype.kind not in "fiucb":
                raise CorpusError(f"expected an array of numbers, not {dtype}{list(feature.shape)}")
            if not dtype.isnative:
                return to_array(feature).astype(dtype.newbyteorder("="))
            # A `LazyArray` keeps its file open, so read eagerly once `_max_files` is reached.
            return feature if len(self._files) < self._max_files else to_array(feature)
        except READ_ERRORS as error:
            raise add_error_context(error, feat) from error

    def read(self, feat: str, filetype: str) -> np.ndarray:
        feature = self.locate(feat, filetype)
        try:
            return to_array(feature)
        except READ_ERRORS as error:
            raise add_error_context(error, feat) from error

    def prefetch(self, feat: str, filetype: str, size: int) -> None:
        """Ask the kernel to prefetch `feat`. An invalid `feat` may raise any of `READ_ERRORS`.

        `size` is the estimated size in bytes. Only arks use it, to avoid reading the header.
        """
        _, prefetch = _FILE_TYPES[filetype]
        prefetch(self, feat, size)

    def copy_without_commands(self) -> "BatchReader":
        return BatchReader(self._file_cache, allow_commands=False)

    def release_files(self, *, keep_all_open: bool = False) -> None:
        """Return the arks, or all files if `keep_all_open`, to the cache for the next reader."""
        idle = self._idle_files
        for path, file in self._files.items():
            if keep_all_open or path in self._ark_paths:
                idle[path] = file
        self._files.clear()
        for path in list(idle)[: -self._max_files]:
            idle.pop(path, None)

    def _open_file(self, path: str, opener: Callable[[str], FileSource] = FileSource) -> FileSource:
        file = self._files.get(path)
        if file is None:
            file = self._idle_files.pop(path, None)
            if file is None or not file.is_current():
                file = opener(path)
            if len(self._files) < self._max_files:
                self._files[path] = file
            if (versions := recorded_versions.get()) is not None:
                versions.setdefault(path, file.version)
        return file

    def _open_source(self, name: str) -> ByteSource:
        if "|" not in name or (command := feat_syntax.parse_command(name)) is None:
            return self._open_file(name)
        if not self._allow_commands:
            raise errors.RejectedEntryError(
                "this is a command; it runs only with allow_commands=True (--allow-commands)"
            )
        return sources.run_command(command)

    def _locate_kaldi(self, feat: str) -> Feature:
        name, offset, spans = split_kaldi(feat)
        try:
            source = self._open_source(name)
        except FileNotFoundError:
            if ":" in name and os.path.isfile(split_key(name)[0]):
                raise EntryError(
                    "expected PATH:OFFSET; PATH:KEY needs a filetype such as hdf5, npz or scp"
                ) from None
            raise
        if offset:
            self._ark_paths.add(name)
        feature = locate_kaldi(source, offset)
        return feature if spans is None else feat_syntax.apply_range(feature, spans)

    def _locate_scp(self, feat: str) -> Feature:
        target = self._resolve_scp(feat)
        try:
            return self._locate_kaldi(target)
        except READ_ERRORS as error:
            raise add_error_context(error, target) from error

    def _resolve_scp(self, feat: str) -> str:
        path, key = split_key(feat)
        file = self._open_file(path)
        return scp.read_feat(file, self._file_cache.get_index(file, scp.scan_scp), key)

    def _locate_hdf5(self, feat: str) -> Feature:
        return hdf5.locate_dataset(*self._resolve_hdf5(feat))

    def _resolve_hdf5(self, feat: str) -> tuple[FileSource, str]:
        path, key = split_key(feat)
        return self._open_file(path, hdf5.open_hdf5), key

    def _locate_sound(self, feat: str) -> Feature:
        return locate_audio(self._open_source(feat))

    def _locate_sound_hdf5(self, feat: str) -> Feature:
        return locate_audio(MemorySource(feat, to_array(self._locate_hdf5(feat)).tobytes()))

    def _locate_npy(self, feat: str) -> Feature:
        return numpy_files.locate_npy(self._open_source(feat))

    def _locate_npz(self, feat: str) -> Feature:
        return numpy_files.locate_member(*self._resolve_npz(feat))

    def _resolve_npz(self, feat: str) -> tuple[FileSource, numpy_files.ZipMember]:
        path, key = split_key(feat)
        file = self._open_file(path)
        index = self._file_cache.get_index(file, numpy_files.scan_npz)
        return file, numpy_files.find_member(index, key)

    # Prefetching never runs a `command |`: it treats the command as a path, which does not exist.

    def _prefetch_kaldi(self, feat: str, size: int) -> None:
        path, offset, _ = split_kaldi(feat)
        self._open_file(path).prefetch(offset, _HEADER_BYTES + size)

    def _prefetch_scp(self, feat: str, size: int) -> None:
        self._prefetch_kaldi(self._resolve_scp(feat), size)

    def _prefetch_hdf5(self, feat: str, size: int) -> None:
        file, key = self._resolve_hdf5(feat)
        if (contiguous := hdf5.find_contiguous(file, key)) is not None:
            file.prefetch(contiguous.offset, contiguous.size_on_disk)

    def _prefetch_npz(self, feat: str, size: int) -> None:
        file, member = self._resolve_npz(feat)
        file.prefetch(member.offset, _HEADER_BYTES + member.stored_size)

    def _prefetch_file(self, feat: str, size: int) -> None:
        file = self._open_file(feat)
        file.prefetch(0, file.size)


# For each filetype, the methods that locate and prefetch a `feat`.
_FILE_TYPES = {
    "mat": (BatchReader._locate_kaldi, BatchReader._prefetch_kaldi),
    "vec": (BatchReader._locate_kaldi, BatchReader._prefetch_kaldi),
    "scp": (BatchReader._locate_scp, BatchReader._prefetch_scp),
    "hdf5": (BatchReader._locate_hdf5, BatchReader._prefetch_hdf5),
    "sound": (BatchReader._locate_sound, BatchReader._prefetch_file),
    "sound.hdf5": (BatchReader._locate_sound_hdf5, BatchReader._prefetch_hdf5),
    "npy": (BatchReader._locate_npy, BatchReader._prefetch_file),
    "npz": (BatchReader._locate_npz, BatchReader._prefetch_npz),
}
