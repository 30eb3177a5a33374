import io
import struct
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import kaldi_native_io as native
import kaldiio
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from chainer_compat import LoadInputsAndTargets
from chainer_compat.corpus import CorpusError
from chainer_compat.formats.kaldi_writer import write_compressed
from tests.corpus.support import assert_same, make_matrix, read_feature

METHODS = native.CompressionMethod
KINDS = {
    "FM": (native.FloatMatrixWriter, "", ()),
    "DM": (native.DoubleMatrixWriter, "", ()),
    "text": (native.FloatMatrixWriter, ",t", ()),
    "CM": (native.CompressedMatrixWriter, "", (METHODS.kSpeechFeature,)),
    "CM2": (native.CompressedMatrixWriter, "", (METHODS.kTwoByteAuto,)),
    "CM3": (native.CompressedMatrixWriter, "", (METHODS.kOneByteAuto,)),
}


def write_matrix(directory, kind, values):
    """Write `values` with Kaldi's writer under the key "a", so at offset 2. Return the `feat`."""
    writer_class, flags, extra = KINDS[kind]
    with writer_class(f"ark{flags}:{directory}/a.ark") as writer:
        writer.write("a", values.astype(np.float64) if kind == "DM" else values, *extra)
    return f"{directory}/a.ark:2"


def assert_matches_kaldi(actual, feat):
    expected = native.FloatMatrix.read(feat).numpy()
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=0, atol=3e-7 * np.abs(expected).max())


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=25)
@given(
    rows=st.sampled_from([1, 2, 9, 511, 512, 513, 1100]),
    columns=st.sampled_from([1, 13, 83, 128, 129, 257]),
    scale=st.sampled_from([0, 1e-6, 1, 1e6]),
    shift=st.sampled_from([0, -20]),
)
def test_matrices_match_kaldi(tmp_path_factory, kind, rows, columns, scale, shift):
    rows = min(rows, 50) if kind == "text" else rows
    feat = write_matrix(
        tmp_path_factory.mktemp("ark"), kind, make_matrix(rows, columns) * scale + shift
    )
    actual = read_feature(feat)
    assert actual.dtype == (np.float64 if kind == "DM" else np.float32)
    assert actual.flags.writeable and actual.flags.c_contiguous
    assert_matches_kaldi(actual, feat)


@pytest.mark.parametrize(
    ("writer_class", "flags", "dtype"),
    [
        (native.FloatVectorWriter, "", np.float32),
        (native.FloatVectorWriter, ",t", np.float32),
        (native.DoubleVectorWriter, "", np.float64),
        (native.Int32VectorWriter, "", np.int32),
        (native.Int32VectorWriter, ",t", np.int32),
    ],
)
def test_vectors_round_trip(tmp_path, writer_class, flags, dtype):
    values = np.array([3, -1, 0, 700], dtype)
    with writer_class(f"ark,scp{flags}:{tmp_path}/a.ark,{tmp_path}/a.scp") as writer:
        for key in ("a", "b"):
            writer.write(key, values.tolist() if dtype is np.int32 else values)
    assert_same(read_feature(f"{tmp_path}/a.ark:2", "vec"), values)
    assert_same(read_feature(f"{tmp_path}/a.ark:2[1:2]", "vec"), values[1:3])
    assert_same(read_feature(f"{tmp_path}/a.scp:b", "scp"), values)


def test_text_starting_with_integer_is_float(tmp_path):
    (tmp_path / "a.txt").write_bytes(b" [\r\n  0 1.5 \r\n  -inf 1e-3 ]\r\n")
    assert_same(read_feature(tmp_path / "a.txt"), np.array([[0, 1.5], [-np.inf, 1e-3]], np.float32))


@pytest.mark.parametrize("kind", ["FM", "CM", "text"])
def test_empty_matrix_has_no_rows(tmp_path, kind):
    assert len(read_feature(write_matrix(tmp_path, kind, np.empty((0, 0), np.float32)))) == 0


def test_empty_compressed_matrix_ignores_minimum(tmp_path):
    (tmp_path / "a.mat").write_bytes(b"\0BCM " + struct.pack("<ffii", np.nan, 0, 0, 0))
    assert len(read_feature(tmp_path / "a.mat")) == 0


def test_npy_entry_in_ark_is_read(tmp_path):
    kaldiio.save_ark(f"{tmp_path}/a.ark", {"a": make_matrix()}, write_function="numpy")
    assert_same(read_feature(f"{tmp_path}/a.ark:2"), make_matrix())


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "spans", ["0:19", "3:3", "4:11", "4:11,1:3", ":,4:4", "19:19,:", "4:22", "19:20,1:3"]
)
def test_ranges_match_kaldi(tmp_path, kind, spans):
    feat = f"{write_matrix(tmp_path, kind, make_matrix())}[{spans}]"
    assert_matches_kaldi(read_feature(feat), feat)


