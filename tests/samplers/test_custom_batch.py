import random
import sys
from itertools import chain
from types import SimpleNamespace

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from chainer_compat import ChainerDataLoader
from chainer_compat.samplers import CustomBatchSampler, SaveableDataLoader

ROWS = st.lists(
    st.tuples(
        st.sampled_from([0, 800, 801, 1600, 1601]) | st.integers(0, 2000),
        st.sampled_from([80, 81, 100, 101]) | st.integers(0, 120),
    ),
    max_size=40,
)
SIZES = st.one_of(
    st.tuples(st.integers(1, 20), st.just("seq")),
    st.tuples(st.integers(2000, 6000), st.just("frame")),
    st.tuples(st.integers(120, 400), st.just("token")),
)
TEN_ROWS = {"xlen": [10] * 10, "ylen": [2] * 10}


def to_table(rows):
    return {"xlen": [x for x, _ in rows], "ylen": [y for _, y in rows]}


def cut_row_by_row(rows, budget, size_type, dynamic, replicas):
    """A reference implementation of neural_sp's size rules, merging an undersized last batch."""
    batches, start = [], 0
    while start < len(rows):
        xlen, ylen = rows[start]
        if size_type != "seq":
            rest = [row[size_type == "token"] for row in rows[start:]]
            size = max(n for n in range(len(rest) + 1) if sum(rest[:n]) <= budget)
        elif not dynamic or xlen <= 800:
            size = budget
        else:
            size = budget // (2 if xlen <= 1600 or 80 < ylen <= 100 else 8)
        size = max(size - size % replicas, replicas)
        batch = list(range(len(rows))[start : start + size])
        if len(batch) < replicas and batches:
            batches[-1] += batch
        else:
            batches.append(batch)
        start += size
    return batches


def make_conversations(*sizes):
    return {
        "n_utt_in_session": [size for size in sizes for _ in range(size)],
        "n_prev_utt": [turn for size in sizes for turn in range(size)],
    }


def list_shards(sampler, replicas):
    return [list(sampler.for_rank(replicas, rank)) for rank in range(replicas)]


@given(ROWS, SIZES, st.booleans(), st.booleans(), st.integers(1, 4), st.integers(0, 9))
def test_shards_match_reference_implementation(rows, size, dynamic, shuffle, replicas, epoch):
    expected = cut_row_by_row(rows, size[0] * replicas, size[1], dynamic, replicas)
    if shuffle:
        generator = random.Random(7 + epoch)
        generator.shuffle(expected)
        expected = [generator.sample(batch, len(batch)) for batch in expected]
    sampler = CustomBatchSampler(
        to_table(rows), False, *size, dynamic, shuffle, False, seed=7, resume_epoch=epoch
    )
    for rank, shard in enumerate(list_shards(sampler, replicas)):
        assert len(shard) == len(expected) == len(sampler.for_rank(replicas, rank))
        assert all(shard)
        if len(rows) >= replicas:
            assert shard == [batch[rank::replicas] for batch in expected]


def test_undersized_last_batch_is_merged_into_previous():
    sampler = CustomBatchSampler({"xlen": [1] * 7}, batch_size=1)
    assert list_shards(sampler, 3) == [[[0], [3, 6]], [[1], [4]], [[2], [5]]]


def test_extra_ranks_repeat_row_when_table_is_small():
    assert list_shards(CustomBatchSampler({"xlen": [1, 1]}), 3) == [[[0]], [[1]], [[0]]]


@pytest.mark.parametrize("labels", [[30, 10, 20], ["c", "a", "b"]])
def test_batches_hold_data_frame_labels_in_table_order(labels):
    dataset = SimpleNamespace(df=pd.DataFrame({"xlen": [1, 2, 3]}, index=labels))
    for source in (dataset, dataset.df):
        assert list(CustomBatchSampler(source, False, 3, "frame")) == [labels[:2], labels[2:]]


@pytest.mark.parametrize("table", [{}, {"xlen": []}, pd.DataFrame(columns=["xlen", "ylen"])])
@pytest.mark.parametrize(
    "options",
    [
        {"dynamic_batching": True},
        {"batch_size_type": "token"},
        {"sort_stop_epoch": 0},
        {"discourse_aware": True},
        {"longform_max_n_frames": 5},
    ],
)
def test_empty_table_gives_no_batches(table, options):
    sampler = CustomBatchSampler(table, **options)
    assert (list(sampler), len(sampler)) == ([], 0)
    with pytest.raises(ValueError, match="empty"):
        sampler.sample_index()


@pytest.mark.parametrize("size", [sys.maxsize, 10**30])
@pytest.mark.parametrize("size_type", ["seq", "frame"])
def test_huge_batch_size_gives_one_batch(size, size_type):
    sampler = CustomBatchSampler(TEN_ROWS, False, size, size_type, dynamic_batching=True)
    assert list(sampler) == [list(range(10))]
    assert list_shards(sampler, 5)[1] == [[1, 6]]


