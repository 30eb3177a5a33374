"""`make_batchset` gives ESPnet's batches, in the same order, wherever those are valid."""

import inspect
import math
import random

import pytest
from hypothesis import assume, given, reject, settings
from hypothesis import strategies as st

from chainer_compat import batching
from chainer_compat.batching import make_batchset
from tests.batching.corpora import (
    call_seeded,
    compute_padded_frames,
    compute_padded_size,
    draw_corpus,
    list_ids,
    write_manifest,
)
from tests.originals import load_espnet_module

pytestmark = pytest.mark.filterwarnings("ignore:.*(batch.es. exceed|are dropped as in ESPnet)")

espnet = load_espnet_module("utils.training.batchfy")
HELPERS = ["batchfy_by_seq", "batchfy_by_bin", "batchfy_by_frame", "batchfy_shuffle"]

ROLES = st.sampled_from([{}, {"swap_io": True}])
ALL_ROLES = ROLES | st.sampled_from([{"mt": True, "iaxis": 1}, {"iaxis": 1}, {"oaxis": -1}])
MAX_LENGTH = st.sampled_from([math.inf, 2.5, 4, 11])
SEQ = st.fixed_dictionaries(
    {"batch_size": st.integers(1, 9), "max_length_in": MAX_LENGTH, "max_length_out": MAX_LENGTH}
)
BIN = st.fixed_dictionaries({"batch_bins": st.integers(1, 600)})
FRAME = st.fixed_dictionaries(
    {
        "batch_frames_in": st.integers(30, 120) | st.just(0),
        "batch_frames_out": st.integers(30, 120) | st.just(0),
        "batch_frames_inout": st.integers(60, 200) | st.just(0),
    }
).filter(lambda caps: any(caps.values()))


@st.composite
def draw_case(draw, counts, roles=ALL_ROLES):
    min_size = draw(st.sampled_from([1, 1, 2, 3, 4]))
    options = {
        "min_batch_size": min_size,
        "shortest_first": draw(st.booleans()),
        "batch_sort_key": draw(st.sampled_from(["input", "output"])),
        **draw(counts),
        **draw(roles),
    }
    return draw(draw_corpus(min_size)), options


def make_complete_espnet_batches(data, options):
    try:
        batches = espnet.make_batchset(data, **options)
    except (IndexError, ValueError):  # ESPnet raises once it has dropped every batch.
        batches = []
    assume(sum(map(len, batches)) == len(data))
    return batches


def is_within_caps(batch, options):
    source, target = ("output", "input") if options.get("swap_io") else ("input", "output")
    frames_in, frames_out = (
        compute_padded_frames(batch, source),
        compute_padded_frames(batch, target),
    )
    sizes = {
        "batch_bins": compute_padded_size(batch, source) + compute_padded_size(batch, target),
        "batch_frames_in": frames_in,
        "batch_frames_out": frames_out,
        "batch_frames_inout": frames_in + frames_out,
    }
    return all(size <= (options.get(name) or math.inf) for name, size in sizes.items())


@pytest.mark.parametrize("name", ["make_batchset", *HELPERS])
def test_positional_parameters_match_espnet(name):
    def list_positional_parameters(function):
        parameters = inspect.signature(function).parameters.values()
        return [(p.name, p.default) for p in parameters if p.kind is not p.KEYWORD_ONLY]

    assert list_positional_parameters(getattr(batching, name)) == list_positional_parameters(
        getattr(espnet, name)
    )


def test_choice_constants_match_espnet():
    assert batching.BATCH_COUNT_CHOICES == espnet.BATCH_COUNT_CHOICES
    assert batching.BATCH_SORT_KEY_CHOICES == espnet.BATCH_SORT_KEY_CHOICES


@settings(max_examples=200)
@given(draw_case(SEQ), st.integers(-1, 3))
def test_sequence_count_matches_espnet_with_same_random_draws(case, num_batches):
    data, options = case
    options["num_batches"] = num_batches
    assert call_seeded(make_batchset, data, **options) == call_seeded(
        espnet.make_batchset, data, **options
    )


@settings(max_examples=300)
@given(draw_case(BIN | FRAME))
def test_legacy_budget_matches_espnet(case):
    data, options = case
    try:
        expected = espnet.make_batchset(data, **options)
    except (IndexError, ValueError):  # ESPnet raises once it has dropped every batch.
        reject()
    assert make_batchset(data, **options, legacy_budget=True) == expected


