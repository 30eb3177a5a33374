"""Reads datasets from HDF5 files.

h5py resolves the key. A contiguous dataset is then read directly as a byte range; h5py reads all
others, such as chunked and compressed datasets.
"""

import math
import os
import struct

import h5py
import numpy as np
from h5py import h5d, h5l, h5s, h5t

from chainer_compat.formats import sources
from chainer_compat.formats.errors import CorpusError, MissingKeyError
from chainer_compat.formats.lazy_arrays import Feature, RawArray
from chainer_compat.formats.sources import FileSource, FileVersion, get_file_version

MAX_OPEN_HDF5_FILES = 1024

# Estimated growth of HDF5's metadata cache, which reaches hundreds of megabytes unless the files
# are reopened periodically. Capping the cache instead would evict a large file's symbol table.
_BYTES_PER_LOOKUP, _BYTES_PER_DATASET = 2_000, 12_000
_MAX_CACHED_BYTES = 16 << 20
_PREFIX = struct.Struct("<B7xI4x")  # version, size of the messages
_MESSAGE = struct.Struct("<HHB3x")  # kind, size, flags
_DATASPACE, _DATATYPE, _LAYOUT = 1, 3, 8
_SHARED_MESSAGE_FLAG = 2  # The message is only a reference to a shared message.
_SHAPES = {bytes([1, rank]): struct.Struct(f"<8x{rank}Q") for rank in (1, 2, 3, 4)}
_CONTIGUOUS = struct.Struct("<2sQQ")  # version and class, address, size
_UNDEFINED_ADDRESS = 2**64 - 1


class _Handle:
    """One `version` of a file, open in h5py until this object is garbage-collected."""

    def __init__(self, path: str, version: FileVersion) -> None:
        library_file = h5py.File(path, "r")
        self.id = library_file.id
        self.descriptor = self.id.get_vfd_handle()
        self.version = version
        # Compare the device, inode and size only: `touch` changes the times and nothing else.
        if get_file_version(os.fstat(self.descriptor))[:3] != version[:3]:
            raise CorpusError(sources.FILE_CHANGED_MESSAGE)
        plist = self.id.get_create_plist()
        # If this process also has the file open for writing, the bytes on disk may be stale.
        self.is_read_only = library_file.mode == "r"
        self.has_default_layout = plist.get_sizes() == (8, 8) and not plist.get_userblock()


class _HandleCache:
    """The process-wide cache of open HDF5 files.

    HDF5 shares a file's metadata among all its handles, so a second, older handle would keep the
    stale layout of a rewritten file.
    """

    def __init__(self) -> None:
        self._by_inode: dict[tuple[int, ...], _Handle] = {}
        self.cached_bytes = 0

    def close(self) -> None:
        self._by_inode.clear()
        self.cached_bytes = 0

    def get_handle(self, path: str, version: FileVersion) -> _Handle:
        if self.cached_bytes > _MAX_CACHED_BYTES:
            self.close()
        handle = self._by_inode.get(version[:2])
        if handle is None or handle.version != version:
            del handle
            excess = len(self._by_inode) + 1 - sources.get_descriptor_budget(2, MAX_OPEN_HDF5_FILES)
            for stale in (version[:2], *list(self._by_inode)[: max(excess, 0)]):
                self._by_inode.pop(stale, None)
            handle = self._by_inode[version[:2]] = _Handle(path, version)
        return handle


_handles = _HandleCache()
close_handles = _handles.close
os.register_at_fork(after_in_child=close_handles)


def open_hdf5(path: str) -> FileSource:
    """Duplicate h5py's descriptor for `path`. On a network disk, an open costs more than a read."""
    handle = _handles.get_handle(path, get_file_version(os.stat(path)))
    return FileSource(path, os.dup(handle.descriptor))


def find_contiguous(file: FileSource, key: str) -> RawArray | None:
    """Locate the dataset `key` if it is contiguous; return None if it is not, or is missing."""
    handle = _handles.get_handle(file.name, file.version)
    _handles.cached_bytes += _BYTES_PER_LOOKUP
    # A key with groups may follow an external link into another file.
    if not (handle.is_read_only and handle.has_default_layout) or "/" in key:
        return None
    try:
        link = handle.id.links.get_info(key.encode())
    except (KeyError, RuntimeError, ValueError):
        return None
    return _locate_contiguous(file, link.u) if link.type == h5l.TYPE_HARD else None


def locate_dataset(file: FileSource, key: str) -> Feature:
    if (contiguous := find_contiguous(file, key)) is not None:
        return contiguous
    handle = _handles.get_handle(file.name, file.version)
    try:
        dataset = h5d.open(handle.id, key.encode())
    except (KeyError, RuntimeError, ValueError) as error:
        if key not in h5py.Group(handle.id):
            raise MissingKeyError.from_key(key) from None
        raise CorpusError(f"{key!r} is not a readable dataset: {error.args[0]}") from error
    _handles.cached_bytes += _BYTES_PER_DATASET
    shape, dtype = dataset.shape, dataset.dtype
    if shape is None or dtype.hasobject:
        raise CorpusError(f"{key!r} is not an array of fixed size")
    sources.check_entry_size(math.prod(shape) * dtype.itemsize)
    values = np.zeros(shape, dtype)
    # NumPy expands a subarray dtype into extra axes, so pass the memory type explicitly.
    dataset.read(h5s.ALL, h5s.ALL, values, h5t.py_create(dtype))
    if handle.is_read_only:
        file.check_unchanged()
    return values


def _encode_datatype(dtype: np.dtype) -> bytes:
    """Return the datatype message: `h5t`'s encoding without its two-byte prefix, padded to 8."""
    message = h5t.py_create(dtype).encode()[2:]
    return message + bytes(-len(message) % 8)


_DTYPES = {
    _encode_datatype(dtype): dtype
    for dtype in map(np.dtype, ("f2", "f4", "f8", "u1", "i1", "i2", "i4", "i8"))
}


def _locate_contiguous(file: FileSource, address: int) -> RawArray | None:
    """Locate the object at `address`. Return None unless it is a contiguous numeric array.

    Opening a dataset with h5py costs more than reading an utterance, and adds kilobytes to HDF5's
    cache. So this parses the HDF5 specification's "Version 1 Data Object Header", h5py's default.
    """
    header = file.peek(address, 512)
    shape = dtype = None
    try:
        version, size = _PREFIX.unpack_from(header)
        cursor, end = _PREFIX.size, _PREFIX.size + size
        while version == 1 and cursor < end:
            kind, size, flags = _MESSAGE.unpack_from(header, cursor)
            cursor += _MESSAGE.size + size
            body = header[cursor - size : cursor]
            if flags & _SHARED_MESSAGE_FLAG:
                break
            if kind == _DATASPACE and body[:2] in _SHAPES:
                shape = _SHAPES[body[:2]].unpack_from(body)
            elif kind == _DATATYPE:
                dtype = _DTYPES.get(body)
            elif kind == _LAYOUT and shape and dtype is not None:
                layout, offset, size = _CONTIGUOUS.unpack_from(body)
                if layout != b"\3\1" or offset == _UNDEFINED_ADDRESS:
                    break
                is_complete = size == math.prod(shape) * dtype.itemsize
                return RawArray(file, offset, shape, dtype) if is_complete else None
    except struct.error:
        pass
    return None