@pytest.mark.parametrize("spans", [",1:2", "5", "2:11:3"])
def test_extended_ranges_match_kaldiio(tmp_path, spans):
    feat = f"{write_matrix(tmp_path, 'FM', make_matrix())}[{spans}]"
    assert_same(read_feature(feat), kaldiio.load_mat(feat))


@pytest.mark.parametrize(
    "spans", ["0:23", "21:22", "25:30", "0:3,0:5", "5:4", "-1:3", "1:", "0:1,0:1,0:1"]
)
def test_invalid_range_raises(tmp_path, spans):
    with pytest.raises(CorpusError, match=r"utt-a.*a\.ark.*range"):
        read_feature(f"{write_matrix(tmp_path, 'CM', make_matrix())}[{spans}]")


@pytest.mark.parametrize("kind", KINDS)
def test_truncation_or_wrong_offset_raises(tmp_path, kind):
    feat = write_matrix(tmp_path, kind, make_matrix(9, 2))
    path = tmp_path / "a.ark"
    data = path.read_bytes().rstrip(b"\n") if kind == "text" else path.read_bytes()
    # Whitespace before the opening bracket is skipped.
    valid_offsets = {1, 2, 3} if kind == "text" else {2}
    for offset in {*range(len(data) + 2), 10**30} - valid_offsets:
        with pytest.raises(CorpusError, match=r"utt-a.*a\.ark"):
            read_feature(f"{path}:{offset}")
    for size in range(len(data)):
        path.write_bytes(data[:size])
        with pytest.raises(CorpusError, match=r"utt-a.*a\.ark"):
            read_feature(feat)


@pytest.mark.parametrize(
    "header",
    [
        b"FM " + struct.pack("<bibi", 4, 10_000, 4, 10_000),
        b"DV " + struct.pack("<bi", 4, 10**8),
        b"CM " + struct.pack("<ffii", 0, 1, 10_000, 10_000),
        b"CM2 " + struct.pack("<ffii", 0, 1, 2**31 - 1, 2**31 - 1),
        struct.pack("<bi", 4, 10**8),
    ],
)
def test_oversized_header_allocates_nothing(tmp_path, header):
    (tmp_path / "a.ark").write_bytes(b"a \0B" + header + bytes(100))
    tracemalloc.start()
    try:
        with pytest.raises(CorpusError, match="header claims"):
            read_feature(f"{tmp_path}/a.ark:2")
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


def test_pickled_entry_is_rejected_with_commands_allowed(tmp_path):
    kaldiio.save_ark(f"{tmp_path}/a.ark", {"a": make_matrix()}, write_function="pickle")
    with pytest.raises(CorpusError, match="pickled"):
        read_feature(f"{tmp_path}/a.ark:2", load=LoadInputsAndTargets(allow_commands=True))


def test_threads_do_not_share_scratch_memory(tmp_path):
    with open(tmp_path / "a.ark", "wb") as file:
        offsets = [write_compressed(file, "a", make_matrix(1500, 40, seed)) for seed in range(4)]
    feats = [f"{file.name}:{offset}" for offset in offsets] * 50
    with ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(read_feature, feats)), [read_feature(feat) for feat in feats])


@pytest.mark.parametrize(
    "values", [make_matrix(300, 7) * 5 - 3, make_matrix(1, 3), np.full((4, 2), 2.5)]
)
def test_kaldi_reads_written_matrix(tmp_path, values):
    with open(tmp_path / "a.ark", "wb") as file:
        offsets = [write_compressed(file, key, values) for key in ("a", "b")]
    with native.SequentialFloatMatrixReader(f"ark:{file.name}") as reader:
        decoded = {key: found.copy() for key, found in reader}
    assert list(decoded) == ["a", "b"]
    np.testing.assert_allclose(decoded["b"], values, rtol=0, atol=np.ptp(values) / 200)
    assert_matches_kaldi(read_feature(f"{file.name}:{offsets[1]}"), f"{file.name}:{offsets[1]}")


@pytest.mark.parametrize(
    ("key", "values"),
    [("a b", make_matrix()), ("a", make_matrix() * np.nan), ("a", make_matrix()[0])],
)
def test_writer_rejects_invalid_key_or_matrix(key, values):
    with pytest.raises(ValueError, match=key):
        write_compressed(io.BytesIO(), key, values)


@pytest.mark.parametrize("kind", ["FM", "CM", "CM2"])
def test_range_starting_at_end_is_empty(tmp_path, kind):
    assert read_feature(f"{write_matrix(tmp_path, kind, make_matrix())}[20:22]").shape == (0, 5)
