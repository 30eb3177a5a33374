"""`make_batchset` on inputs that ESPnet rejects or batches incorrectly."""

import math
import warnings
from types import MappingProxyType

import numpy as np
import pytest

from chainer_compat.batching import batchfy_by_bin, make_batchset
from tests.batching.corpora import list_ids, make_corpus, make_entry, write_manifest

pytestmark = pytest.mark.filterwarnings("error")

COUNTS = [{"batch_size": 2}, {"batch_bins": 10_000}, {"batch_frames_inout": 300}]


@pytest.fixture(params=["dict", "manifest"])
def make_batch_ids(request, tmp_path):
    def make_ids(data, **options):
        source = data if request.param == "dict" else write_manifest(data, tmp_path)
        return list_ids(make_batchset(source, **options))

    return make_ids


def test_dict_gives_lists_of_original_entries():
    data = make_corpus([3, 5, 4])
    batches = make_batchset(data, 2)
    assert batches == [[("u1", data["u1"]), ("u2", data["u2"])], [("u0", data["u0"])]]
    assert type(batches) is type(batches[0]) is list
    assert batches[0][0][1] is data["u1"]
    assert make_batchset(MappingProxyType(data), 2) == batches


@pytest.mark.parametrize("count", [*COUNTS, {"batch_size": 2, "batch_sort_key": "shuffle"}])
def test_empty_corpus_gives_no_batches(make_batch_ids, count):
    assert make_batch_ids({}, **count) == []


def test_longest_utterance_is_kept_when_first_batch_is_undersized(make_batch_ids):
    with pytest.warns(UserWarning, match="batch_frames_in .10.*'u0'.*min_batch_size=2"):
        batches = make_batch_ids(make_corpus([10, 2, 2, 2]), batch_frames_in=10, min_batch_size=2)
    assert batches == [["u0", "u1"], ["u2", "u3"]]


def test_bins_cap_the_padded_batch(make_batch_ids):
    data = make_corpus([10, 1, 1, 1, 1, 1, 1], tokens=0)
    assert [len(batch) for batch in make_batch_ids(data, batch_bins=12)] == [1, 6]
    assert [len(batch) for batch in make_batch_ids(data, batch_bins=12, legacy_budget=True)] == [7]


def test_bins_count_a_third_dimension(make_batch_ids):
    data = {f"u{i}": {"input": [{"shape": [5, 2, 10]}]} for i in range(4)}
    assert [len(batch) for batch in make_batch_ids(data, batch_bins=200)] == [2, 2]
    assert [len(batch) for batch in make_batch_ids(data, batch_bins=200, legacy_budget=True)] == [4]


@pytest.mark.parametrize("cap", [{"batch_bins": 22}, {"batch_frames_in": 20}])
def test_translation_budgets_count_the_source(make_batch_ids, cap):
    pair = {"input": [], "output": [{"shape": [1, 1]}, {"shape": [10, 1]}]}
    data = dict.fromkeys("abcd", pair)
    assert make_batch_ids(data, mt=True, iaxis=1, **cap) == [["a", "b"], ["c", "d"]]
    assert make_batch_ids(data, mt=True, iaxis=1, legacy_budget=True, **cap) == [list("abcd")]


def test_budgets_can_count_the_longest_target(make_batch_ids):
    data = dict.fromkeys("abc", make_entry(1) | {"output": [{"shape": [1, 9]}, {"shape": [5, 9]}]})
    assert make_batch_ids(data, oaxis=-1, batch_frames_out=10) == [["a", "b"], ["c"]]


@pytest.mark.parametrize("legacy_budget", [False, True])
def test_oversized_utterances_give_one_warning_at_the_caller(legacy_budget):
    data = make_corpus([50, 2, 2]) | {"other": make_entry(60, category="b")}
    with pytest.warns(UserWarning, match="2 batch.*batch_bins .10.*61.*'other'") as caught:
        batches = make_batchset(data, batch_bins=10, legacy_budget=legacy_budget)
    assert list_ids(batches) == [["u0"], ["u1", "u2"], ["other"]]
    assert [warning.filename for warning in caught] == [__file__]


def test_batchfy_warning_points_at_caller():
    with pytest.warns(UserWarning) as caught:
        batchfy_by_bin(list(make_corpus([50]).items()), 10)
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize("cap", ["batch_frames_in", "batch_frames_out", "batch_frames_inout"])
def test_frame_cap_error_names_oversized_utterance(make_batch_ids, cap):
    with pytest.raises(ValueError, match=f"'long' has .*{cap} .10."):
        make_batch_ids(make_corpus([2, 3]) | {"long": make_entry(11, 11)}, **{cap: 10})


def test_rebalancing_takes_linear_time_with_many_undersized_batches():
    data = make_corpus([1] * 10 + [10] * 100_001, tokens=0)
    with warnings.catch_warnings(action="ignore"):
        batches = make_batchset(data, batch_frames_in=10, min_batch_size=2, shortest_first=True)
    assert sorted(map(len, batches)) == [2] * 50_004 + [3]


def test_shuffle_needs_no_shapes_and_keeps_min_batch_size(make_batch_ids):
    batches = make_batch_ids(
        {name: {} for name in "abcdef"}, batch_size=1, min_batch_size=2, batch_sort_key="shuffle"
    )
    assert sorted(uttid for batch in batches for uttid in batch) == list("abcdef")
    assert [len(batch) for batch in batches] == [2, 2, 2]


