import pickle
from collections import defaultdict
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import RandomSampler, Subset

from chainer_compat import ChainerDataLoader, TransformDataset
from chainer_compat.core.protocols import PositionOutOfRangeError
from chainer_compat.loader.sampling import restricted_pickle
from tests.loader.samplers import (
    SAMPLER_OPTIONS,
    SIZE,
    InPlaceShuffleSampler,
    StateDictSampler,
    round_trip_state,
)
from tests.loader.support import (
    NoisyDataset,
    get_indices,
    make_loader,
    seed_globals,
    take_batches,
    trace_batches,
)


@pytest.mark.parametrize("order", SAMPLER_OPTIONS)
@given(stop=st.integers(0, 16), shuffle_at=st.integers(0, 24), prior_steps=st.integers(0, 20))
def test_resume_is_exact_for_every_sampler(order, stop, shuffle_at, prior_steps):
    def run_steps(loader, start, end):
        batches = []
        for step in range(start, end):
            if step == shuffle_at:
                loader.start_shuffle()
            batches += trace_batches(loader, 1)
        return batches

    seed_globals(1)
    uninterrupted = make_loader(SIZE, **SAMPLER_OPTIONS[order]())
    run_steps(uninterrupted, 0, stop)
    state = round_trip_state(uninterrupted.state_dict())
    seed_globals(2)
    resumed = make_loader(SIZE, **SAMPLER_OPTIONS[order]())
    take_batches(resumed, prior_steps)
    resumed.load_state_dict(state)
    resumed.load_state_dict(resumed.state_dict())
    assert run_steps(resumed, stop, 24) == run_steps(uninterrupted, stop, 24)


@pytest.mark.parametrize(
    "workers",
    [
        {"num_workers": 1},
        {"num_workers": 3, "in_order": False, "prefetch_factor": 1},
        {"num_workers": 2, "persistent_workers": True},
        {"num_workers": 1, "multiprocessing_context": "spawn", "persistent_workers": True},
    ],
)
def test_worker_options_change_no_batch(workers):
    expected = trace_batches(make_loader(shuffle=True, batch_size=2, seed=5), 16)
    with make_loader(shuffle=True, batch_size=2, seed=5, **workers) as loader:
        assert trace_batches(loader, 7) == expected[:7]
        state = loader.state_dict()
        assert trace_batches(loader, 4) == expected[7:11]
        loader.load_state_dict(state)
        assert trace_batches(loader, 9) == expected[7:]


def test_resume_reads_no_skipped_batch():
    loader, dataset = make_loader(100), NoisyDataset(100)
    take_batches(loader, 198)
    resumed = make_loader(dataset)
    resumed.load_state_dict(loader.state_dict())
    take_batches(resumed, 2)
    assert dataset.read_indices == [98, 99]


def test_espnet_state_resumes_at_saved_position():
    loader = make_loader()
    loader.load_state_dict({"epoch": 3, "current_position": 8})
    assert (loader.epoch_detail, loader.previous_epoch_detail) == (3.8, 3.7)
    assert (get_indices(take_batches(loader, 3)), loader.epoch) == ([8, 9, 0], 4)


def test_data_size_may_change_between_epochs():
    loader, resumed = make_loader(4, shuffle=True), make_loader(6, shuffle=True)
    take_batches(loader, 8)
    resumed.load_state_dict(loader.state_dict())
    assert (sorted(get_indices(take_batches(resumed, 6))), resumed.epoch) == (list(range(6)), 3)


def test_saved_list_is_ignored_if_sampler_arguments_changed():
    loader = make_loader(SIZE, batch_sampler=InPlaceShuffleSampler())
    take_batches(loader, 3)
    resumed = make_loader(SIZE, batch_sampler=InPlaceShuffleSampler([[0], [1], [2]]))
    resumed.load_state_dict(loader.state_dict())
    assert sorted(get_indices(take_batches(resumed, 3))) == [0, 1, 2]
    next(loader)
    with pytest.raises(ValueError, match="the data has changed"):
        resumed.load_state_dict(loader.state_dict())


def test_unsavable_sampler_attribute_warns():
    sampler = InPlaceShuffleSampler([[Path(str(number))] for number in range(20)])
    with pytest.warns(UserWarning, match="InPlaceShuffleSampler.buckets changes"):
        next(make_loader(batch_sampler=sampler, dataset=defaultdict(int, other=0)))


@pytest.mark.parametrize("steps", [4, 9, 13, 18])
def test_generator_in_sampler_helper_is_saved(steps):
    class DelegatingSampler:
        def __init__(self):
            self.base = RandomSampler(range(9), generator=torch.Generator())

        def __iter__(self):
            return iter(self.base)

        def __len__(self):
            return 9

    uninterrupted, resumed = (
        ChainerDataLoader(range(9), sampler=DelegatingSampler()) for _ in range(2)
    )
    for _ in range(steps):
        next(uninterrupted)
    resumed.load_state_dict(uninterrupted.state_dict())
    assert [int(next(resumed)) for _ in range(20)] == [int(next(uninterrupted)) for _ in range(20)]


