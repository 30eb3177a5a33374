"""`for batch in loader`, alone, after `reset()`, and interleaved with `next()`."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DistributedSampler

from chainer_compat.core.utterances import EmptyBatch
from tests.loader.samplers import SAMPLER_OPTIONS, SIZE, round_trip_state
from tests.loader.support import (
    NoisyDataset,
    NoisyIterableDataset,
    get_indices,
    make_loader,
    seed_globals,
    take_batches,
    trace_batches,
)


def record_loops(loader, loop_count):
    """Return epoch loop's batches, and a state from inside the loop after every batch."""
    epochs, states = [], []
    for loop_index in range(loop_count):
        epochs.append([])
        for batch in loader:
            epochs[-1].append(batch)
            states.append((loop_index, len(epochs[-1]), loader.state_dict()))
    return epochs, states


@pytest.mark.parametrize(
    "order", [name for name in SAMPLER_OPTIONS if name != "grows"] + ["iterable"]
)
def test_state_saved_inside_loop_resumes_remainder_and_later_loops(order):
    def build_loader(seed):
        seed_globals(seed)
        return (
            make_loader(NoisyIterableDataset(SIZE))
            if order == "iterable"
            else make_loader(SIZE, **SAMPLER_OPTIONS[order]())
        )

    epochs, states = record_loops(build_loader(1), 3)
    for loop_index, batch_count, state in states:
        resumed = build_loader(2)
        resumed.load_state_dict(round_trip_state(state))
        resumed.load_state_dict(resumed.state_dict())
        assert list(resumed) == epochs[loop_index][batch_count:]
        assert [list(resumed) for _ in epochs[loop_index + 1 :]] == epochs[loop_index + 1 :]


@given(calls=st.lists(st.sampled_from(["next", "for", "evaluate", "restart"]), max_size=8))
@pytest.mark.parametrize("order", ["shuffled", "own generator", "shuffles in place"])
def test_resume_between_any_two_calls_is_exact(order, calls):
    def call_method(loader, name):
        if name in ("evaluate", "restart"):
            loader.reset()
        return trace_batches(loader, 2) if name in ("next", "restart") else list(loader)

    seed_globals(0)
    uninterrupted = make_loader(SIZE, **SAMPLER_OPTIONS[order]())
    state = uninterrupted.state_dict()
    for name in calls:
        resumed = make_loader(SIZE, **SAMPLER_OPTIONS[order]())
        resumed.load_state_dict(state)
        assert call_method(resumed, name) == call_method(uninterrupted, name)
        state = resumed.state_dict()


def test_state_saved_after_break_resumes_remainder():
    expected = list(make_loader(shuffle=True, seed=1))
    loader, resumed = make_loader(shuffle=True, seed=1), make_loader(shuffle=True, num_workers=1)
    list(itertools.islice(loader, 4))
    resumed.load_state_dict(loader.state_dict())
    assert list(resumed) == expected[4:]
    assert list(resumed) == list(loader)


def test_set_epoch_after_loading_applies_to_resumed_loop():
    class EpochAsSeedSampler(DistributedSampler):
        def set_epoch(self, epoch):
            self.seed = epoch

    loader, resumed = (make_loader(sampler=EpochAsSeedSampler(range(10), 1, 0)) for _ in range(2))
    loader.sampler.set_epoch(5)
    batches = iter(loader)
    next(batches)
    resumed.load_state_dict(loader.state_dict())
    resumed.sampler.set_epoch(5)
    assert list(resumed) == list(batches)


def run_evaluation(loader):
    loader.reset()
    return list(loader)


@pytest.mark.parametrize("inner", [list, run_evaluation, lambda loader: next(iter(loader))])
def test_state_keeps_outer_loop_after_nested_loop(inner):
    loader, resumed = make_loader(shuffle=True), make_loader(shuffle=True)
    outer = iter(loader)
    take_batches(outer, 3)
    inner(loader)
    resumed.load_state_dict(loader.state_dict())
    assert list(resumed) == list(outer)


