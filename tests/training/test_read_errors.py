"""`CorruptFileError` requires proof of corruption; other failures keep their cause."""

import errno
import io
import itertools
import os
import zipfile

import h5py
import numpy as np
import pytest
import torch

from chainer_compat.training.snapshot import file_formats, read_errors
from tests.training.checkpoints import Call, save_to_buffer

KEY = "updater/iteration"
KINDS = ("zip", "legacy", "npz", "hdf5")
READERS = {
    "read_contents": file_formats.read_contents,
    "read_mapped_contents": file_formats.read_mapped_contents,
    "read_scalar": lambda path: file_formats.read_scalar(path, KEY),
}


def write_snapshot(path, kind, weights=None):
    weights = np.full(64, 7, np.uint8) if weights is None else weights
    if kind == "hdf5":
        with h5py.File(path, "w") as file:
            file[KEY], file["weights"] = 150, weights
    elif kind == "npz":
        with open(path, "wb") as file:
            np.savez(file, **{KEY: 150, "weights": weights})
    else:
        model = torch.from_numpy(weights) if isinstance(weights, np.ndarray) else weights
        contents = {"trainer": {KEY: np.asarray(150)}, "model": model}
        path.write_bytes(save_to_buffer(contents, kind == "zip").getvalue())
    return path


def assert_not_corrupt(read, path, message):
    with pytest.raises(ValueError, match=message) as raised:
        read(path)
    assert not isinstance(raised.value, file_formats.CorruptFileError)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("error", [OSError(errno.ESTALE, "Stale file handle"), MemoryError()])
def test_failed_file_operation_keeps_its_cause(tmp_path, monkeypatch, kind, reader, error):
    path = write_snapshot(tmp_path / "snapshot", kind)

    def fail_once(method):
        def call_method(*arguments):
            if next(operation_indices) == failing_index:
                raise error
            return method(*arguments)

        return call_method

    class FailingFile(io.FileIO):
        read, readinto = fail_once(io.FileIO.read), fail_once(io.FileIO.readinto)
        seek = fail_once(io.FileIO.seek)

    monkeypatch.setattr(read_errors, "open", FailingFile, raising=False)
    operation_indices, failing_index = itertools.count(), -1
    READERS[reader](path)
    operation_count = next(operation_indices)
    for failing_index in range(0, operation_count, 1 + operation_count // 100):  # noqa: B007
        operation_indices = itertools.count()
        with pytest.raises(type(error), match=str(path)) as raised:
            READERS[reader](path)
        assert getattr(raised.value, "errno", None) == getattr(error, "errno", None)


def test_torch_allocator_failure_is_a_memory_error(tmp_path):
    path = write_snapshot(tmp_path / "snapshot", "zip", Call(torch.UntypedStorage, 2**60))
    with pytest.raises(MemoryError, match="snapshot"):
        file_formats.read_contents(path)


def test_mmap_failure_is_an_os_error(tmp_path, monkeypatch):
    path = write_snapshot(tmp_path / "snapshot", "zip")
    from_file = torch.UntypedStorage.from_file
    monkeypatch.setattr(
        torch.UntypedStorage, "from_file", lambda name, *rest: from_file(f"{name}.moved", *rest)
    )
    with pytest.raises(FileNotFoundError, match="snapshot"):
        file_formats.read_mapped_contents(path)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("reader", READERS)
def test_truncated_file_is_corrupt_at_every_length(tmp_path, kind, reader):
    path = write_snapshot(tmp_path / "snapshot", kind)
    size = path.stat().st_size
    for length in (*range(size - 1, 32, -(size // 30)), *range(32, -1, -1)):
        os.truncate(path, length)
        with pytest.raises(file_formats.CorruptFileError, match=str(path)):
            READERS[reader](path)


@pytest.mark.parametrize("kind", ["zip", "npz"])
@pytest.mark.parametrize("original", [b"\7" * 64, b"numpy.", b"descr", b"Storage"])
def test_wrong_checksum_is_corrupt_whichever_error_comes_first(tmp_path, kind, original):
    weights = np.asarray([None, "Storage", "\7" * 64]) if kind == "npz" else None
    path = write_snapshot(tmp_path / "snapshot", kind, weights)
    data = path.read_bytes()
    original = original if original in data else b"trainer"
    path.write_bytes(data.replace(original, original.swapcase().replace(b"\7", b"\6")))
    with pytest.raises(file_formats.CorruptFileError, match=r"checksum|CRC"):
        file_formats.read_contents(path)


def test_read_scalar_reports_a_corrupt_pickle_as_corrupt(tmp_path):
    path = write_snapshot(tmp_path / "snapshot", "zip")
    path.write_bytes(path.read_bytes().replace(b"OrderedDict", b"OrderedDicT"))
    with pytest.raises(file_formats.CorruptFileError, match="checksum"):
        file_formats.read_scalar(path, KEY)


def test_zero_filled_file_is_corrupt(tmp_path):
    (tmp_path / "snapshot").write_bytes(bytes(5000))
    with pytest.raises(file_formats.CorruptFileError, match="zero"):
        file_formats.read_contents(tmp_path / "snapshot")


def test_npy_header_larger_than_its_member_is_corrupt_without_allocation(tmp_path):
    header = {"descr": "<f8", "fortran_order": False, "shape": (2**50,)}
    with zipfile.ZipFile(tmp_path / "snapshot", "w") as archive, archive.open("a.npy", "w") as file:
        np.lib.format.write_array_header_1_0(file, header)
    with pytest.raises(file_formats.CorruptFileError, match="shape"):
        file_formats.read_contents(tmp_path / "snapshot")


@pytest.mark.parametrize("reader", READERS)
def test_unknown_format_is_not_corrupt(tmp_path, reader):
    path = tmp_path / "snapshot"
    for data in (b"\x1f\x8b compressed by the user", b"\x80\x04N."):
        path.write_bytes(data)
        assert_not_corrupt(READERS[reader], path, "format is unknown")
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("archive/weights.new", "data")
    assert_not_corrupt(READERS[reader], path, "cannot load")
    torch.save([1], path)
    assert_not_corrupt(READERS[reader], path, "holds a list")


@pytest.mark.parametrize("kind", ["zip", "legacy", "npz"])
def test_unknown_object_is_not_corrupt(tmp_path, kind):
    path = write_snapshot(tmp_path / "snapshot", kind, Call(os.getpid))
    assert_not_corrupt(file_formats.read_contents, path, r"never loaded: posix\.getpid")


def test_archive_without_checksums_loads(tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        path = write_snapshot(tmp_path / "snapshot", "zip")
    finally:
        torch.serialization.set_crc32_options(True)
    assert file_formats.read_mapped_contents(path)[0]["model"].tolist() == [7] * 64
    assert file_formats.read_scalar(path, KEY) == 150


def test_read_scalar_skips_the_weights_of_a_legacy_file(tmp_path, monkeypatch):
    path = write_snapshot(tmp_path / "snapshot", "legacy")

    class FileWithoutBulkReads(io.FileIO):
        def readinto(self, buffer):
            raise AssertionError("a storage was read")

    monkeypatch.setattr(read_errors, "open", FileWithoutBulkReads, raising=False)
    assert file_formats.read_scalar(path, KEY) == 150
