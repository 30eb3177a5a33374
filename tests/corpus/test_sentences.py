"""The flat token array, against lists that are built one sentence at a time."""

import zlib

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from chainer_compat.corpus import sentence_cache, sentences, tokenizer
from chainer_compat.corpus.sentences import SentenceBatch, Sentences

SEEDED = settings(max_examples=150, derandomize=True, deadline=None, database=None)
# Tokens are built from few pieces, so that many share a prefix of 8, 12 or 16 bytes.
TOKENS = st.lists(st.sampled_from(["a", "b", "abcd", "abcdabcd", "▁", "é", "\0", "\x1b", "😀"]))
TOKENS = TOKENS.map(lambda pieces: "".join(pieces[:5]))
SEPARATORS = st.sampled_from(
    [*" \n\r\t\v\f\x1c\x1f\x85\xa0\u2028\u3000\ufeff", "\r\n", "  ", "\n\n"]
)
IDS = st.integers(0, 255) | st.sampled_from([-1, 256, 65535, 65536, 2**31 - 1])


def create_sentences(lists):
    return Sentences((np.array(ids, np.int32), np.array([len(ids)])) for ids in lists)


def to_lists(arrays):
    assert all(array.dtype == np.int32 for array in arrays)
    return [array.tolist() for array in arrays]


def read_lists(path, token_ids):
    with open(path, encoding="utf-8") as lines:
        return [[token_ids.get(token, 1) for token in line.split()] for line in lines]


@SEEDED
@given(st.lists(st.tuples(TOKENS, SEPARATORS, st.booleans())), TOKENS, st.integers(1, 200))
def test_read_sentences_equals_split_for_any_text(tmp_path_factory, items, last, chunk_size):
    path = tmp_path_factory.getbasetemp() / "any_text"
    path.write_bytes(("".join(token + separator for token, separator, _ in items) + last).encode())
    token_ids = {"<unk>": 1} | {item[0]: index + 2 for index, item in enumerate(items) if item[2]}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tokenizer, "_CHUNK_BYTES", chunk_size)
        assert to_lists(tokenizer.read_sentences(path, token_ids)) == read_lists(path, token_ids)


def test_read_sentences_equals_split_for_large_vocabulary(tmp_path):
    rng = np.random.default_rng(0)
    words = [rng.bytes(size).hex() for size in rng.integers(2, 12, 75_000)]
    token_ids = {"<unk>": 1} | {word: index + 2 for index, word in enumerate(words[:70_000])}
    lines = [" ".join(words[start : start + 5]) for start in range(0, len(words), 5)]
    (path := tmp_path / "text").write_text("\n".join(lines))
    result, expected = tokenizer.read_sentences(path, token_ids), read_lists(path, token_ids)
    assert to_lists(result) == expected
    assert result.count_id(1) == sum(ids.count(1) for ids in expected) > 4000
    assert result.compute_checksums().tolist() == [zlib.crc32(np.int32(ids)) for ids in expected]


def test_read_sentences_splits_dictionary_token_at_every_space(tmp_path):
    tokens = [f"a{space}a" for space in filter(str.isspace, map(chr, range(0x10000)))]
    token_ids = {"<unk>": 1, "a": 2} | dict.fromkeys(tokens, 3)
    for token in tokens:
        (path := tmp_path / "text").write_bytes(token.encode())
        assert np.concatenate(tokenizer.read_sentences(path, token_ids)).tolist() == [2, 2]


def test_read_sentences_rejects_invalid_utf8(tmp_path):
    (tmp_path / "text").write_bytes(b"a \xff\n")
    with pytest.raises(UnicodeDecodeError):
        tokenizer.read_sentences(tmp_path / "text", {"<unk>": 1})


@SEEDED
@given(st.lists(st.lists(IDS, max_size=5), min_size=1), st.data())
def test_pad_pairs_equals_padding_of_each_pair(lists, data):
    indices = data.draw(st.lists(st.integers(0, len(lists) - 1), min_size=1))
    batch = SentenceBatch(create_sentences(lists), np.array(indices), 7, 8)
    selected = [lists[index] for index in indices]
    width = max(map(len, selected))
    assert [(x.tolist(), t.tolist()) for x, t in batch[:]] == [([7, *s], [*s, 8]) for s in selected]
    inputs, targets = batch.pad_pairs(0, -100)
    assert inputs.tolist() == [[7, *ids] + [0] * (width - len(ids)) for ids in selected]
    assert targets.tolist() == [[*ids, 8] + [-100] * (width - len(ids)) for ids in selected]


@pytest.mark.parametrize(
    "lists", [[], [[]], [[1]], [[1, 2], [3, 4], [5, 6]], [[1], [], [], [], [70_000, 2], [3]]]
)
def test_cache_keeps_sentences_and_counts(tmp_path, monkeypatch, lists):
    for module in (sentences, sentence_cache):
        monkeypatch.setattr(module, "CHUNK_SENTENCES", 2)
    sentence_cache.write_cache(path := str(tmp_path / "text.h5"), (create_sentences(lists), 5, 3))
    with h5py.File(path) as file:
        assert to_lists(file["data"][:]) == lists
    result, *counts = sentence_cache.read_cache(path)
    assert (to_lists(result), counts) == (lists, [5, 3])


def test_write_cache_leaves_no_file_when_interrupted(tmp_path, monkeypatch):
    def raise_exit(*args, **kwargs):
        raise SystemExit

    monkeypatch.setattr(h5py.Dataset, "write_direct", raise_exit)
    with pytest.raises(SystemExit):
        sentence_cache.write_cache(str(tmp_path / "text.h5"), (create_sentences([[1]]), 1, 0))
    assert not list(tmp_path.iterdir())