def test_unused_columns_are_not_validated():
    table = {"token_id": [[1], [2, 3]], "ylen": [1, 2]}
    assert list(CustomBatchSampler(table, False, 3, "token")) == [[0, 1]]


class TestSortStopEpoch:
    def test_rows_are_reshuffled_each_epoch_and_sized_by_their_lengths(self):
        df = pd.DataFrame({"xlen": range(1, 61)}, index=range(500, 440, -1))
        sampler = CustomBatchSampler(df, False, 100, "frame", sort_stop_epoch=2)
        groupings = []
        for epoch in (0, 1, 2, 3, 2, 0):
            sampler.set_epoch(epoch)
            batches = list(sampler)
            assert len(sampler) == len(batches)
            assert sorted(chain(*batches)) == sorted(df.index)
            assert max(df.xlen[batch].sum() for batch in batches) <= 100
            groupings.append(sorted(map(sorted, batches)))
        assert [groupings.index(grouping) for grouping in groupings] == [0, 0, 2, 3, 2, 0]

    def test_resume_epoch_counts_towards_sort_stop_epoch(self):
        uninterrupted = CustomBatchSampler(TEN_ROWS, batch_size=3, sort_stop_epoch=2)
        uninterrupted.reset(epoch=4)
        resumed = CustomBatchSampler(TEN_ROWS, batch_size=3, sort_stop_epoch=2, resume_epoch=4)
        assert (
            list(resumed) == list(uninterrupted) != list(CustomBatchSampler(TEN_ROWS, batch_size=3))
        )


class TestDiscourse:
    def test_conversations_of_equal_length_share_batches(self):
        sampler = CustomBatchSampler(
            make_conversations(3, 2, 2, 2), batch_size=2, discourse_aware=True
        )
        assert list(sampler) == [[3, 5], [4, 6], [7], [8], [0], [1], [2]]

    def test_labels_order_turns_and_table_orders_conversations(self):
        df = pd.DataFrame(make_conversations(2, 2), index=[10, 11, 20, 21]).iloc[[3, 2, 0, 1]]
        sampler = CustomBatchSampler(df, batch_size=2, discourse_aware=True)
        assert list(sampler) == [[20, 10], [21, 11]]

    def test_utterances_may_have_equal_start_times(self):
        table = make_conversations(4) | {"n_prev_utt": [0, 1, 1, 3]}
        assert list(CustomBatchSampler(table, discourse_aware=True)) == [[0], [1], [2], [3]]

    @given(st.lists(st.integers(1, 4), max_size=12), st.integers(1, 3), st.integers(1, 4))
    def test_conversation_keeps_its_rank_and_batch_index(self, sizes, batch_size, replicas):
        table = make_conversations(*sizes)
        sampler = CustomBatchSampler(table, batch_size=batch_size, discourse_aware=True)
        shards = list_shards(sampler, replicas)
        assert len({len(shard) for shard in shards}) == 1
        assert set(chain(*chain(*shards))) == set(range(sum(sizes)))
        for shard in shards:
            for step, batch in enumerate(shard):
                if table["n_prev_utt"][batch[0]]:
                    assert batch == [label + 1 for label in shard[step - 1]]

    @pytest.mark.parametrize(
        "table",
        [
            {"n_utt_in_session": [2, 2, 2, 2], "n_prev_utt": [0, 0, 1, 1]},
            {"n_utt_in_session": [3, 3, 3], "n_prev_utt": [0, 2, 1]},
            {"n_utt_in_session": [10**12], "n_prev_utt": [0]},
            {"n_utt_in_session": [1], "n_prev_utt": [1]},
            pd.DataFrame(make_conversations(2), index=[0, 2]),
            pd.DataFrame(make_conversations(1, 1), index=[4, 4]),
            pd.DataFrame(make_conversations(2), index=["a", "b"]),
        ],
    )
    def test_inconsistent_conversations_raise_error(self, table):
        with pytest.raises(ValueError, match=r"^discourse_aware needs"):
            CustomBatchSampler(table, discourse_aware=True)


class TestLongForm:
    def test_group_ends_with_row_that_exceeds_limit(self):
        sampler = CustomBatchSampler({"xlen": [4, 6, 1, 11, 9, 2, 3]}, longform_max_n_frames=10)
        assert list(sampler) == [[0, 1, 2], [3], [4, 5], [6]]

    def test_longform_requires_batch_size_one_and_one_process(self):
        with pytest.raises(ValueError, match="batch_size=2"):
            CustomBatchSampler(TEN_ROWS, batch_size=2, longform_max_n_frames=10)
        with pytest.raises(ValueError, match="one process"):
            list_shards(CustomBatchSampler(TEN_ROWS, longform_max_n_frames=10), 2)


