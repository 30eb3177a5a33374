import os

import h5py
import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from chainer_compat import LoadInputsAndTargets, PadConverter
from chainer_compat.corpus import CorpusError
from chainer_compat.formats import hdf5
from chainer_compat.formats.lazy_arrays import RawArray
from chainer_compat.formats.reader import BatchReader, FileCache
from tests.corpora import write_corpus
from tests.corpus.support import assert_same, make_espnet_reader, make_matrix, read_feature


@settings(max_examples=200)
@given(
    values=arrays.arrays(
        st.sampled_from(["f2", "f4", "f8", ">f4", "u1", "i2", ">i2", "u4", "i8", "c8", "?"]),
        arrays.array_shapes(max_dims=5, max_side=3),
    ),
    file_options=st.sampled_from([{}, {}, {"libver": "latest"}, {"userblock_size": 512}]),
    options=st.sampled_from(
        [{}, {"track_times": True}, {"track_order": True}, {"chunks": True}]
        + [{"compression": name, "shuffle": True} for name in ("gzip", "lzf")]
    ),
    key=st.sampled_from(["a", "/a", "speaker/a", "話者:a"]),
    attributes=st.sampled_from([0, 20]),
)
def test_dataset_matches_h5py_for_any_layout(
    tmp_path_factory, values, file_options, options, key, attributes
):
    path = tmp_path_factory.mktemp("h5") / "a.h5"
    with h5py.File(path, "w", **file_options) as file:
        dataset = file.create_dataset(key, data=values, **options)
        dataset.attrs.update({f"note{n}": n for n in range(attributes)})
    assert_same(
        read_feature(f"{path}:{key}", "hdf5"), values.astype(values.dtype.newbyteorder("="))
    )


def test_contiguous_dataset_is_located_lazily(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["a"] = make_matrix()
    assert isinstance(
        BatchReader(FileCache(), False).locate(f"{tmp_path}/a.h5:a", "hdf5"), RawArray
    )


@pytest.mark.parametrize("key", ["soft", "outer", "outer_group/b", "virtual", "raw", "unwritten"])
def test_linked_virtual_and_external_datasets_match_h5py(tmp_path, key):
    other = str(tmp_path / "b.h5")
    with h5py.File(other, "w") as file:
        file["b"] = make_matrix(seed=1)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["a"] = make_matrix()
        file["soft"] = h5py.SoftLink("/a")
        file["outer"] = h5py.ExternalLink(other, "b")
        file["outer_group"] = h5py.ExternalLink(other, "/")
        layout = h5py.VirtualLayout((20, 5), "f4")
        layout[:] = h5py.VirtualSource(other, "b", (20, 5))
        file.create_virtual_dataset("virtual", layout)
        file.create_dataset("raw", data=make_matrix(seed=2), external=str(tmp_path / "raw"))
        file.create_dataset("unwritten", (20, 5), "f4", fillvalue=7)
    with h5py.File(tmp_path / "a.h5") as file:
        expected = file[key][()]
    assert_same(read_feature(f"{tmp_path}/a.h5:{key}", "hdf5"), expected)


def test_file_open_for_writing_gives_unflushed_data(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["a"] = make_matrix()
        file.flush()
        dataset = file["a"]
        dataset[0] = 5
        assert_same(read_feature(f"{tmp_path}/a.h5:a", "hdf5"), dataset[()])


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("absent", "no key"),
        ("group/absent", "no key"),
        ("", "no key"),
        ("group", "not a readable dataset"),
        ("dangling", "not a readable dataset"),
        ("scalar", "array of numbers"),
        ("words", "fixed size"),
        ("vast", "limit"),
    ],
)
def test_non_feature_key_raises(tmp_path, key, message):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_group("group")
        file.update(scalar=1.0, words=["a", "b"], dangling=h5py.SoftLink("/gone"))
        file.create_dataset("vast", (10**6, 10**6), "f4", chunks=(10, 10))
    with pytest.raises(CorpusError, match=rf"utt-a.*a\.h5.*{message}"):
        read_feature(f"{tmp_path}/a.h5:{key}", "hdf5")


def test_file_is_writable_after_reader_is_deleted(tmp_path):
    for seed in range(2):
        with h5py.File(tmp_path / "a.h5", "w") as file:
            file["a"] = make_matrix(seed=seed)
        load = LoadInputsAndTargets()
        assert np.array_equal(
            read_feature(f"{tmp_path}/a.h5:a", "hdf5", load), make_matrix(seed=seed)
        )
        del load


def test_reopening_files_to_clear_cache_keeps_results(tmp_path, monkeypatch):
    monkeypatch.setattr(hdf5, "_MAX_CACHED_BYTES", 1)
    batch = [
        entry
        for format in ("HDF5", "gzip HDF5")
        for entry in write_corpus(tmp_path / format, format, 4, dim=3).items()
    ]
    load = LoadInputsAndTargets()
    padded = PadConverter().load_and_convert(load, batch)
    assert sum(str(tmp_path) in file.path for file in psutil.Process().open_files()) == 1
    assert_same(padded, PadConverter()([make_espnet_reader()(batch)]))


@pytest.mark.parametrize("shape", [(20,), (4, 5), ()])
@pytest.mark.parametrize("options", [{}, {"compression": "gzip"}])
def test_subarray_dtype_is_read_as_extra_axes(tmp_path, shape, options):
    values = make_matrix().reshape(*shape, -1)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        dtype = np.dtype(("f4", values.shape[-1:]))
        file.create_dataset("a", shape, dtype, **options if shape else {})[...] = values
    assert_same(read_feature(f"{tmp_path}/a.h5:a", "hdf5"), values)


@pytest.mark.parametrize("format", ["HDF5", "gzip HDF5", "WAV in HDF5"])
def test_files_stay_open_between_batches(tmp_path, monkeypatch, format):
    batch = list(write_corpus(tmp_path, format, 150, (2, 3), 2, shards=150).items())
    load = LoadInputsAndTargets()
    expected = load(batch)
    for owner, name in ((os, "open"), (h5py, "File")):
        monkeypatch.setattr(owner, name, lambda *arguments: pytest.fail(f"opened {arguments}"))
    assert_same(load(batch), expected)
