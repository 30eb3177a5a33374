"""`load_manifest` equals `json.load(...)["utts"]`, or reports the location of the error."""

import copy
import gzip
import json
import os
import pickle
import subprocess
import sys
import tracemalloc
from collections.abc import Mapping

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from chainer_compat import load_manifest
from chainer_compat.corpus.manifest import scan as manifest_scan


def make_utts(count, **fields):
    return {
        f"spk-{i}": {
            "input": [{"feat": f"/corpus/feats.ark:{i}", "name": "input1", "shape": [i + 1, 83]}],
            "output": [{"shape": [3, 52], "text": "▁naïve 音声 🎤 " * 9, "tokenid": "1 2 3"}],
            **fields,
        }
        for i in range(count)
    }


UTTS = make_utts(30)
TEXT = json.dumps({"utts": UTTS}, indent=4, ensure_ascii=False)


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "data.json"
    path.write_text(TEXT, "utf-8")
    return path


@pytest.fixture(params=[manifest_scan.BLOCK_BYTES, 2048], ids=["one block", "many blocks"])
def block_size(request, monkeypatch):
    monkeypatch.setattr(manifest_scan, "BLOCK_BYTES", request.param)


def assert_equals_json(path):
    expected = json.loads(path.read_bytes())["utts"]
    manifest = load_manifest(path)
    # `repr` distinguishes 1 from 1.0, is sensitive to order, and equates NaN with NaN.
    assert repr(list(manifest.scan_items())) == repr(list(expected.items()))
    assert repr(list(manifest.items())) == repr(list(expected.items()))
    assert repr([manifest[uttid] for uttid in expected]) == repr(list(expected.values()))


def test_manifest_implements_read_only_mapping(path):
    manifest = load_manifest(str(path))
    assert isinstance(manifest, Mapping)
    assert UTTS == manifest == dict(manifest) == copy.deepcopy(manifest)
    assert (len(manifest), list(manifest)) == (30, list(UTTS))
    assert list(manifest.values()) == list(UTTS.values())
    assert "spk-3" in manifest and "spk" not in manifest and 3 not in manifest
    assert manifest.get("spk") is None
    with pytest.raises(KeyError):
        manifest["spk"]
    with pytest.raises(TypeError):
        manifest["spk-3"] = {}


LAYOUTS = {
    "indented": TEXT,
    "compact": json.dumps({"utts": UTTS}, separators=(",", ":")),
    "CRLF": TEXT.replace("\n", "\r\n") + "\r\n",
    "byte-order mark": "\ufeff" + TEXT,
    "other keys": json.dumps({"a": {"b": {}}, "utts": UTTS, "y": {"c": {}, "d": {}}, "z": 1}),
    "nested objects": json.dumps({"utts": make_utts(30, a={"b": 1}, c={}, d={"e": {}})}),
    "braces in text": json.dumps({"utts": make_utts(30, note='}, "x": { {LEFT-BRACE')}),
    "braces in ids": json.dumps({"utts": {f"{k}}}": v for k, v in UTTS.items()}}),
    "odd entries": json.dumps({"utts": UTTS | {"{": 1, "b": [{}], "c": None, "": "{"}}),
    "an entry past a block": json.dumps({"utts": {"big": {"text": "x" * 9000}} | UTTS}),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_utf8_entries_stay_on_disk_in_any_layout(path, block_size, layout):
    path.write_bytes(LAYOUTS[layout].encode())
    assert_equals_json(path)
    manifest = load_manifest(path)
    list(manifest.scan_items())
    assert b"feats.ark" not in pickle.dumps(manifest)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-be"])
def test_utf16_and_utf32_files_load(path, encoding):
    path.write_bytes(TEXT.encode(encoding))
    assert load_manifest(path) == UTTS


BODY = json.dumps(UTTS)[1:-1]
EDGE_CASES = [
    '{"utts": {}}',
    '{"utts": {"a": {"n": 1}, BODY, "a": {"n": 2}}}',
    '{"utts": {"a": {"n": 1}, "b": {}, "a": {"n": 2}, BODY}}',
    '{"utts": {BODY, "a": {"input": [{"shape": [1]}], "input": []}}}',
    '{"utts": {BODY}, "utts": {"late": {}}}',
    '{"utts": {"early": {}}, "\\u0075tts": {BODY}}',
    '{"meta": {"utts": {"inner": {}}}, "utts": {BODY}}',
    '{"x\\"utts": {"other": {}}, "utts": {BODY}}',
    '{"utts": {BODY, "a": {"score": NaN, "low": -Infinity}}}',
    '{"utts": {BODY, "a": {"n": [1e999, -0.0, -0, 1E2, 123456789012345678901234567890]}}}',
    '{"utts": {BODY, "a": {"input": [{"shape": [18446744073709551616, -1]}]}}}',
    '{"utts": {BODY, "\\ud800": {"text": "\\udc00 \\ud83c\\udfa4"}}}',
    '{"utts": {BODY, "a": {"\\ud800": 1}, "b": {"category": "\\ud800"}}}',
    '{"utts": {BODY, "raw": {"text": "\ud83c\udfa4"}}}',
    '{"utts": {BODY, "\\u0061\\n": {}, "\\u0000": {}}}',
]


@pytest.mark.parametrize("text", EDGE_CASES)
def test_edge_case_documents_match_json(path, block_size, text):
    path.write_bytes(text.replace("BODY", BODY).encode("utf-8", "surrogatepass"))
    assert_equals_json(path)


STRINGS = st.text('{}[]",:\\ \naé音🎤', max_size=6) | st.sampled_from(["input", "shape", "utts"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | STRINGS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(STRINGS, inner, max_size=3),
    max_leaves=6,
)


@settings(max_examples=200)
@given(
    st.dictionaries(STRINGS, VALUES | st.sampled_from(list(UTTS.values())), max_size=12),
    st.sampled_from([None, 0, 4]),
    st.booleans(),
    st.integers(24, 900),
)
def test_random_documents_match_json(tmp_path_factory, utts, indent, ensure_ascii, block_bytes):
    path = tmp_path_factory.getbasetemp() / "random.json"
    path.write_bytes(json.dumps({"utts": utts}, indent=indent, ensure_ascii=ensure_ascii).encode())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(manifest_scan, "BLOCK_BYTES", block_bytes)
        assert_equals_json(path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "line 1, column 1"),
        (b'{"utts": {\n"a": {},\n}}', r"line [23], column \d"),
        (TEXT.encode()[:-40], r"line \d\d\d, column \d+"),
        (TEXT.encode() + b"\n{}", "Extra data"),
        (TEXT.replace('"tokenid"', "tokenid", 1).encode(), "line 21, column 21"),
        (TEXT.replace("🎤", "\t", 1).encode(), "line 20, .*control character"),
        (TEXT.encode().replace("ï".encode(), b"\xef", 1), "line 20: not UTF-8"),
        (gzip.compress(TEXT.encode()), "uncompressed"),
        (b'{"utts": {"a": ' + b"[" * 100_000, "nested too deeply"),
        (b"[]", '"utts"'),
        (b'{"utts": []}', '"utts"'),
        (json.dumps(UTTS).encode(), '"utts"'),
    ],
    ids=range(12),
)
def test_malformed_file_error_gives_location(path, block_size, content, message):
    path.write_bytes(content)
    with pytest.raises(ValueError, match=f"data.json: .*{message}"):
        load_manifest(path)


