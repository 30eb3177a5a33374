"""Reading torch, NPZ and HDF5 snapshots, without Chainer and without running their code.

To add a file format, write its two readers, list them in `_FORMATS`, and add its signature to
`detect_format` and `_verify_container`. read_errors.py classifies the readers' exceptions.
"""

import codecs
import io
import math
import os
import pickle
import sys
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO, Any, NamedTuple

import numpy as np

from chainer_compat.training.snapshot.read_errors import open_snapshot
from chainer_compat.training.snapshot.safe_load import (
    LEGACY_SIGNATURES,
    ZIP_SIGNATURE,
    MappedFile,
    read_header,
    safe_load,
)
from chainer_compat.training.snapshot.safe_load.errors import CorruptFileError as CorruptFileError
from chainer_compat.training.snapshot.safe_load.unpickler import RestrictedUnpickler

type FilePath = str | os.PathLike[str]

# The limit of Deflate, which Chainer's HDF5 files use.
_MAX_COMPRESSION_RATIO = 1032
_HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_HDF5_SUPERBLOCK_SIZE = 96
_CHUNK_SIZE = 2**20


class _FileFormat(NamedTuple):
    read_contents: Callable[[IO[bytes]], dict[str, Any]]
    # Returns one key of the trainer's state, or None, without reading the weights.
    read_value: Callable[[IO[bytes], str], Any]


def detect_format(path: FilePath) -> str:
    """Return the key of `_FORMATS` that the first bytes of `path` indicate."""
    with open_snapshot(path) as file:
        header = file.read(30)  # In a zip archive, the first member's name comes next.
        first_name = file.read(int.from_bytes(header[26:28], "little"))
    if header.startswith(b"\x89HDF"):
        return "hdf5"
    return "npz" if header.startswith(b"PK") and first_name.endswith(b".npy") else "torch"


def read_contents(path: FilePath) -> dict[str, Any]:
    """Return the dict that is stored at `path`.

    Raises:
        CorruptFileError: The file is truncated, fails a checksum or is structurally invalid.
        ValueError: Its format, or an object in it, is not supported.
        OSError, MemoryError: It cannot be read now.
    """
    file_format = _FORMATS[detect_format(path)]
    with _open_verified(path) as file:
        return file_format.read_contents(file)


def read_mapped_contents(path: FilePath) -> tuple[dict[str, Any], Callable[[], None]]:
    """Return the contents with read-only mapped tensors, and a function that frees their pages."""
    if detect_format(path) == "torch":
        with _open_verified(path) as file:
            if _is_mappable(file):
                mapping = MappedFile()
                return _read_torch(file, mapping.load_contents), mapping.release_pages
    return read_contents(path), lambda: None


def supports_partial_read(path: FilePath) -> bool:
    """Return False for a file of torch before 1.6, whose pickle `read_scalar` must parse twice."""
    with open_snapshot(path) as file:
        return bool(file.read(1) != pickle.PROTO)


def read_scalar(path: FilePath, key: str) -> float | None:
    """Return the number under `key` in the trainer's state, without reading the weights.

    Raises the errors of `read_contents`, but corruption elsewhere in the file may go undetected.
    """
    file_format = _FORMATS[detect_format(path)]
    with _open_verified(path) as file:
        value = file_format.read_value(file, key)
        return None if value is None else float(value)


def read_npz(source: FilePath | IO[bytes]) -> dict[str, np.ndarray]:
    """Read `source` as one of Chainer's NPZ files, which store None as a pickle."""
    with _open_verified(source) as file:
        return _read_npz(file)


def encode_torch(contents: dict[str, Any]) -> np.ndarray:
    """Return the bytes of `torch.save(contents)`, as an array that any serializer can store."""
    import torch

    torch.save(contents, buffer := io.BytesIO())
    return np.frombuffer(buffer.getbuffer(), np.uint8)


def decode_torch(encoded: np.ndarray, source: object) -> dict[str, Any]:
    """Invert `encode_torch`. The errors are those of `read_contents`, and name `source`."""
    with _open_verified(_NamedBytes(np.asarray(encoded).tobytes(), str(source))) as file:
        return _read_torch(file)


class _NamedBytes(io.BytesIO):
    def __init__(self, data: bytes, source: str) -> None:
        super().__init__(data)
        self._source = source

    def __str__(self) -> str:
        return self._source


@contextmanager
def _open_verified(source: FilePath | IO[bytes]) -> Iterator[IO[bytes]]:
    """Open `source`. If the block fails for an unclear reason, look for proof of corruption."""
    with open_snapshot(source) as file:
        start = file.tell()
        try:
            yield file
        except Exception as error:
            if not isinstance(error, CorruptFileError) and not getattr(error, "errno", None):
                file.seek(start)
                _verify_container(file)
            raise


def _verify_container(file: IO[bytes]) -> None:
    header = read_header(file)
    signatures = (ZIP_SIGNATURE, _HDF5_SIGNATURE, *LEGACY_SIGNATURES)
    if any(signature.startswith(header) for signature in signatures):
        raise CorruptFileError(f"it has only {len(header)} bytes")
    if _is_zip(file):
        _verify_checksums(file)
    elif header.startswith(_HDF5_SIGNATURE):
        if len(file.read(_HDF5_SUPERBLOCK_SIZE)) < _HDF5_SUPERBLOCK_SIZE:
            raise CorruptFileError("it ends inside the HDF5 superblock")
    # A crash can leave a file with its final size but without its data.
    elif not any(chunk.strip(b"\0") for chunk in iter(lambda: file.read(_CHUNK_SIZE), b"")):
        raise CorruptFileError("all its bytes are zero")


