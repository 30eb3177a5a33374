"""`safe_load` on real files of torch 1.0 to 1.5, on today's files, and on forged ones."""

import collections
import contextlib
import gzip
import io
import os
import pickle
from argparse import Namespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as numpy_strategies

from chainer_compat import load_snapshot
from chainer_compat.training.snapshot.safe_load import safe_load
from chainer_compat.training.snapshot.safe_load.errors import (
    CorruptFileError,
    UnsupportedContentError,
)
from tests.training.checkpoints import (
    OLD_FILES,
    Call,
    StorageId,
    describe_value,
    forge_legacy_file,
    forge_tensor,
    save_to_buffer,
)
from tests.training.old_checkpoints.generate import make_contents

each_old_file = pytest.mark.parametrize("path", OLD_FILES, ids=lambda path: path.stem)
each_format = pytest.mark.parametrize("is_zip", [False, True], ids=["legacy", "zip"])

RECONSTRUCT, SCALAR = np.empty(0).__reduce__()[0], np.float64(0).__reduce__()[0]


class Settings:
    def __init__(self, lr):
        self.lr = lr


class Outer:
    class Inner(dict):
        pass


def forge_array(shape, dtype, data):
    return Call(RECONSTRUCT, np.ndarray, (0,), b"b", state=(1, shape, dtype, False, data))


def forge_dtype(code, flags):
    return Call(np.dtype, code, False, True, state=(3, "|", None, None, None, -1, -1, flags))


@each_old_file
def test_old_file_loads_the_values_that_were_saved(path):
    loaded, expected = safe_load(path), make_contents()
    # NumPy converts an array to native byte order as it unpickles.
    expected["numpy"] = pickle.loads(pickle.dumps(expected["numpy"], protocol=2))
    assert describe_value(loaded) == describe_value(expected)
    assert loaded["model"]._metadata == expected["model"]._metadata
    loaded["shared"]["base"][1, 0] = -1
    assert loaded["shared"]["transposed"][0, 1] == loaded["shared"]["slice"][0, 0] == -1


@each_old_file
def test_load_snapshot_reads_old_file_from_a_gpu_onto_the_cpu(path):
    snapshot = load_snapshot(path)
    assert snapshot["trainer"]["updater/iteration"] == 150
    assert snapshot["model"]["0.bias"].tolist() == [0, 0.25]


@pytest.mark.parametrize("encoding", ["latin1", "bytes"])
def test_encoding_applies_to_python_2_strings_and_not_to_arrays(encoding):
    loaded = safe_load(OLD_FILES[0], encoding=encoding)
    keys = (b"numpy", b"fortran") if encoding == "bytes" else ("numpy", "fortran")
    np.testing.assert_array_equal(loaded[keys[0]][keys[1]], make_contents()["numpy"]["fortran"])


def test_consecutive_checkpoints_load_from_one_compressed_stream():
    data = b"prefix" + OLD_FILES[0].read_bytes() + OLD_FILES[-1].read_bytes() + b"suffix"
    with gzip.open(io.BytesIO(gzip.compress(data))) as file:
        file.read(len(b"prefix"))
        assert describe_value(safe_load(file)) == describe_value(safe_load(file))
        assert file.read() == b"suffix"


@each_format
@pytest.mark.parametrize("protocol", [2, 3, 4])
def test_result_equals_unrestricted_torch_load(is_zip, protocol):
    contents = make_contents()
    contents["newer"] = [torch.ones(2, dtype=torch.bfloat16), torch.ones(2).bool(), np.str_("")]
    contents["torch"] = [torch.Size([1]), torch.device("cpu"), collections.Counter("aab"), b""]
    data = save_to_buffer(contents, is_zip, pickle_protocol=protocol).getvalue()
    expected = torch.load(io.BytesIO(data), weights_only=False)
    assert describe_value(safe_load(io.BytesIO(data))) == describe_value(expected)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    numpy_strategies.arrays(
        numpy_strategies.scalar_dtypes().filter(lambda dtype: dtype.kind not in "mM")
        | numpy_strategies.unicode_string_dtypes(max_len=3)
        | numpy_strategies.byte_string_dtypes(max_len=3),
        numpy_strategies.array_shapes(min_dims=0, min_side=0),
    )
)
def test_numpy_values_load_as_pickle_loads_them(array):
    contents = [array, array.T, array.dtype, *array.flat[:1], np.array([None, array], object)]
    expected = pickle.loads(pickle.dumps(contents, protocol=2))
    assert describe_value(safe_load(save_to_buffer(contents, True))) == describe_value(expected)


