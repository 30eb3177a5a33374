"""Behaviour that is required of every file type."""

import functools
import itertools
import multiprocessing
import os
import pickle
import re
import resource
import shutil
import zipfile
from pathlib import Path

import kaldiio
import numpy as np
import psutil
import pytest

from chainer_compat import (
    ChainerDataLoader,
    LoadInputsAndTargets,
    PadConverter,
    Transform,
    TransformDataset,
)
from chainer_compat.corpus import CorpusError, minibatch
from chainer_compat.formats import hdf5, reader, sources
from tests.corpora import FORMATS, write_corpus
from tests.corpus.support import (
    assert_same,
    make_espnet_reader,
    make_matrix,
    make_utterance,
    read_feature,
)

parametrize_formats = pytest.mark.parametrize("format", FORMATS)
parametrize_lazy_formats = pytest.mark.parametrize(
    "format", ["compressed ark", "plain ark", "HDF5", "npy", "WAV"]
)


def write_batch(directory, format, count=6, shards=1, seed=0):
    return list(write_corpus(directory, format, count, (9, 30), 5, shards, seed).items())


def list_feature_files(directory):
    return [path for path in directory.iterdir() if path.name != "data.json"]


@parametrize_formats
def test_features_match_espnet(tmp_path, format):
    batch = write_batch(tmp_path, format)
    actual_arrays, _ = LoadInputsAndTargets(sort_in_input_length=False)(batch)
    expected_arrays, _ = make_espnet_reader(sort_in_input_length=False)(batch)
    for x, expected in zip(actual_arrays, expected_arrays, strict=True):
        expected = expected[1] if format == "WAV in an ark" else expected
        np.testing.assert_allclose(x, expected, rtol=0, atol=2e-6)
        assert (x.shape, x.dtype) == (expected.shape, expected.dtype)
        assert x.flags.writeable


@parametrize_formats
def test_path_may_contain_special_characters(tmp_path, format):
    plain = write_batch(tmp_path / "plain", format)
    special = write_batch(tmp_path / "run:12:30 [é]|x", format)
    assert_same(LoadInputsAndTargets()(special), LoadInputsAndTargets()(plain))