def test_state_ignores_iterator_that_yielded_only_first_batch():
    loader, resumed = make_loader(shuffle=True), make_loader(shuffle=True)
    inspection_iterator = iter(loader)
    next(inspection_iterator)
    list(loader)
    resumed.load_state_dict(loader.state_dict())
    assert list(resumed) == list(loader)


def test_changed_data_raises_inside_loop_but_not_after_abandoned_loop():
    loader = make_loader(10)
    next(iter(loader))
    with pytest.raises(ValueError, match="the data has changed"):
        make_loader(12).load_state_dict(loader.state_dict())
    take_batches(loader, 10)
    resumed = make_loader(12)
    resumed.load_state_dict(loader.state_dict())
    assert len(list(resumed)) == 12


def test_evaluation_reshuffles_and_repeats_augmentation():
    loader = make_loader(20, shuffle=True)
    epochs = [run_evaluation(loader) for _ in range(3)]
    assert len({tuple(get_indices(epoch)) for epoch in epochs}) == 3
    assert sorted(epochs[0]) == sorted(epochs[1]) == sorted(epochs[2])


def test_next_after_reset_restarts_in_new_order():
    loader, orders = make_loader(20, shuffle=True), set()
    for _ in range(3):
        orders.add(tuple(get_indices(take_batches(loader, 20))))
        assert (loader.epoch, loader.is_new_epoch) == (1, True)
        loader.reset()
        assert (loader.epoch_detail, loader.previous_epoch_detail) == (0, None)
    assert len(orders) == 3


@pytest.mark.parametrize("limit", [None, 2])
def test_evaluation_preserves_training_position(limit):
    expected = trace_batches(make_loader(4, shuffle=True, seed=1), 10)
    loader, resumed, actual = make_loader(4, shuffle=True, seed=1), make_loader(4, shuffle=True), []
    for step in range(10):
        loader.reset()
        for _ in itertools.islice(loader, limit):
            resumed.load_state_dict(loader.state_dict())
        actual += trace_batches(loader, 1)
        assert trace_batches(resumed, 1) == [expected[step]]
    assert actual == expected


def test_reset_repeats_interrupted_evaluation():
    loader, resumed = make_loader(shuffle=True), make_loader(shuffle=True)
    run_evaluation(loader)
    loader.reset()
    states = {tuple(batch): loader.state_dict() for batch in loader}
    resumed.load_state_dict(list(states.values())[4])
    assert list(map(tuple, run_evaluation(resumed))) == list(states)


def make_with_empty_batches(*empty_indices, size=5, **options):
    return make_loader(
        NoisyDataset(size, failures=dict.fromkeys(empty_indices, EmptyBatch("no text"))), **options
    )


@pytest.mark.parametrize("workers", [0, 1])
def test_empty_batch_is_skipped(workers):
    loader = make_with_empty_batches(0, 2, num_workers=workers)
    assert get_indices(loader) == [1, 3, 4]
    assert (get_indices(take_batches(loader, 3)), loader.epoch_detail) == ([1, 3, 4], 1)


def test_empty_last_batch_is_substituted_in_training():
    loader = make_with_empty_batches(0, 4)
    assert get_indices(loader) == [1, 2, 3]
    assert (get_indices(take_batches(loader, 4)), loader.is_new_epoch) == ([1, 2, 3, 1], True)


def test_empty_batch_is_substituted_with_several_ranks():
    loader = make_with_empty_batches(
        2, size=6, sampler=DistributedSampler(range(6), 2, 0, shuffle=False)
    )
    assert get_indices(take_batches(loader, 3)) == get_indices(loader) == [0, 4, 4]


def test_next_skips_empty_batches_across_iterable_dataset_epochs():
    def collate_items(items):
        if items[0][0] in (0, 3):
            raise EmptyBatch("no text")
        return items

    loader = make_loader(NoisyIterableDataset(4), collate_fn=collate_items)
    assert get_indices(take_batches(loader, 3)) == [1, 2, 1]
    assert (loader.epoch_detail, loader.state_dict()["steps"]) == (1.5, 6)


@pytest.mark.parametrize("read", [next, list])
def test_entirely_empty_epoch_raises(read):
    with pytest.raises(EmptyBatch):
        read(make_with_empty_batches(*range(5)))