def test_earlier_mode_argument_overrides_later_ones():
    table = TEN_ROWS | make_conversations(5, 5)

    def list_batches(**modes):
        return list(CustomBatchSampler(table, batch_size=2, **modes))

    later = {"discourse_aware": True, "longform_max_n_frames": 25}
    assert list_batches(shuffle_bucket=True, **later) == list_batches(shuffle_bucket=True)
    assert list_batches(**later) == list_batches(discourse_aware=True)


def test_reset_size_scales_with_ranks_and_lasts_until_next_reset():
    sampler = CustomBatchSampler(TEN_ROWS, batch_size=1, resume_epoch=3).for_rank(2, 0)
    sampler.reset(batch_size=6, batch_size_type="token")
    assert list(sampler) == list(sampler) == [[0, 2, 4], [6, 8]]
    sampler.reset()
    assert (len(sampler), sampler.epoch) == (5, 3)


def test_offset_counts_rows_of_all_ranks():
    sampler = CustomBatchSampler(TEN_ROWS, batch_size=2).for_rank(2, 1)
    for _ in range(2):
        assert [sampler.offset for _ in sampler] == [4, 8, 10]
    sampler.reset()
    assert sampler.offset == 0


def test_sample_index_cycles_through_global_batches():
    sampler = CustomBatchSampler(TEN_ROWS, batch_size=2, shuffle_bucket=True).for_rank(2, 1)
    expected = list(CustomBatchSampler(TEN_ROWS, batch_size=4, shuffle_bucket=True))
    sampler.sample_index()
    sampler.reset()
    for _ in range(2):
        steps = [sampler.sample_index() for _ in expected]
        assert steps == list(zip(expected, [False, False, True], strict=True))
        assert sampler.offset == 10


def test_for_rank_leaves_original_sampler_unchanged():
    sampler = CustomBatchSampler(TEN_ROWS, batch_size=3, sort_stop_epoch=1, resume_epoch=1)
    before = list(sampler)
    clone = sampler.for_rank(2, 1)
    clone.set_epoch(5)
    assert list(clone) != before
    assert (list(sampler), sampler.epoch, sampler.num_replicas, sampler.rank) == (before, 1, 1, 0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"dataset": [1, 2]}, "^dataset "),
        ({"distributed": 8}, "^distributed "),
        ({"distributed": True}, "torchrun"),
        ({"batch_size": 0}, "^batch_size "),
        ({"batch_size_type": "bin"}, "^batch_size_type "),
        ({"batch_size_type": "frame", "batch_size": 9}, "^batch_size .* row 0 alone has xlen 10"),
        ({"longform_max_n_frames": -1}, "^longform_max_n_frames "),
        ({"resume_epoch": None}, "^resume_epoch "),
        ({"sort_stop_epoch": "3"}, "^sort_stop_epoch "),
        ({"discourse_aware": True}, "no column 'n_utt_in_session'"),
        ({"dataset": TEN_ROWS | {"ylen": [1]}, "dynamic_batching": True}, "'ylen' has 1 rows"),
        ({"dataset": {"ylen": [1, None]}, "batch_size_type": "token"}, "^column 'ylen' "),
    ],
)
def test_invalid_argument_error_names_argument(arguments, message):
    with pytest.raises(ValueError, match=message):
        CustomBatchSampler(**{"dataset": TEN_ROWS} | arguments)


@pytest.mark.parametrize("loader_class", [DataLoader, ChainerDataLoader, SaveableDataLoader])
def test_new_iterator_starts_after_abandoned_one(loader_class):
    sampler = CustomBatchSampler({"xlen": range(7)}, batch_size=2, shuffle_bucket=True)
    order = list(sampler)
    loader = loader_class(range(7), batch_sampler=sampler, collate_fn=list)
    assert [next(iter(loader)) for _ in range(9)] == [*order, *order, order[0]]
    assert list(loader) == [*order[1:], order[0]]
    sampler.reset()
    assert list(loader) == order


def test_state_dict_restores_offset_after_partial_iteration():
    loader, resumed = (
        ChainerDataLoader(range(9), batch_sampler=CustomBatchSampler({"xlen": range(9)}))
        for _ in range(2)
    )
    for _ in range(3):
        next(iter(loader))
    resumed.load_state_dict(loader.state_dict())
    assert [int(next(iter(resumed))) for _ in range(3)] == [3, 4, 5]


def test_iterator_deleted_after_set_epoch_does_not_shift_new_epoch():
    sampler = CustomBatchSampler({"xlen": range(3)})
    stale = iter(sampler)
    next(stale)
    sampler.set_epoch(1)
    del stale
    assert list(sampler) == [[0], [1], [2]]