def test_storage_view_of_torch_0_4_shares_its_base():
    view = forge_tensor(StorageId(view=("1", 1, 2)), shape=(2,))
    base, view = safe_load(forge_legacy_file([forge_tensor(StorageId()), view]))
    base += 10
    assert view.tolist() == [11, 12]


@pytest.mark.parametrize(
    ("contents", "options", "message"),
    [
        (forge_tensor(StorageId(), offset=1), {}, "index 4 of a storage of 4"),
        (forge_tensor(StorageId(), strides=(2**40,)), {}, "of a storage of 4"),
        (forge_tensor(StorageId(), offset=3, strides=(-1,)), {}, "invalid offset"),
        (forge_tensor(StorageId(), shape=(2, 2)), {}, "invalid offset"),
        (forge_tensor(StorageId(view=("1", 2, 2))), {}, "index 3 of a storage of 2"),
        (StorageId(view=("1", 3, 2)), {}, "invalid size or view"),
        (StorageId(view=("1", -1, 2)), {}, "invalid size or view"),
        (StorageId(-1), {}, "invalid size or view"),
        (StorageId(2**50), {}, "storages end at byte"),
        ([StorageId(), StorageId(3)], {}, "declared as both"),
        ([StorageId(), StorageId(storage_class=torch.IntStorage)], {}, "declared as both"),
        (StorageId(), {"keys": []}, "storage keys"),
        (StorageId(), {"keys": ["0", "0"]}, "storage keys"),
        (StorageId(), {"element_count": 3}, "3 elements, expected 4"),
        (b"\x80\x02\xff.", {}, "invalid pickle opcode"),
        (b"\x80\x04\x8e" + (2**60).to_bytes(8, "little"), {}, "past the end"),
    ],
)
def test_structurally_invalid_legacy_file_is_corrupt(contents, options, message):
    with pytest.raises(CorruptFileError, match=message):
        safe_load(forge_legacy_file(contents, **options))


