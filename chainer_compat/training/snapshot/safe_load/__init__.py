"""Loading torch files of every format since torch 0.4, with NumPy values, without running code.

Nothing here changes torch's process-wide allowlist. torch is imported on first use, since NPZ files
are read without it.
"""

import ctypes
import mmap
import os
import pickle
import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from typing import IO, Any

from chainer_compat.training.snapshot.safe_load.errors import UnsupportedContentError

type TorchSource = str | os.PathLike[str] | IO[bytes]

ZIP_SIGNATURE = b"PK\x03\x04"
# The pickled magic number that starts a file of torch before 1.6, in each binary protocol.
LEGACY_SIGNATURES = tuple(pickle.dumps(0x1950A86A20F9469CFC6C, p) for p in (2, 3, 4, 5))

_LIBC = ctypes.CDLL(None)


def safe_load(
    source: TorchSource, map_location: Any = "cpu", *, mmap: bool = False, encoding: str = "utf-8"
) -> Any:
    """Load what `torch.load(weights_only=True)` does, NumPy values and `argparse.Namespace`.

    Args:
        source: A path, or a seekable binary file at the checkpoint's first byte.
        map_location: As for `torch.load`.
        mmap: Map a zip archive's storages instead of reading them. `source` must have a path.
        encoding: The encoding of strings that Python 2 pickled.

    Raises:
        CorruptFileError: A file of torch before 1.6 is truncated or structurally invalid.
        UnsupportedContentError: The format is unknown, or the file holds other objects.
    """
    from chainer_compat.training.snapshot.safe_load.legacy_format import load_legacy_format

    with _open_source(source) as file:
        header = read_header(file)
        if header.startswith(LEGACY_SIGNATURES):
            return load_legacy_format(file, map_location, encoding)
        if header.startswith(ZIP_SIGNATURE):
            return _load_zip_format(file, map_location, mmap, encoding)
    raise UnsupportedContentError("its format is unknown")


def needs_safe_load(source: TorchSource) -> bool:
    """Return whether `source` has the old format, or may hold NumPy values or a Namespace."""
    import torch

    with _open_source(source) as file:
        header = read_header(file)
        if not header.startswith(ZIP_SIGNATURE):
            return header.startswith(LEGACY_SIGNATURES)
        with _restore_position(file):
            archive: Any = torch._C.PyTorchFileReader(file)
            if not archive.has_record("data.pkl") or archive.has_record("constants.pkl"):
                return False
            return bool(re.search(b"numpy|argparse", archive.get_record("data.pkl")))


def read_header(file: IO[bytes]) -> bytes:
    """Return enough bytes to recognize the format, without advancing `file`."""
    with _restore_position(file):
        return file.read(max(map(len, LEGACY_SIGNATURES)))


def _open_source(source: TorchSource) -> Any:
    return open(source, "rb") if isinstance(source, str | os.PathLike) else nullcontext(source)


@contextmanager
def _restore_position(file: IO[bytes]) -> Iterator[None]:
    position = file.tell()
    try:
        yield
    finally:
        file.seek(position)


def _load_zip_format(file: IO[bytes], map_location: Any, is_mapped: bool, encoding: str) -> Any:
    """Use torch's archive reader with `TorchUnpickler`.

    `torch.load` takes an unpickler only with `weights_only=False`, which the environment variable
    TORCH_FORCE_WEIGHTS_ONLY_LOAD overrides.
    """
    import torch

    from chainer_compat.training.snapshot.safe_load.torch_unpickler import TorchUnpickler

    serialization: Any = torch.serialization
    archive, mapping = torch._C.PyTorchFileReader(file), None
    if is_mapped:
        is_shared = serialization.get_default_mmap_options() == mmap.MAP_SHARED
        size = os.fstat(file.fileno()).st_size
        mapping = torch.UntypedStorage.from_file(os.fspath(file.name), is_shared, size)
    module = SimpleNamespace(Unpickler=TorchUnpickler)
    return serialization._load(
        archive, map_location, module, overall_storage=mapping, encoding=encoding
    )


class MappedFile:
    """One torch file whose tensors are read from disk as they are used."""

    def __init__(self) -> None:
        self._storages: list[Any] = []  # Holding them keeps the file mapped.
        self._addresses = range(0)

    def load_contents(self, source: TorchSource) -> Any:
        """Return `safe_load(source)` with memory-mapped storages."""

        def record_storage(storage: Any, device: str) -> Any:
            if storage.nbytes():
                self._storages.append(storage)
            return storage

        contents = safe_load(source, map_location=record_storage, mmap=True)
        if self._storages:
            start = min(storage.data_ptr() for storage in self._storages)
            end = max(storage.data_ptr() + storage.nbytes() for storage in self._storages)
            self._addresses = range(start - start % mmap.PAGESIZE, end)
        return contents

    def release_pages(self) -> None:
        """Free the pages read so far, which a scheduler counts as the job's memory."""
        start, size = (
            ctypes.c_void_p(self._addresses.start),
            ctypes.c_size_t(len(self._addresses)),
        )
        _LIBC.madvise(start, size, mmap.MADV_DONTNEED)