def test_batch_size_is_one_when_it_rounds_to_zero(make_batch_ids):
    batches = make_batch_ids(make_corpus([9, 8]), batch_size=1, max_length_in=2, min_batch_size=0)
    assert batches == [["u0"], ["u1"]]


SHAPE_FORMATS = [
    lambda frames: [str(frames), "80"],
    lambda frames: f"{frames},80",
    lambda frames: f" {frames}, 80",
    lambda frames: [float(frames), 80.0],
    lambda frames: [frames, "80"],
]


@pytest.mark.parametrize("count", COUNTS)
@pytest.mark.parametrize("format_shape", SHAPE_FORMATS)
def test_shape_formats_give_same_batches(make_batch_ids, format_shape, count):
    lengths = [9, 100, 20, 31, 120]
    formatted = {
        f"u{i}": make_entry(0) | {"input": [{"shape": format_shape(n)}]}
        for i, n in enumerate(lengths)
    }
    assert make_batch_ids(formatted, **count) == make_batch_ids(
        make_corpus(lengths, width=80), **count
    )


@pytest.mark.parametrize("format_shape", [tuple, np.array])
def test_shapes_may_be_tuples_or_arrays(format_shape):
    data = {f"u{n}": {"input": [{"shape": format_shape([n, 2])}]} for n in (3, 10, 4)}
    assert list_ids(make_batchset(data, batch_bins=20)) == [["u10"], ["u4", "u3"]]


@pytest.mark.parametrize("count", [*COUNTS[::2], {"batch_bins": 250}])
@pytest.mark.parametrize("output", [{}, {"output": []}, {"output": None}])
def test_entries_may_have_one_dimension_and_no_output(make_batch_ids, output, count):
    data = {f"u{n}": {"input": [{"shape": [n]}], **output} for n in (100, 120, 110)}
    assert make_batch_ids(data, **count) == [["u120", "u110"], ["u100"]]


INVALID_SHAPES = [
    None,
    7,
    [],
    "",
    "a,b",
    [-1, 80],
    [None],
    [math.nan],
    [math.inf],
    [10**30],
    [[1]],
    {},
]
INVALID_ENTRIES = [
    None,
    "text",
    [],
    {},
    {"input": []},
    {"input": [{}]},
    {"input": {"shape": [1, 1]}},
    make_entry(1) | {"output": [{"tokenid": "1"}]},
    make_entry(1) | {"output": [{"shape": ["x", 1]}]},
    make_entry(1, category=["a"]),
    *(make_entry(1) | {"input": [{"shape": shape}]} for shape in INVALID_SHAPES),
]


@pytest.mark.parametrize("count", COUNTS)
def test_invalid_entry_error_names_utterance(make_batch_ids, count):
    for invalid_entry in INVALID_ENTRIES:
        with pytest.raises(ValueError, match="utterance 'bad'"):
            make_batch_ids(make_corpus([5, 6]) | {"bad": invalid_entry}, **count)


@pytest.mark.parametrize("shape", [[1, -80], [1, "x"], [10**9, 10**9, "8"], [2] * 2000])
def test_bins_check_every_dimension(make_batch_ids, shape):
    with pytest.raises(ValueError, match="utterance 'bad' has the shape"):
        make_batch_ids({"bad": {"input": [{"shape": shape}]}}, batch_bins=100)


@pytest.mark.parametrize("count", COUNTS)
def test_undersized_category_error_names_category(make_batch_ids, count):
    data = make_corpus([5, 6]) | {"alone": make_entry(4, category="rare")}
    with pytest.raises(ValueError, match=r"category 'rare' has 1 .*'alone'.*min_batch_size .2."):
        make_batch_ids(data, min_batch_size=2, **count)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "cannot infer count"),
        ({"count": "tokens"}, "count must be one of"),
        ({"batch_size": 2, "batch_sort_key": "id"}, "batch_sort_key must be one of"),
        ({"batch_bins": 9, "batch_sort_key": "shuffle"}, "needs the count 'seq'"),
        ({"count": "seq"}, "batch_size must be positive"),
        ({"count": "seq", "batch_sort_key": "shuffle"}, "batch_size must be positive"),
        ({"batch_bins": -1}, "batch_bins must be positive"),
        ({"count": "frame"}, "must be positive"),
        ({"batch_frames_in": 9, "batch_frames_out": -1}, "none negative"),
        ({"batch_size": 2, "max_length_in": 0}, "must not be 0"),
        ({"batch_size": 2, "mt": True}, "iaxis=1"),
        ({"batch_size": 2, "iaxis": 1}, r"'u0' has no input\[1\]"),
    ],
)
def test_invalid_argument_raises_value_error(make_batch_ids, options, message):
    with pytest.raises(ValueError, match=message):
        make_batch_ids(make_corpus([1, 2]), **options)


def test_path_as_data_suggests_load_manifest():
    with pytest.raises(ValueError, match=r"load_manifest\('data.json'\)"):
        make_batchset("data.json", 2)


def test_nan_max_length_raises_value_error():
    with pytest.raises(ValueError, match="max_length_in"):
        make_batchset(make_corpus([3, 2]), 2, float("nan"))