@pytest.mark.parametrize(
    ("contents", "options", "message"),
    [
        ({}, {"version": 1002}, "format version"),
        ({}, {"is_little_endian": False}, "byte order"),
        (Outer.Inner(a=1), {}, "never loaded: builtins.getattr"),
        (b"\x80\x7f.", {}, "protocol 127"),
        (b"\x80\x02(iposix\ngetpid\n.", {}, "opcode INST"),
        (b"\x80\x02})" + b"\x85" * 10**4 + b"Ns.", {}, "depth 101"),
        (b"\x80\x02})" + b"q\0h\0\x86" * 60 + b"Ns.", {}, "nested elements"),
        (b"\x80\x02c__builtin__\nbytearray\n)RK\0a.", {}, "APPEND on a bytearray"),
        (b"\x80\x02cargparse\nNamespace\n)RNNs.", {}, "SETITEM on a Namespace"),
        (b"\x80\x02ctorch\nFloatStorage\n}b.", {}, "BUILD on a StorageType"),
        (b"\x80\x02cargparse\nNamespace\n}b.", {}, "BUILD on a type"),
        (b"\x80\x02})R.", {}, "calling a dict"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unsupported_legacy_file_raises_unsupported_content_error(contents, options, message):
    with pytest.raises(UnsupportedContentError, match=message):
        safe_load(forge_legacy_file(contents, keys=[], **options))


@pytest.mark.parametrize("kind", ["legacy", "zip", "npz"])
@pytest.mark.parametrize(
    "value",
    [
        Call(np.ndarray, (1,), np.dtype(object), bytes(8)),
        Call(RECONSTRUCT, np.ndarray, (64,), np.dtype("f8")),
        Call(SCALAR, np.dtype(object), bytes(8)),
        Call(SCALAR, np.dtype("f8"), bytes(4)),
        forge_array((1,), forge_dtype("O8", flags=0), bytes(8)),
        forge_array((1,), forge_dtype("f8", flags=63), [None]),
        forge_array((9,), np.dtype(object), [None]),
        forge_array((9,), np.dtype("f8"), bytes(8)),
        forge_array((-1, -1), np.dtype("f8"), bytes(8)),
        forge_array((1,), np.dtype([("field", object)]), bytes(8)),
    ],
)
def test_array_over_unvalidated_memory_is_rejected(tmp_path, kind, value):
    with open(tmp_path / "file", "wb") as file:
        if kind == "npz":
            np.savez(file, value=np.asarray(value))
        else:
            file.write(save_to_buffer({"value": value}, kind == "zip").getvalue())
    with pytest.raises(ValueError, match=r"(?i)numpy|object array"):
        load_snapshot(tmp_path / "file")


def test_numpy_constructor_cannot_be_called_through_an_allowed_function():
    arguments = (1,), np.dtype(object), bytes(8)
    value = Call(torch._tensor._rebuild_from_type_v2, np.ndarray, np.ndarray, arguments, {})
    with pytest.raises(TypeError, match="not callable"):
        safe_load(save_to_buffer(value, True))


def test_array_cannot_be_initialized_twice():
    state = pickle.dumps((1, (1,), np.dtype("u1"), False, b"\0"), protocol=2)[2:-1]
    twice = pickle.dumps(np.zeros(4), protocol=2)[:-1] + state + b"b."
    with pytest.raises(UnsupportedContentError, match="twice"):
        safe_load(forge_legacy_file(twice, keys=[]))


@each_format
def test_sparse_tensor_indices_are_validated(is_zip):
    valid = torch.eye(2).to_sparse()
    assert safe_load(save_to_buffer(valid, is_zip)).to_dense().equal(torch.eye(2))
    invalid = torch.sparse_coo_tensor([[5]], [1.0], (2,), check_invariants=False)
    with pytest.raises(RuntimeError, match="index 5"):
        safe_load(save_to_buffer(invalid, is_zip))


@each_format
def test_pickled_function_is_not_called(tmp_path, is_zip):
    contents = Namespace(value=np.asarray(Call(os.mkdir, str(tmp_path / "created"))))
    with pytest.raises(UnsupportedContentError, match=r"posix\.mkdir"):
        safe_load(save_to_buffer(contents, is_zip))
    assert not (tmp_path / "created").exists()


@each_format
def test_safe_globals_of_the_user_are_honored_and_unchanged(is_zip):
    with torch.serialization.safe_globals([Settings]):
        before = set(torch.serialization.get_safe_globals())
        assert safe_load(save_to_buffer([Settings(0.5), np.ones(1)], is_zip))[0].lr == 0.5
        assert set(torch.serialization.get_safe_globals()) == before


@settings(max_examples=100, derandomize=True, deadline=None)
@given(path=st.sampled_from(OLD_FILES), offset=st.integers(15, 6000), byte=st.integers(0, 255))
def test_mutated_old_file_loads_or_raises_value_error(tmp_path_factory, path, offset, byte):
    data, mutated = bytearray(path.read_bytes()), tmp_path_factory.getbasetemp() / "mutated"
    data[offset] = byte
    mutated.write_bytes(data)
    with contextlib.suppress(ValueError):
        assert isinstance(load_snapshot(mutated), dict)
