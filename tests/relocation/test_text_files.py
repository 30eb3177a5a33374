"""Each file type's paths are rewritten, and every other byte stays."""

import io
import json
import shlex

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from chainer_compat.legacy.setup.relocation import text_files

DIRECTORY_NAMES = st.text("aü語😀 '\"#,:\\$&(){}[]", max_size=6).map("a{}ü".format)


def rewrite_bytes(name, contents, old="/old", new="/new"):
    def map_path(path):
        return new + path[len(old) :] if path.startswith(f"{old}/") else path

    edits = list(text_files.get_scanner(name)(io.BytesIO(contents), map_path))
    for start, end, replacement in reversed(edits):
        contents = contents[:start] + replacement + contents[end:]
    return contents


# `@` marks each prefix that must change.
@pytest.mark.parametrize(
    ("name", "template"),
    [
        ("feats.scp", b"a @/f.ark:12\r\nb\t @/f.ark:90[0:3,1:2]  \r\n\r\nc @/f.h5:key"),
        ("feats.scp", b"\xef\xbb\xbf/old/a.wav @/a.wav\n\xe9 @/caf\xe9/my file.wav\n"),
        ("feats.scp.1", b"a /older/f.ark\nb /x/old/f.ark\nc old/f.ark\nd @/a.wav @/b.wav\n"),
        ("wav.scp", b"a @/bin/sph2pipe -f wav  @/a.sph|sox - -t wav - |\nb cat <@/b.wav |\n"),
        ("wav.scp", b"a cat '@/a b.wav' \"@/c d.wav\" @/e\\ f\\[1\\].wav |\n"),
        ("wav.scp", b"a x --rir=\"sox @/r.wav - |\" --noises='@/a.wav,@/b.wav' ark,t:@/c - |\n"),
        ("wav.scp", b'a cat "$ROOT"/old/a.wav $ROOT/old/a.wav http://old/a/b /old/$X |\n'),
        ("noise.list", b"\xef\xbb\xbf@/a b.wav\n# /old/c.wav\n"),
        ("rir_list", b"--rir-id 1 --room-id 2 @/a.wav\n"),
        ("fbank.conf", b"--a=@/b c  # /old/d\r\n# --a=/old/b\nkey = @/b c\nkey = \"@/b\"\n"),
        ("a.yaml", b"\xef\xbb\xbf# \xc3\xa9 /old/a\r\na: @/b c #\r\nb: ['@/c', \"@/d\", @/e]\r\n"),
        ("a.yaml", b"/old/key: &x !tag @/a\nb: >\n  @/b\nc: scp:@/c.scp\n"),
        ("data.json", b'\xef\xbb\xbf{"/old/id" :{"feat":"@/f.ark:3", "text": "/old/a","n":1.50}}'),
        ("data.json", b'{"a": "say \\"x\\" \\\\", "feat": "@/\\u00e9\\ud83d\\ude00.ark:3"}\r\n'),
        ("data.json", b'["@/\xc3\xa9.ark", "sox \\"@/a b.wav\\" - |", "/ah/ /b/", "</s>"]'),
        ("model.json", b'[83, 5, {"name": 1, "dict": "@/d.txt", "text": null, "rnnlm": "@/lm"}]'),
        ("data.jsonl", b'{"wav": "@/a.wav"}\n{"wav": "@/b.wav"}\n'),
    ],
)  # fmt: skip
def test_scanner_changes_only_path_prefixes(name, template):
    assert rewrite_bytes(name, template.replace(b"@", b"/old")) == template.replace(b"@", b"/new")


def test_json_scanner_retains_escaped_slashes():
    assert rewrite_bytes("a.json", rb'["\/old\/a"]', new="/n/é") == r'["\/n\/é\/a"]'.encode()


@settings(max_examples=40, derandomize=True, deadline=None)
@given(DIRECTORY_NAMES, DIRECTORY_NAMES, st.booleans(), st.sampled_from([None, 0, 4]))
def test_json_and_yaml_parse_to_new_path_for_any_directory_name(old, new, is_ascii, indent):
    def make_document(name):
        return {"a": [f"/{name}/f.ark:3", 1], "b": {"stats": f"/{name}/cmvn.ark"}}

    def dump_json(name):
        return json.dumps(make_document(name), ensure_ascii=is_ascii, indent=indent).encode()

    rewritten = rewrite_bytes("a.json", dump_json(old), f"/{old}", f"/{new}")
    assert json.loads(rewritten) == make_document(new)
    text = yaml.dump(make_document(old), allow_unicode=not is_ascii, default_flow_style=not indent)
    rewritten = rewrite_bytes("a.yaml", text.encode(), f"/{old}", f"/{new}")
    assert yaml.safe_load(rewritten) == make_document(new)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(DIRECTORY_NAMES)
def test_command_gets_new_path_as_one_argument_for_any_directory_name(name):
    line = b"""a cat /old/a '/old/b' "/old/c" --x="cat /old/d |" |\n"""
    rewritten = rewrite_bytes("wav.scp", line, new=f"/{name}").decode()
    # Inside double quotes, shlex retains the backslash before `$` that a shell removes.
    *words, nested, _ = shlex.split(rewritten.replace("\\$", "$"))
    assert words == ["a", "cat", *(f"/{name}/{file}" for file in "abc")]
    assert shlex.split(nested) == ["--x=cat", f"/{name}/d", "|"]


@pytest.mark.parametrize("chunk_bytes", [1, 97, 5000])
def test_json_scanner_is_independent_of_chunk_boundaries(monkeypatch, chunk_bytes):
    def dump_manifest(prefix):
        entry = {"feat": f"{prefix}/f.ark:1", "shape": list(range(300)), "text": "/old/a " * 900}
        return json.dumps({"utts": {f"/old/{i}": entry for i in range(3)}}).encode()

    monkeypatch.setattr(text_files, "_CHUNK_BYTES", chunk_bytes * 10)
    assert rewrite_bytes("data.json", dump_manifest("/old")) == dump_manifest("/new")


@pytest.mark.parametrize("name", ["run.sh", "train.log", "text", "f.ark", "model.acc.best"])
def test_scripts_logs_and_data_have_no_scanner(name):
    assert text_files.get_scanner(name) is None
