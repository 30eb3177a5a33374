"""Opens and indexes a data.json. If the fast scan fails, `json` parses or rejects the file."""

import contextlib
import io
import json
import os
import shutil
import stat
import tempfile
import weakref
from collections.abc import Callable
from functools import partial
from itertools import count, takewhile
from multiprocessing import context, reduction
from typing import Any

import msgspec
import numpy as np

from chainer_compat.corpus.manifest.index import IndexBuilder, ManifestIndex, RegularEntry
from chainer_compat.corpus.manifest.scan import BinaryFile, scan_manifest

# Takes a size and an offset, as `os.pread` does.
ReadFunction = Callable[[int, int], bytes]

# A smaller file is copied to memory instead of to a temporary file.
_MIN_TEMPORARY_FILE_BYTES = 1 << 23


class MemoryStore:
    def __init__(self, content: bytes) -> None:
        self._content = content

    def get_read_function(self) -> ReadFunction:
        content = self._content
        return lambda size, offset: content[offset : offset + size]


class FileStore:
    """Keeps the file open, so that `path` can be renamed, replaced or deleted while in use.

    The file is not memory-mapped, because accessing the map of a truncated file raises SIGBUS.
    """

    def __init__(self, path: str, descriptor: int | None = None) -> None:
        self._path = path  # "" for a temporary file.
        self._descriptor = descriptor
        if descriptor is not None:
            weakref.finalize(self, os.close, descriptor)

    def get_read_function(self) -> ReadFunction:
        if self._descriptor is None:
            self._descriptor = descriptor = os.open(self._path, os.O_RDONLY)
            weakref.finalize(self, os.close, descriptor)
        return partial(os.pread, self._descriptor)

    def __reduce__(self) -> tuple[Any, ...]:
        if self._descriptor is None or context.get_spawning_popen() is None:
            if self._path:
                return FileStore, (self._path,)
            chunks = map(partial(self.get_read_function(), 1 << 30), count(0, 1 << 30))
            return MemoryStore, (b"".join(takewhile(bool, chunks)),)
        # A spawned process inherits the descriptor, as a forked process does.
        return _rebuild_file_store, (self._path, reduction.DupFd(self._descriptor))

    def __deepcopy__(self, memo: object) -> "FileStore":
        return self


def _rebuild_file_store(path: str, handle: Any) -> FileStore:
    return FileStore(path, handle.detach())


Store = MemoryStore | FileStore


def open_manifest(name: str) -> tuple[Store, ManifestIndex]:
    with open(name, "rb") as file:
        before = os.fstat(file.fileno())
        if not (stat.S_ISREG(before.st_mode) and before.st_nlink):
            # A pipe or an unlinked file cannot be reopened.
            content = file.read()
            return _build_index(name, io.BytesIO(content), MemoryStore(content))
        indexed = _build_index(name, file, FileStore(os.path.realpath(name), os.dup(file.fileno())))
        after = os.fstat(file.fileno())
    if (before.st_size, before.st_mtime_ns) != (after.st_size, after.st_mtime_ns):
        raise ValueError(f"{name} changed while it was being read; is it still being written?")
    return indexed


def open_copy(
    name: str, file: BinaryFile, find_index: Callable[[os.stat_result], ManifestIndex | None]
) -> tuple[Store, ManifestIndex]:
    """Index a private copy of `file`, which later writes to the original cannot affect.

    `find_index` takes the status of `file` after the copy. It returns an index that was built
    earlier from a file with that status, or None.
    """
    if isinstance(file, io.BufferedReader) and (copy := _copy_to_temporary_file(file)):
        with copy:
            store = FileStore("", os.dup(copy.fileno()))
            index = find_index(os.fstat(file.fileno()))
            return (store, index) if index else _build_index(name, copy, store, with_hashes=True)
    content = file.read()
    return _build_index(name, io.BytesIO(content), MemoryStore(content), with_hashes=True)


def _copy_to_temporary_file(file: io.BufferedReader) -> BinaryFile | None:
    """Return None if `file` is small or a pipe, or if its copy would take half the free space."""
    size = os.fstat(file.fileno()).st_size
    with contextlib.suppress(OSError), contextlib.ExitStack() as on_error:
        if _MIN_TEMPORARY_FILE_BYTES <= size < shutil.disk_usage(tempfile.gettempdir()).free / 2:
            copy = on_error.enter_context(tempfile.TemporaryFile())
            on_error.callback(file.seek, 0)
            shutil.copyfileobj(file, copy)
            copy.seek(0)
            on_error.pop_all()
            return copy
    return None


def _build_index(
    name: str, file: BinaryFile, store: Store, with_hashes: bool = False
) -> tuple[Store, ManifestIndex]:
    with contextlib.suppress(msgspec.DecodeError, ValueError, RecursionError):
        return store, scan_manifest(file, with_hashes)
    file.seek(0)
    try:
        return _build_memory_index(json.load(file))
    except json.JSONDecodeError as error:
        reason = f"line {error.lineno}, column {error.colno}: not valid JSON: {error.msg}"
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        reason = f"line {line}: not {error.encoding.upper()} text; save it as UTF-8, uncompressed"
    except RecursionError:
        reason = "the JSON is nested too deeply"
    except ValueError as error:
        reason = str(error)
    raise ValueError(f"{name}: {reason}")


def _build_memory_index(document: Any) -> tuple[Store, ManifestIndex]:
    if not isinstance(document, dict) or not isinstance(utts := document.get("utts"), dict):
        raise ValueError('expected {"utts": {ID: ENTRY, ...}} at the top level')
    encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode
    texts = [encode(entry).encode("utf-8", "surrogatepass") for entry in utts.values()]
    sizes = np.array(list(map(len, texts)), np.int64)
    builder = IndexBuilder()
    builder.add_offsets(utts, sizes.cumsum() - sizes, texts)
    with contextlib.suppress(msgspec.ValidationError, UnicodeEncodeError):
        builder.add_shapes(msgspec.convert(list(utts.values()), list[RegularEntry], strict=False))
    return MemoryStore(b"".join(texts)), builder.build()
