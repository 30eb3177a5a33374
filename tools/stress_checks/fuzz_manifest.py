"""Damage data.json files at random: the manifest agrees with `json`, or names the file."""

import json
import random
import time
import warnings
from pathlib import Path
from typing import Any
from unittest import mock

from chainer_compat.batching import make_batchset
from chainer_compat.corpus.manifest import load_manifest
from chainer_compat.corpus.manifest import scan as manifest_scan

CASE_COUNT = 50_000
TIME_LIMIT_SECONDS = 60

TEXTS = ["plain words", "▁naïve 音声 🎤", '}, "next": {', "{noise}", "back\\slash", "\ud800", ""]
INVALID_VALUES = [
    None,
    True,
    -1,
    1.5,
    10**30,
    "7",
    "1e2",
    "null",
    "4,2",
    "",
    [],
    {},
    [[]],
    {"a": {}},
]
FRAGMENTS = [
    *(bytes([byte]) for byte in b'{}[]",:\\ \n\0-.e09\x80\xc3\xed\xff'),
    *b'NaN null 1e999 \\ud800 \\u007d "utts":{}, "u1":{}, "input":[], "shape":[1], },"x":{'.split(),
    b"9" * 25,
    b"9" * 5000,
    b"[" * 5000,
    b"[" * 5000 + b"]" * 5000,
]
COUNTS = [
    {"batch_size": 3, "max_length_in": 20, "oaxis": -1},
    {"batch_size": 3, "mt": True, "iaxis": 1},
    {"batch_bins": 900, "swap_io": True},
    {"batch_bins": 900, "legacy_budget": True},
    {"batch_frames_inout": 150, "min_batch_size": 2},
]


def make_document(rng: random.Random) -> bytes:
    invalid_rate = rng.choice([0, 0, 0.02])
    texts = rng.sample(TEXTS, 2) if rng.random() < 0.3 else TEXTS[:2]

    def maybe_invalidate(value: Any) -> Any:
        return rng.choice(INVALID_VALUES) if rng.random() < invalid_rate else value

    def make_streams() -> Any:
        shapes = ([maybe_invalidate(rng.randrange(60)), 4] for _ in range(2))
        return maybe_invalidate(
            [{"shape": maybe_invalidate(s), "text": rng.choice(texts)} for s in shapes]
        )

    utts = {
        f"u{number}": maybe_invalidate(
            {
                "input": make_streams(),
                "output": make_streams(),
                "category": maybe_invalidate("read"),
            }
        )
        for number in range(rng.randrange(16))
    }
    members = [("utts", utts), *rng.sample([("a", {"utts": {}}), ("b", 1)], rng.randrange(3))]
    rng.shuffle(members)
    text = json.dumps(dict(members), indent=rng.choice([None, 1]), ensure_ascii=rng.random() < 0.5)
    return text.encode(rng.choice(["utf-8"] * 8 + ["utf-8-sig", "utf-16"]), "surrogatepass")


def mutate_document(content: bytes, rng: random.Random) -> bytes:
    for _ in range(rng.choice([0, 1, 1, 2, 5])):
        start = rng.randrange(len(content) + 1)
        if rng.random() < 0.5:
            start = content.find(rng.choice(b"{},[ "), start) + 1
        other = rng.randrange(len(content) + 1)
        insert = rng.choice([b"", *rng.sample(FRAGMENTS, 3), content[other : other + 200]])
        content = content[:start] + insert + content[start + rng.choice([0, 0, 1, 3, 150]) :]
    return content


def describe_batches(data: Any, options: dict[str, Any]) -> str:
    try:
        return repr(list(make_batchset(data, **options)))
    except ValueError as error:
        return str(error)


def check_manifest(path: Path, rng: random.Random) -> None:
    try:
        expected = json.loads(path.read_bytes())["utts"]
    except (KeyError, RecursionError, TypeError, ValueError):
        expected = None
    try:
        manifest = load_manifest(path)
        items = list(manifest.items())
    except ValueError as error:
        assert not isinstance(expected, dict), f"rejected a file that json reads: {error}"
        assert str(path) in str(error), f"the message does not name the file: {error}"
        return
    if expected is None:
        # `json` rejects an integer above Python's digit limit, even outside the entries.
        assert b"9" * 4300 in path.read_bytes(), "read a file that json rejects"
        return
    assert repr(items) == repr(list(expected.items())), "the entries differ from json's"
    assert all(uttid in manifest for uttid in expected), "an id cannot be looked up"
    options = rng.choice(COUNTS)
    assert describe_batches(manifest, options) == describe_batches(expected, options), (
        f"batches differ: {options}"
    )

    path.write_bytes(mutate_document(path.read_bytes(), rng))
    for uttid, entry in items:
        try:
            assert repr(manifest[uttid]) == repr(entry), "a rewrite changed an entry"
        except ValueError as error:
            assert "has changed" in str(error), f"a rewrite gave an unclear error: {error}"


def run_check(directory: Path, seed: int) -> None:
    path = directory / "data.json"
    deadline = time.monotonic() + TIME_LIMIT_SECONDS
    for case in range(CASE_COUNT):
        rng = random.Random(f"{seed} {case}")
        content = mutate_document(make_document(rng), rng)
        path.write_bytes(content)
        # Small blocks move the block boundaries to every offset.
        block_bytes = mock.patch.object(manifest_scan, "BLOCK_BYTES", rng.randrange(32, 3000))
        try:
            with block_bytes, warnings.catch_warnings(action="ignore", category=UserWarning):
                check_manifest(path, rng)
        except Exception as error:
            raise AssertionError(
                f"seed {seed}, case {case}: {error!r}: {content!r:.3000}"
            ) from error
        if time.monotonic() > deadline:
            return
