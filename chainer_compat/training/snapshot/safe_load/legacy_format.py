"""Reading the non-zip files of torch 0.4 to 1.5, which torch rejects under `weights_only=True`.

A file is five pickles (magic number, version, system information, contents, storage keys), then
each storage as a 64-bit element count and its bytes. It has no checksum.

The contents are unpickled twice. The first pass resolves no name; it validates the structure and
collects the storages' sizes. The second runs once all storages are filled, so no object is ever
built over uninitialized memory.
"""

import ctypes
import functools
import io
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO, Any, ClassVar

import torch

from chainer_compat.training.snapshot.safe_load.errors import (
    CorruptFileError,
    UnsupportedContentError,
)
from chainer_compat.training.snapshot.safe_load.torch_unpickler import (
    TorchUnpickler,
    get_torch_globals,
)
from chainer_compat.training.snapshot.safe_load.unpickler import BaseUnpickler

_FORMAT_VERSION = 1001
_COUNT_SIZE = 8
_CHUNK_SIZE = 2**22
_TENSOR_BUILDERS = (
    "_rebuild_tensor",
    "_rebuild_tensor_v2",
    "_rebuild_tensor_v3",
    "_rebuild_qtensor",
)


@dataclass(frozen=True)
class _StorageRecord:
    dtype: torch.dtype
    element_count: int
    location: str

    @property
    def byte_count(self) -> int:
        return self.element_count * self.dtype.itemsize


def load_legacy_format(file: IO[bytes], map_location: Any, encoding: str) -> Any:
    """Load the checkpoint at the position of `file`, and leave the position at its end.

    With `map_location="meta"`, the storages' bytes are skipped.
    """
    scanner = _Scanner(file)
    _, version, system = (scanner.scan_pickle() for _ in range(3))
    if version != _FORMAT_VERSION:
        raise UnsupportedContentError(f"its format version is not {_FORMAT_VERSION}")
    if type(system) is not dict or system.get("little_endian") is not True:
        raise UnsupportedContentError("its byte order is not little-endian")
    start = file.tell()
    scanner.scan_pickle()
    pickle_size = file.tell() - start
    keys = scanner.scan_pickle()
    scanner.validate_storages(keys)

    storages_start = file.tell()
    file.seek(start)
    contents = io.BytesIO(file.read(pickle_size))
    file.seek(storages_start)
    storages = {key: _read_storage(file, scanner.records[key], map_location) for key in keys}
    return _ContentsUnpickler(contents, encoding, storages).load()


class _Placeholder:
    """Replaces a global or an object in the first pass, and ignores what the pickle does to it."""

    def __init__(self, name: str = "") -> None:
        self.name = name

    def _ignore_arguments(self, *arguments: object) -> None:
        pass

    __setstate__ = __setitem__ = append = extend = add = _ignore_arguments


class _BoundedReader:
    """Keeps a corrupt length in a pickle from allocating more memory than the file has bytes."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        start = file.tell()
        file.seek(0, io.SEEK_END)
        self.end = file.tell()
        file.seek(start)

    def read(self, byte_count: int) -> bytes:
        if byte_count > _CHUNK_SIZE and byte_count > self.end - self._file.tell():
            raise EOFError
        if len(data := self._file.read(byte_count)) != byte_count:
            raise EOFError
        return data

    def readline(self) -> bytes:
        if not (line := self._file.readline(_CHUNK_SIZE)).endswith(b"\n"):
            raise EOFError
        return line


class _Scanner(BaseUnpickler):
    """The first pass. Since it knows no classes, each of its failures is a structural one."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._reader = file, _BoundedReader(file)
        super().__init__(self._reader)
        self._torch_globals = get_torch_globals()
        self.records: dict[str, _StorageRecord] = {}

    def scan_pickle(self) -> Any:
        """Return the next pickle's value, with placeholders for all but plain values."""
        self.memo.clear()
        try:
            return self.load()
        except (OSError, MemoryError, RecursionError, CorruptFileError, UnsupportedContentError):
            raise
        except EOFError as error:
            raise CorruptFileError(
                f"a pickle runs past the end, at {self._reader.end} bytes"
            ) from error
        except Exception as error:  # The unpickler raises many types for a malformed stream.
            raise CorruptFileError(
                f"invalid pickle before byte {self._file.tell()}: {error}"
            ) from error

    def load_proto(self) -> None:
        if (protocol := self.read(1)[0]) > pickle.HIGHEST_PROTOCOL:
            raise UnsupportedContentError(f"pickle protocol {protocol} is not supported")

    def skip_call(self) -> None:
        self.stack.pop()
        self.stack[-1] = _Placeholder()

    dispatch: ClassVar = {
        **BaseUnpickler.dispatch,
        pickle.PROTO[0]: load_proto,
        pickle.REDUCE[0]: skip_call,
        pickle.NEWOBJ[0]: skip_call,
    }

    def resolve_global(self, name: str) -> _Placeholder:
        return _Placeholder(name)

    def persistent_load(self, identifier: Any) -> Any:
        match identifier:
            case ("module", module_class, _, _):
                return module_class
            case ("storage", _Placeholder(name=name), str(key), str(location), int(count), view):
                record = _StorageRecord(self._get_dtype(name), count, location)
                _validate_view(view, record)
                first = self.records.setdefault(key, record)
                # torch can reuse one empty storage for several dtypes.
                if count != first.element_count or (count and record.dtype != first.dtype):
                    raise CorruptFileError(
                        f"storage {key} is declared as both {first} and {record}"
                    )
                return _Placeholder()
        raise UnsupportedContentError("it has a persistent id of an unknown kind")

    def _get_dtype(self, class_name: str) -> torch.dtype:
        storage_class = self._torch_globals.get(class_name)
        if not (dtype := _get_storage_dtype(storage_class)):
            raise UnsupportedContentError(f"storage class {class_name:.200} is not supported")
        return dtype

    def validate_storages(self, keys: Any) -> None:
        """Check that `keys` lists each declared storage once, and that the file holds them all."""
        is_list = type(keys) is list and all(type(key) is str for key in keys)
        if not is_list or sorted(keys) != sorted(self.records):
            raise CorruptFileError(
                "the list of storage keys differs from the storages that tensors use"
            )
        storages_size = sum(_COUNT_SIZE + record.byte_count for record in self.records.values())
        if (end := self._file.tell() + storages_size) > self._reader.end:
            raise CorruptFileError(f"its storages end at byte {end}, but it has {self._reader.end}")