@parametrize_formats
@pytest.mark.parametrize("damage", ["removed", "emptied", "cut", "scrambled"])
def test_damaged_file_error_names_utterance_and_file(tmp_path, format, damage):
    batch = write_batch(tmp_path, format)
    load = LoadInputsAndTargets()
    load(batch)
    for path in list_feature_files(tmp_path):
        size = path.stat().st_size
        if damage == "removed":
            path.unlink()
        elif damage == "scrambled":
            path.write_bytes(np.random.default_rng(0).bytes(size))
        else:
            os.truncate(path, size // 2 if damage == "cut" else 0)
    expected = FileNotFoundError if damage == "removed" else CorpusError
    for call in (load, lambda batch: PadConverter().load_and_convert(load, batch)):
        with pytest.raises(expected, match=r"utterance utt0+\d: .*feats\.0"):
            call(batch)


@parametrize_formats
@pytest.mark.parametrize("replace", [os.replace, shutil.copyfile], ids=["renamed", "in place"])
def test_replaced_file_gives_new_data(tmp_path, format, replace):
    directory = tmp_path / "live"
    new_batch = write_batch(directory, format, count=7, seed=1)
    expected = LoadInputsAndTargets()(new_batch)
    directory.rename(tmp_path / "new")
    old_batch = write_batch(directory, format)
    loads = [LoadInputsAndTargets(), LoadInputsAndTargets()]
    for load in loads:
        load(old_batch)
    for path in list_feature_files(tmp_path / "new"):
        replace(path, directory / path.name)
    for load in loads:
        assert_same(load(new_batch), expected)


def inject_before_read(monkeypatch, action):
    """Call `action` after a batch's features are located and before their values are read."""
    read_column = minibatch.read_column

    def read_after_action(*arguments, **keywords):
        action()
        return read_column(*arguments, **keywords)

    monkeypatch.setattr(minibatch, "read_column", read_after_action)


@parametrize_lazy_formats
@pytest.mark.parametrize("size", [0, 1 << 20])
def test_file_changed_between_header_and_values_raises(tmp_path, monkeypatch, format, size):
    batch = write_batch(tmp_path, format)
    paths = list_feature_files(tmp_path)
    for path in paths:
        os.utime(path, (0, 0))
    inject_before_read(monkeypatch, lambda: [p.write_bytes(bytes(size)) for p in paths])
    with pytest.raises(CorpusError, match=r"utterance utt.*feats\.0.*changed while"):
        PadConverter().load_and_convert(LoadInputsAndTargets(), batch)


@parametrize_formats
def test_touched_file_is_not_treated_as_changed(tmp_path, monkeypatch, format):
    batch = write_batch(tmp_path, format)
    load = LoadInputsAndTargets()
    expected = load(batch)
    timestamps, paths = itertools.count(), list_feature_files(tmp_path)

    def touch_and_call(original, file):
        for path in paths:
            os.utime(path, (0, next(timestamps)))
        return original(file)

    for name in ("stat", "fstat"):
        monkeypatch.setattr(os, name, functools.partial(touch_and_call, getattr(os, name)))
    assert_same(load(batch), expected)
    monkeypatch.undo()
    assert next(timestamps)


@parametrize_lazy_formats
def test_file_may_grow_during_read(tmp_path, monkeypatch, format):
    batch = write_batch(tmp_path, format)
    expected = LoadInputsAndTargets()(batch)

    def append_bytes():
        for path in list_feature_files(tmp_path):
            with path.open("ab") as file:
                file.write(bytes(99))
            os.utime(path, (0, 0))

    inject_before_read(monkeypatch, append_bytes)
    assert_same(LoadInputsAndTargets()(batch), expected)


@parametrize_formats
def test_short_reads_are_completed(tmp_path, monkeypatch, format):
    batch = write_batch(tmp_path, format)
    expected = LoadInputsAndTargets()(batch)
    pread, preadv = os.pread, os.preadv
    monkeypatch.setattr(os, "pread", lambda fd, count, offset: pread(fd, min(count, 7), offset))
    monkeypatch.setattr(
        os, "preadv", lambda fd, out, offset: preadv(fd, [out[0].data.cast("B")[:7]], offset)
    )
    assert_same(LoadInputsAndTargets()(batch), expected)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("format", ["compressed ark", "HDF5"])
def test_deleted_file_error_reaches_loader_caller(tmp_path, format, workers):
    transform = Transform(PadConverter(), LoadInputsAndTargets())
    dataset = TransformDataset([write_batch(tmp_path, format)] * 50, transform)
    loader = ChainerDataLoader(dataset=dataset, batch_size=None, num_workers=workers)
    loader.next()
    for path in list_feature_files(tmp_path):
        path.unlink()
    messages = []
    for _ in range(10):
        try:
            loader.next()
        except CorpusError as error:
            messages.append(str(error))
    # A worker that was reading during the deletion may report a changed file instead.
    assert all(re.match(r"utterance utt\d+: .*feats\.", message) for message in messages)
    assert "no such file" in messages[-1]
    loader.finalize()


def _read_repeatedly(load, batch, expected):
    for _ in range(20):
        assert_same(load(batch), expected)


def run_in_children(method, *arguments):
    context = multiprocessing.get_context(method)
    children = [context.Process(target=_read_repeatedly, args=arguments) for _ in range(2)]
    for child in children:
        child.start()
    _read_repeatedly(*arguments)
    for child in children:
        child.join()
    assert [child.exitcode for child in children] == [0, 0]


@parametrize_formats
def test_used_reader_survives_fork_and_pickle(tmp_path, format):
    batch = write_batch(tmp_path, format)
    load = LoadInputsAndTargets()
    expected = load(batch)
    run_in_children("fork", load, batch, expected)
    assert_same(pickle.loads(pickle.dumps(load))(batch), expected)


def test_used_reader_survives_spawn(tmp_path):
    batch = [u for format in ("npz", "scp", "HDF5") for u in write_batch(tmp_path / format, format)]
    load = LoadInputsAndTargets()
    run_in_children("spawn", load, batch, load(batch))


@pytest.mark.parametrize("format", ["plain ark", "scp", "HDF5", "npy", "npz", "WAV", "FLAC"])
def test_open_files_are_bounded(tmp_path, format, monkeypatch):
    monkeypatch.setattr(reader, "MAX_OPEN_FILES", 4)
    monkeypatch.setattr(reader, "MAX_INDEXES", 4)
    monkeypatch.setattr(hdf5, "MAX_OPEN_HDF5_FILES", 4)
    batch = write_batch(tmp_path, format, count=30, shards=30)
    expected = PadConverter()([LoadInputsAndTargets()(batch)])
    load = LoadInputsAndTargets()
    before = psutil.Process().num_fds()
    counts = []
    read_into = sources.FileSource.read_into

    def record_descriptor_count(*arguments):
        counts.append(psutil.Process().num_fds())
        return read_into(*arguments)

    monkeypatch.setattr(sources.FileSource, "read_into", record_descriptor_count)
    assert_same(PadConverter().load_and_convert(load, batch), expected)
    assert max(counts, default=0) <= before + 9
    del load
    assert psutil.Process().num_fds() <= before


def test_arks_stay_open_between_batches(tmp_path, monkeypatch):
    batch = write_batch(tmp_path, "compressed ark", shards=3)
    load = LoadInputsAndTargets()
    expected = load(batch)
    monkeypatch.setattr(os, "open", lambda path, flags: pytest.fail(f"opened {path}"))
    assert_same(load(batch), expected)


def test_missing_relative_path_error_names_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(FileNotFoundError, match=f"dump/a.ark.*tried from {tmp_path}"):
        read_feature("dump/a.ark:12")


@pytest.mark.parametrize("make", [os.mkfifo, os.mkdir])
def test_non_regular_file_raises(tmp_path, make):
    make(tmp_path / "a")
    with pytest.raises(CorpusError, match="not a regular file"):
        read_feature(tmp_path / "a")


@pytest.mark.parametrize("format", ["hdf5", "npz"])
def test_omitted_filetype_is_not_reported_as_missing_file(tmp_path, format):
    (tmp_path / f"a.{format}").touch()
    with pytest.raises(CorpusError, match="PATH:KEY needs a filetype"):
        read_feature(tmp_path / f"a.{format}:utt")
    with pytest.raises(FileNotFoundError):
        read_feature(tmp_path / f"gone.{format}:utt")


def test_feat_may_be_path_object(tmp_path):
    np.save(tmp_path / "a.npy", make_matrix())
    item = {"name": "input1", "feat": tmp_path / "a.npy", "filetype": "npy"}
    assert_same(
        LoadInputsAndTargets(load_output=False)([("a", {"input": [item]})]), ([make_matrix()],)
    )


def test_unknown_filetype_raises_not_implemented():
    with pytest.raises(NotImplementedError, match=r"utt-a.*'pt' is none of mat, vec"):
        read_feature("a.pt", "pt")


def test_scp_accepts_bom_crlf_and_duplicate_keys(tmp_path):
    kaldiio.save_mat(f"{tmp_path}/a b.mat", make_matrix())
    lines = f"\ufeff話:1\t{tmp_path}/a b.mat \r\n\r\ntwice gone\r\n twice {tmp_path}/a b.mat[0:4]"
    (tmp_path / "a.scp").write_text(lines, encoding="utf-8")
    assert_same(read_feature(f"{tmp_path}/a.scp:話:1", "scp"), make_matrix())
    assert_same(read_feature(f"{tmp_path}/a.scp:twice", "scp"), make_matrix()[:5])
    with pytest.raises(CorpusError, match="no key 'other'"):
        read_feature(f"{tmp_path}/a.scp:other", "scp")


@pytest.mark.parametrize(
    "values",
    [
        np.asfortranarray(make_matrix()),
        make_matrix().astype(">f8"),
        make_matrix(0),
        make_matrix() * 1j,
    ],
)
def test_numpy_files_are_read_in_any_layout(tmp_path, values):
    np.save(tmp_path / "a.npy", values)
    np.savez_compressed(tmp_path / "a.npz", **{"a.npy": values, "a": make_matrix(seed=1)})
    expected = values.astype(values.dtype.newbyteorder("="))
    assert_same(read_feature(tmp_path / "a.npy", "npy"), expected)
    assert_same(read_feature(f"{tmp_path}/a.npz:a.npy.npy", "npz"), expected)
    assert_same(read_feature(f"{tmp_path}/a.npz:a", "npz"), make_matrix(seed=1))


def test_pickled_arrays_are_rejected(tmp_path):
    values = np.array([{}], object)
    np.save(tmp_path / "a.npy", values)
    np.savez(tmp_path / "a.npz", a=values)
    (tmp_path / "b.npy").write_bytes(pickle.dumps(make_matrix()))
    for feat, filetype in [("a.npy", "npy"), ("a.npz:a", "npz"), ("b.npy", "npy")]:
        with pytest.raises(CorpusError, match="pickle"):
            read_feature(tmp_path / feat, filetype)


def test_npz_checksum_detects_flipped_bit(tmp_path):
    np.savez(tmp_path / "a.npz", a=make_matrix())
    data = bytearray((tmp_path / "a.npz").read_bytes())
    data[300] ^= 1
    (tmp_path / "a.npz").write_bytes(data)
    with pytest.raises(CorpusError, match="checksum"):
        read_feature(f"{tmp_path}/a.npz:a", "npz")


def test_entry_over_size_limit_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "MAX_ENTRY_BYTES", 10_000)
    with zipfile.ZipFile(tmp_path / "a.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.npy", bytes(100_000))
    load = LoadInputsAndTargets(allow_commands=True)
    for feat, filetype in [(f"{tmp_path}/a.npz:a", "npz"), ("yes |", "mat")]:
        with pytest.raises(CorpusError, match="limit of 10,000 bytes"):
            read_feature(feat, filetype, load)


