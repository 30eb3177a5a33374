import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from chainer_compat.samplers import DynamicItemDataset
from tests.samplers.originals import load_speechbrain

DATA = {"b": {"text": "x yy", "n": 2}, "a": {"text": "z", "n": 5}}


def make_text_items(calls):
    def tokenize_text(text):
        calls.append("words")
        yield text.split()
        calls.append("ends")
        yield text[0], text[-1]
        calls.append("upper")
        yield text.upper()

    def log_calls(name, func):
        return lambda *values: calls.append(name) or func(*values)

    return [
        {"func": tokenize_text, "takes": "text", "provides": ["words", ["first", "last"], "upper"]},
        {"func": log_calls("count", len), "takes": ["words"], "provides": "count"},
        {"func": log_calls("divmod", divmod), "takes": ["n", "count"], "provides": ["q", "r"]},
        {"func": log_calls("tag", "{}-{}".format), "takes": ["id", "r"], "provides": ["tag"]},
    ]


KEYS = st.sampled_from(["id", "n", "words", "first", "last", "upper", "count", "q", "r", "tag"])


@given(st.permutations(range(4)), st.lists(KEYS) | st.dictionaries(st.text(max_size=2), KEYS))
def test_outputs_and_calls_match_speechbrain_in_any_declaration_order(order, keys):
    actual_calls, original_calls = [], []
    actual = DynamicItemDataset(DATA, [make_text_items(actual_calls)[i] for i in order], keys)
    original = load_speechbrain().DynamicItemDataset(DATA, make_text_items(original_calls), keys)
    assert [list(item.items()) for item in actual] == [list(item.items()) for item in original]
    assert sorted(actual_calls) == sorted(original_calls)
    assert len(actual) == 2


def echo_and_split(text):
    yield text + "!"
    yield text.split()


@pytest.mark.parametrize("cls", [DynamicItemDataset, load_speechbrain().DynamicItemDataset])
def test_field_overrides_item_and_item_redefines_earlier_key(cls):
    dataset = cls(DATA, output_keys=["text", "words"])
    dataset.add_dynamic_item(echo_and_split, "text", ["text", "words"])
    dataset.add_dynamic_item(lambda words: words[::-1], "words", "words")
    assert dataset[0] == {"text": "x yy", "words": ["yy", "x"]}


def test_items_and_outputs_may_change_after_reading_and_survive_pickling():
    dataset = DynamicItemDataset(DATA)
    assert dataset[0] == {}
    dataset.set_output_keys({"name": "id", "tokens": "words"})
    dataset.add_dynamic_item(echo_and_split, "text", ["echo", "words"])
    assert dataset[-1] == pickle.loads(pickle.dumps(dataset))[1] == {"name": "a", "tokens": ["z"]}


def test_error_names_entry_and_does_not_affect_later_reads():
    def yield_second_word(text):
        yield text
        yield text.split()[1]

    dataset = DynamicItemDataset(DATA, output_keys=["second"])
    dataset.add_dynamic_item(yield_second_word, "text", ["same", "second"])
    with pytest.raises(IndexError, match="entry 'a'"):
        list(dataset)
    assert dataset[0] == {"second": "yy"}


def test_empty_data_gives_no_items():
    assert list(DynamicItemDataset({}, output_keys=["id"])) == []


@pytest.mark.parametrize(
    ("items", "message"),
    [
        ([], "'x' is neither"),
        ([(len, "y", "x")], "'y' is neither"),
        ([(len, "y", "x"), (len, "x", "y")], r"\['x', 'y'\] depend on themselves"),
        ([(echo_and_split, "y", ["x", "y"])], r"\['y'\] depend on themselves"),
        ([(echo_and_split, "text", ["v", "w", "x"])], r"ended before it yielded \['x'\]"),
        ([(list, "text", ["x", "y"])], "gave 4 values"),
        ([("len", "text", "x")], "^func "),
        ([(len, 3, "x")], "^takes "),
        ([(len, "text", None)], "^provides "),
    ],
)
def test_invalid_pipeline_error_names_keys(items, message):
    dicts = [dict(zip(("func", "takes", "provides"), item, strict=True)) for item in items]
    with pytest.raises(ValueError, match=message):
        DynamicItemDataset(DATA, dicts, ["x"])[0]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("data", [{"n": 1}]),
        ("data", {"a": "a.wav"}),
        ("data", {"a": {}, "b": {"id": 1}}),
        ("dynamic_items", [len]),
        ("output_keys", "text"),
    ],
)
def test_invalid_argument_error_names_argument(name, value):
    with pytest.raises(ValueError, match=f"^{name}"):
        DynamicItemDataset(**{"data": DATA, name: value})