@pytest.mark.parametrize("shift", range(8))
def test_split_multibyte_character_is_rejected(path, block_size, shift):
    invalid_bytes = b" " * shift + b"\xc3" + b"8 letter" + b"\xaf"
    path.write_bytes(TEXT.encode().replace(b"1 2 3", invalid_bytes, 1))
    with pytest.raises(ValueError, match="not UTF-8"):
        load_manifest(path)


def test_piped_manifest_unpickles_under_another_hash_seed():
    script = (
        "import pickle, sys; from chainer_compat import load_manifest\n"
        "manifest = load_manifest('/dev/stdin'); manifest['spk-1']\n"
        "sys.stdout.buffer.write(pickle.dumps(manifest))"
    )
    result = subprocess.run(
        [sys.executable, "-c", script], input=TEXT.encode(), capture_output=True
    )
    assert pickle.loads(result.stdout)["spk-7"] == UTTS["spk-7"]


@pytest.mark.parametrize("content", ["", TEXT.replace("83", "38"), " " + TEXT], ids=range(3))
def test_overwritten_file_raises_instead_of_wrong_entry(path, content):
    manifest = load_manifest(path)
    before = path.stat()
    path.write_text(content, "utf-8")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    for uttid in UTTS:
        with pytest.raises(ValueError, match=f"data.json has changed.*'{uttid}'"):
            manifest[uttid]
    path.write_text(TEXT, "utf-8")
    assert manifest == UTTS


def test_file_modified_during_load_is_rejected(path, monkeypatch):
    def append_line(block):
        with path.open("a") as file:
            file.write("\n")

    monkeypatch.setattr(manifest_scan, "_check_utf8", append_line)
    with pytest.raises(ValueError, match="changed while it was being read"):
        load_manifest(path)


def test_replaced_or_deleted_file_remains_readable(path):
    manifest = load_manifest(path)
    pickled = pickle.dumps(manifest)
    path.unlink()
    assert dict(manifest.scan_items()) == UTTS
    with pytest.raises(FileNotFoundError, match=r"data\.json"):
        pickle.loads(pickled)["spk-1"]
    path.write_text(TEXT.replace("83", "38"), "utf-8")
    assert manifest == UTTS
    with pytest.raises(ValueError, match="has changed"):
        pickle.loads(pickled)["spk-1"]


def test_pickled_manifest_survives_directory_change(path, monkeypatch):
    monkeypatch.chdir(path.parent)
    pickled = pickle.dumps(load_manifest("data.json"))
    monkeypatch.chdir("/")
    assert pickle.loads(pickled) == UTTS


def test_file_closes_when_manifest_is_deleted(path):
    def is_open():
        return str(path) in [file.path for file in psutil.Process().open_files()]

    manifest = load_manifest(path)
    assert is_open()
    del manifest
    assert not is_open()


def test_index_takes_under_64_bytes_per_utterance(path):
    path.write_text(json.dumps({"utts": make_utts(5000)}))
    load_manifest(path)
    tracemalloc.start()
    manifest = load_manifest(path)
    retained_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert retained_bytes < 64 * len(manifest)