@pytest.mark.parametrize("form", ["{} |", " {}|  ", "| {}", "{} |[0:19]", "scp"])
def test_command_runs_only_when_allowed(tmp_path, monkeypatch, form):
    monkeypatch.chdir(tmp_path)
    kaldiio.save_mat("a.mat", make_matrix())
    command = "touch ran; cat a.mat"
    Path("a.scp").write_text(f"a {command} |\n")
    entry = ("a.scp:a", "scp") if form == "scp" else (form.format(command), "mat")
    with pytest.raises(CorpusError, match="allow_commands=True"):
        LoadInputsAndTargets()([make_utterance(*entry)])
    assert not Path("ran").exists()
    assert_same(read_feature(*entry, LoadInputsAndTargets(allow_commands=True)), make_matrix())


def test_failing_command_raises_despite_valid_output(tmp_path):
    kaldiio.save_mat(f"{tmp_path}/a.mat", make_matrix())
    feat = f"cat {tmp_path}/a.mat; echo no luck >&2; exit 3 |"
    with pytest.raises(CorpusError, match=r"utt-a.*status 3: no luck"):
        read_feature(feat, load=LoadInputsAndTargets(allow_commands=True))


@pytest.mark.parametrize("format", ["plain ark", "HDF5", "WAV"])
def test_reader_respects_low_open_file_limit(tmp_path, format):
    batch = write_batch(tmp_path, format, count=200, shards=200)
    expected = LoadInputsAndTargets()(batch)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (3 * psutil.Process().num_fds() + 20, limits[1]))
    try:
        assert_same(LoadInputsAndTargets()(batch), expected)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