def _is_zip(file: IO[bytes]) -> bool:
    return read_header(file).startswith(ZIP_SIGNATURE)


@contextmanager
def _open_zip(file: IO[bytes]) -> Iterator[zipfile.ZipFile]:
    """Open the archive, and restore the position of `file` afterwards."""
    start = file.tell()
    with zipfile.ZipFile(file) as archive:
        yield archive
    file.seek(start)


def _is_mappable(file: IO[bytes]) -> bool:
    """Return whether `file` is a zip archive that needs no decompression or byte swapping."""
    if not _is_zip(file):
        return False
    with _open_zip(file) as archive:
        if not _has_checksums(archive):  # zipfile would report the byte order record as corrupt.
            return False
        orders = [archive.read(name) for name in archive.namelist() if name.endswith("/byteorder")]
        is_stored = all(m.compress_type == zipfile.ZIP_STORED for m in archive.infolist())
    return is_stored and orders in ([], [sys.byteorder.encode()])


def _require_dict(contents: Any) -> dict[str, Any]:
    if not isinstance(contents, dict):
        raise ValueError(f"it holds a {type(contents).__name__}, not a dict")
    return contents


def _read_torch(file: IO[bytes], load: Callable[[IO[bytes]], Any] = safe_load) -> dict[str, Any]:
    if _is_zip(file):
        _verify_checksums(file)
    contents = _require_dict(load(file))
    state = contents.get("trainer")
    if isinstance(state, dict) and "updater/iteration" in state:
        contents["trainer"] = {str(key): np.asarray(value).copy() for key, value in state.items()}
    return contents


def _read_torch_value(file: IO[bytes], key: str) -> Any:
    if _is_mappable(file):
        contents = MappedFile().load_contents(file)
    else:
        contents = safe_load(file, "cpu" if _is_zip(file) else "meta")
    return _require_dict(contents).get("trainer", {}).get(key)


def _verify_checksums(file: IO[bytes]) -> None:
    """Verify the checksum that torch writes for each tensor, but does not check on loading."""
    with _open_zip(file) as archive:
        try:
            corrupt_member = _has_checksums(archive) and archive.testzip()
        except EOFError as error:
            raise CorruptFileError("an archive member extends past the end of the file") from error
        if corrupt_member:
            raise CorruptFileError(f"the checksum or header of {corrupt_member} is wrong")


def _has_checksums(archive: zipfile.ZipFile) -> bool:
    """With `torch.serialization.set_crc32_options(False)`, all checksums are zero."""
    return any(member.CRC for member in archive.infolist())


def _read_npz(file: IO[bytes]) -> dict[str, np.ndarray]:
    with zipfile.ZipFile(file) as archive:
        return {name.removesuffix(".npy"): _read_npy(archive, name) for name in archive.namelist()}


def _read_npz_value(file: IO[bytes], key: str) -> Any:
    with zipfile.ZipFile(file) as archive:
        return _read_npy(archive, f"{key}.npy") if f"{key}.npy" in archive.namelist() else None


def _read_npy(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    with archive.open(name) as file:
        if np.lib.format.read_magic(file) == (1, 0):
            shape, _, dtype = np.lib.format.read_array_header_1_0(file)
        else:
            shape, _, dtype = np.lib.format.read_array_header_2_0(file)
        if dtype.hasobject:
            pickled = io.BytesIO(file.read())
            array = RestrictedUnpickler(pickled, {"_codecs.encode": codecs.encode}).load()
            if not isinstance(array, np.ndarray):
                raise ValueError(f"{name} holds a {type(array).__name__}, not an array")
            return array
        expected_size = file.tell() + math.prod(shape) * dtype.itemsize
        if (size := archive.getinfo(name).file_size) < expected_size:
            raise CorruptFileError(
                f"{name} has {size} bytes, but shape {shape} needs {expected_size}"
            )
        file.seek(0)
        array = np.lib.format.read_array(file, allow_pickle=False)
        file.read()  # zipfile verifies the checksum only at the member's end.
        return array


def _read_hdf5(file: IO[bytes]) -> dict[str, np.ndarray]:
    import h5py

    with h5py.File(file, "r") as group:
        return read_hdf5_group(group)


def _read_hdf5_value(file: IO[bytes], key: str) -> Any:
    import h5py

    with h5py.File(file, "r") as group:
        return group[key][()] if isinstance(group.get(key, getlink=True), h5py.HardLink) else None


def read_hdf5_group(group: Any) -> dict[str, np.ndarray]:
    """Read every dataset below `group`. Links to other files are not followed."""
    import h5py

    arrays = {}

    def read_dataset(name: str, dataset: Any) -> None:
        if not isinstance(dataset, h5py.Dataset):
            return
        if dataset.shape is None:  # Chainer's None.
            arrays[name] = np.asarray(None)
        elif (
            dataset.external
            or dataset.nbytes > _MAX_COMPRESSION_RATIO * dataset.id.get_storage_size()
        ):
            raise ValueError(f"{name} is larger than what the file stores of it")
        elif h5py.check_string_dtype(dataset.dtype):
            arrays[name] = np.asarray(dataset.asstr("utf-8")[()], str)
        else:
            arrays[name] = np.asarray(dataset)

    group.visititems(read_dataset)
    return arrays


_FORMATS = {
    "torch": _FileFormat(_read_torch, _read_torch_value),
    "npz": _FileFormat(_read_npz, _read_npz_value),
    "hdf5": _FileFormat(_read_hdf5, _read_hdf5_value),
}