def _get_storage_dtype(storage_class: Any) -> torch.dtype | None:
    if isinstance(storage_class, torch.serialization.StorageType):
        dtype: torch.dtype = storage_class.dtype
        return dtype
    return torch.uint8 if storage_class is torch.UntypedStorage else None


def _validate_view(view: Any, record: _StorageRecord) -> None:
    match view:
        case None if record.element_count >= 0:
            return
        case (_, int(offset), int(count)) if 0 <= offset <= offset + count <= record.element_count:
            return
    raise CorruptFileError(
        f"a storage of {record.element_count} elements has an invalid size or view"
    )


def _read_storage(file: IO[bytes], record: _StorageRecord, map_location: Any) -> Any:
    count = int.from_bytes(file.read(_COUNT_SIZE), "little", signed=True)
    if count != record.element_count:
        raise CorruptFileError(f"a storage has {count} elements, expected {record.element_count}")
    if map_location == "meta":
        file.seek(record.byte_count, io.SEEK_CUR)
        return torch.UntypedStorage(record.byte_count, device="meta")
    storage = torch.UntypedStorage(record.byte_count)
    memory = (ctypes.c_char * record.byte_count).from_address(storage.data_ptr())
    unfilled = memoryview(memory).cast("B")
    while unfilled:
        if not (byte_count := _read_into(file, unfilled[:_CHUNK_SIZE])):
            raise CorruptFileError(f"a storage lacks its last {len(unfilled)} bytes")
        unfilled = unfilled[byte_count:]
    get_restore_location: Any = torch.serialization._get_restore_location
    return get_restore_location(map_location)(storage, record.location)


def _read_into(file: Any, buffer: memoryview) -> int:
    if hasattr(file, "readinto"):
        return int(file.readinto(buffer))
    data = file.read(len(buffer))
    buffer[: len(data)] = data
    return len(data)


class _ContentsUnpickler(TorchUnpickler):
    """The second pass, over persistent ids that `_Scanner` has validated."""

    def __init__(self, file: IO[bytes], encoding: str, storages: dict[str, Any]) -> None:
        overrides = {
            f"torch._utils.{name}": functools.partial(_build_tensor, getattr(torch._utils, name))
            for name in _TENSOR_BUILDERS
        }
        super().__init__(file, encoding, overrides)
        self._storages = storages

    def persistent_load(self, identifier: Any) -> Any:
        if identifier[0] in ("module", b"module"):
            return identifier[1]
        _, storage_class, key, _, _, view = identifier
        storage = self._storages[key.decode() if isinstance(key, bytes) else key]
        dtype: Any = _get_storage_dtype(storage_class)
        if view is not None:
            _, offset, count = view
            storage = storage[offset * dtype.itemsize : (offset + count) * dtype.itemsize]
        return torch.storage.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def _build_tensor(
    build: Callable[..., Any], storage: Any, offset: Any, shape: Any, strides: Any, *rest: Any
) -> Any:
    """Check a tensor's bounds. `build` would grow the storage, with uninitialized memory."""
    if (type(storage), type(shape), type(strides)) != (torch.storage.TypedStorage, tuple, tuple):
        raise UnsupportedContentError("a tensor's storage, shape or strides has an unknown type")
    numbers = (offset, *shape, *strides)
    if len(shape) != len(strides) or not all(type(n) is int and n >= 0 for n in numbers):
        raise CorruptFileError("a tensor has an invalid offset, shape or strides")
    dtype = rest[2] if build is torch._utils._rebuild_tensor_v3 else storage.dtype
    element_count = storage._untyped_storage.nbytes() // dtype.itemsize
    last_index = offset + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
    if all(shape) and last_index >= element_count:
        raise CorruptFileError(
            f"a tensor uses index {last_index} of a storage of {element_count} elements"
        )
    return build(storage, offset, shape, strides, *rest)