def test_restricted_pickle_runs_no_code(tmp_path):
    class FileCreator:
        def __reduce__(self):
            return open, (str(tmp_path / "made"), "w")

    with pytest.raises(pickle.UnpicklingError):
        restricted_pickle.loads(pickle.dumps(FileCreator()))
    assert not (tmp_path / "made").exists()


def test_shuffle_argument_overrides_unshuffled_state():
    loader, resumed = make_loader(20), make_loader(20, shuffle=True)
    take_batches(loader, 18)
    resumed.load_state_dict(loader.state_dict())
    order = get_indices(take_batches(resumed, 22))
    assert order[:2] == [18, 19]
    assert order[2:] != sorted(order[2:])


def make_utterance_dataset(*names):
    return TransformDataset([[(name, {})] for name in names], str)


@pytest.mark.parametrize(
    ("saved", "changed", "message"),
    [
        (
            lambda: make_loader(10),
            lambda: make_loader(12),
            "10 items in 10 batches.* 12 items in 12 batches",
        ),
        (lambda: make_loader(10), lambda: make_loader(10, batch_size=2), "10 batches.* 5 batches"),
        (
            lambda: make_loader(sampler=[0, 1, 2, 3]),
            lambda: make_loader(sampler=[3, 2, 1, 0]),
            "another order",
        ),
        (
            lambda: make_loader(make_utterance_dataset(*"abcd")),
            lambda: make_loader(make_utterance_dataset(*"abce")),
            "other items",
        ),
        (
            lambda: make_loader(Subset(NoisyDataset(9), [0, 1, 2, 3])),
            lambda: make_loader(Subset(NoisyDataset(9), [0, 1, 2, 8])),
            "other items",
        ),
        (
            lambda: make_loader(batch_sampler=[range(i, i + 2) for i in (0, 2, 4, 6)]),
            lambda: make_loader(batch_sampler=[range(i, i + 2) for i in (6, 4, 2, 0)]),
            "another order",
        ),
    ],
)
def test_changed_data_raises_mid_epoch_without_side_effects(saved, changed, message):
    loader, other = saved(), changed()
    take_batches(loader, 3)
    next(other)
    before = other.state_dict()
    with pytest.raises(ValueError, match=message):
        other.load_state_dict(loader.state_dict())
    assert other.state_dict() == before


@pytest.mark.parametrize("is_espnet_state", [True, False])
def test_out_of_range_position_raises(is_espnet_state):
    loader = make_loader()
    next(loader)
    state = {"epoch": 0} if is_espnet_state else loader.state_dict()
    with pytest.raises(PositionOutOfRangeError, match=r"position 12 is past the end.* 10 batches"):
        loader.load_state_dict({**state, "current_position": 12})


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ({"format_version": 3}, "format version 3"),
        ({"epoch": -1}, "epoch"),
        ({"seed": "7"}, "seed"),
        ({"sampler_state": b"invalid"}, "sampler"),
    ],
)
def test_damaged_state_raises(damage, message):
    loader = make_loader()
    with pytest.raises(ValueError, match=message):
        loader.load_state_dict({**loader.state_dict(), **damage})


def test_state_dict_raises_if_sampler_state_is_not_plain_data():
    sampler = StateDictSampler()
    sampler.state_dict = lambda: {"path": Path()}
    with pytest.raises(ValueError, match="state_dict"):
        make_loader(sampler=sampler).state_dict()


def test_digest_covers_every_utterance_id_and_no_feature_path():
    def build_loader(renamed=None, ark="a.ark"):
        batches = [
            [(f"u{n}" + "x" * (n == renamed), {"input": [{"feat": ark}]})] for n in range(500)
        ]
        return make_loader(TransformDataset(batches, len), shuffle=True)

    saved = build_loader()
    next(saved)
    build_loader(ark="moved.ark").load_state_dict(saved.state_dict())
    for renamed in (1, 251, 499):
        with pytest.raises(ValueError, match="other items"):
            build_loader(renamed).load_state_dict(saved.state_dict())


def test_check_state_validates_without_side_effects():
    saved = ChainerDataLoader(range(10), batch_size=2, shuffle=True)
    saved.next()
    flat = {}
    saved.serialize(flat.setdefault)
    for state in (saved.state_dict(), flat):
        same = ChainerDataLoader(range(10), batch_size=2)
        before = same.state_dict()
        same.check_state(state)
        assert same.state_dict() == before
        with pytest.raises(ValueError, match="the data has changed"):
            ChainerDataLoader(range(12), batch_size=2).check_state(state)