def test_legacy_budget_warns_of_dropped_utterances():
    data = {
        f"u{index}": {"input": [{"shape": [length, 1]}], "output": [{"shape": [1, 1]}]}
        for index, length in enumerate([90, 80, 20, 20, 20])
    }
    with pytest.warns(UserWarning, match=r"2 utterance\(s\), such as 'u0', are dropped"):
        batches = make_batchset(data, batch_frames_in=100, min_batch_size=2, legacy_budget=True)
    assert list_ids(batches) == [["u2", "u3", "u4"]]


@settings(max_examples=200)
@given(draw_case(FRAME, ROLES))
def test_frame_count_matches_espnet_when_no_utterance_is_dropped(case):
    data, options = case
    assert make_batchset(data, **options) == make_complete_espnet_batches(data, options)


@given(draw_case(BIN, ROLES))
def test_bin_count_matches_espnet_when_within_cap(case):
    data, options = case
    expected = espnet.make_batchset(data, **options | {"min_batch_size": 1})
    options["min_batch_size"] = 1
    assume(all(len(batch) == 1 or is_within_caps(batch, options) for batch in expected))
    assert make_batchset(data, **options) == expected


@settings(max_examples=200)
@given(draw_case(BIN | FRAME, ROLES))
def test_budgets_keep_all_utterances_and_exceed_caps_only_for_min_batch_size(case):
    data, options = case
    min_size = options["min_batch_size"]
    batches = make_batchset(data, **options)
    assert sorted(uttid for batch in list_ids(batches) for uttid in batch) == sorted(data)
    for batch in batches:
        assert len(batch) >= min_size
        assert is_within_caps(batch, options) or len(batch) < 2 * min_size
        assert len({info.get("category") for _, info in batch}) == 1


@given(
    draw_corpus(min_size=3), st.integers(3, 7), st.integers(1, 3), st.booleans(), st.integers(0, 3)
)
def test_shuffle_matches_espnet_when_random_sample_accepts_dict_items(
    data, size, min_size, shortest_first, num_batches
):
    options = {
        "min_batch_size": min_size,
        "shortest_first": shortest_first,
        "num_batches": num_batches,
    }
    actual = call_seeded(make_batchset, data, size, batch_sort_key="shuffle", **options)
    helper_result = call_seeded(batching.batchfy_shuffle, data, size, **options)
    with pytest.MonkeyPatch.context() as patch:
        sample = random.sample
        patch.setattr(random, "sample", lambda items, count: sample(tuple(items), count))
        assert actual == call_seeded(
            espnet.make_batchset, data, size, batch_sort_key="shuffle", **options
        )
        assert helper_result == call_seeded(espnet.batchfy_shuffle, data, size, **options)


@given(draw_corpus(min_size=3), st.integers(1, 3), st.booleans(), st.integers(0, 2))
def test_batchfy_functions_match_espnet_on_unsorted_items(
    data, min_size, shortest_first, num_batches
):
    items = list(data.items())
    shared = {"min_batch_size": min_size, "shortest_first": shortest_first}
    swapped = {"ikey": "output", "okey": "input", "num_batches": num_batches}
    for name, args, kwargs, extra_kwargs in [
        ("batchfy_by_seq", (5, 12, 9), {"iaxis": 1, "oaxis": -1}, {}),
        ("batchfy_by_bin", (300,), swapped, {"legacy_budget": True}),
        ("batchfy_by_frame", (90, 100, 190), swapped, {}),
    ]:
        expected = call_seeded(getattr(espnet, name), items, *args, **shared, **kwargs)
        assert (
            call_seeded(getattr(batching, name), items, *args, **shared, **kwargs, **extra_kwargs)
            == expected
        )


@given(draw_case(SEQ | BIN | FRAME), st.booleans())
def test_manifest_gives_same_batches_as_dict(tmp_path_factory, case, legacy_budget):
    data, options = case
    options["legacy_budget"] = legacy_budget
    manifest = write_manifest(data, tmp_path_factory.getbasetemp())
    assert call_seeded(make_batchset, manifest, **options) == call_seeded(
        make_batchset, data, **options
    )
