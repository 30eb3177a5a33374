"""Properties that every sampler must have."""

import io
import pickle
import random
from collections.abc import Callable
from itertools import chain
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Sampler

from chainer_compat import ChainerDataLoader, samplers
from chainer_compat.samplers import (
    ConcatDatasetBatchSampler,
    CustomBatchSampler,
    DistributedSamplerWrapper,
    ReproducibleRandomSampler,
    SaveableDataLoader,
    SortedBucketingSampler,
    SortedSliceSampler,
    SubsetsBatchSampler,
    SubsetSequentialSampler,
)
from tests.samplers.originals import load_speechbrain

LENGTHS = np.random.RandomState(0).randint(100, 2000, 36).tolist()
TABLE = {
    "xlen": sorted(LENGTHS),
    "ylen": [length // 20 for length in sorted(LENGTHS)],
    "n_utt_in_session": [3] * 36,
    "n_prev_utt": [0, 1, 2] * 12,
}


class Case(NamedTuple):
    make_sampler: Callable[[], Sampler]
    shuffles: bool = True
    gives_batches: bool = True

    def make_loader_kwargs(self, sampler):
        if self.gives_batches:
            return {"batch_sampler": sampler}
        return {"sampler": sampler, "batch_size": 4}


CASES = {
    "slice": Case(lambda: SortedSliceSampler(LENGTHS, 4, 1500, in_batch_shuffle=True)),
    "bucketing": Case(lambda: SortedBucketingSampler(LENGTHS, 4, 1500), shuffles=False),
    "bucketing shuffled": Case(lambda: SortedBucketingSampler(LENGTHS, 4, 1500, True, True)),
    "custom sorted": Case(lambda: CustomBatchSampler(TABLE, False, 8, "seq", True), shuffles=False),
    "custom shuffled": Case(lambda: CustomBatchSampler(TABLE, False, 250, "token", False, True)),
    "custom sort stop": Case(
        lambda: CustomBatchSampler(TABLE, False, 4000, "frame", sort_stop_epoch=1)
    ),
    "custom discourse": Case(
        lambda: CustomBatchSampler(TABLE, batch_size=5, discourse_aware=True), shuffles=False
    ),
    "custom long-form": Case(
        lambda: CustomBatchSampler(TABLE, longform_max_n_frames=4000), shuffles=False
    ),
    "random": Case(lambda: ReproducibleRandomSampler(LENGTHS), gives_batches=False),
    "concat": Case(
        lambda: ConcatDatasetBatchSampler(
            [ReproducibleRandomSampler(range(count)) for count in (13, 23)], [1, 3]
        )
    ),
    "wrapped indices": Case(
        lambda: DistributedSamplerWrapper(ReproducibleRandomSampler(LENGTHS), 2, 1),
        gives_batches=False,
    ),
    "wrapped batches": Case(
        lambda: DistributedSamplerWrapper(CASES["custom sort stop"].make_sampler(), 2, 0)
    ),
    "subsets": Case(lambda: SubsetsBatchSampler([range(9), range(9, 36)], 4)),
    "subset": Case(
        lambda: SubsetSequentialSampler(range(35, 5, -1)), shuffles=False, gives_batches=False
    ),
}
every_sampler = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


class NoisyDataset:
    """Each item is its index and a draw from all global generators."""

    def __len__(self):
        return len(LENGTHS)

    def __getitem__(self, index):
        return index, random.random() + np.random.rand() + torch.rand(()).item()


def set_epoch_if_supported(sampler, epoch):
    if hasattr(sampler, "set_epoch"):
        sampler.set_epoch(epoch)
    return sampler


def list_torch_batches(case, epoch):
    arguments = case.make_loader_kwargs(set_epoch_if_supported(case.make_sampler(), epoch))
    return list(DataLoader(range(len(LENGTHS)), collate_fn=list, **arguments))


def make_chainer_loader(case, **options):
    arguments = case.make_loader_kwargs(case.make_sampler())
    return ChainerDataLoader(NoisyDataset(), collate_fn=list, **arguments, **options)


def list_indices(batches):
    return [[index for index, _ in batch] for batch in batches]


def read_rest_of_epoch(loader):
    batches = [loader.next()]
    while not loader.is_new_epoch:
        batches.append(loader.next())
    return batches


def save_and_load(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def dump_global_generators():
    return pickle.dumps((random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()))


def test_cases_cover_all_exported_samplers():
    exported = {getattr(samplers, name) for name in samplers.__all__ if "Sampler" in name}
    assert {type(case.make_sampler()) for case in CASES.values()} == exported


def test_loading_speechbrain_leaves_torch_unpatched():
    load_speechbrain()
    assert not hasattr(iter(DataLoader([0])), "__old_init__")


@every_sampler
def test_order_depends_only_on_seed_and_epoch(case):
    before = dump_global_generators()
    sampler, orders = case.make_sampler(), []
    for epoch in (0, 1, 2):
        order = list(set_epoch_if_supported(sampler, epoch))
        assert len(sampler) == len(order)
        abandoned = iter(sampler)
        next(abandoned)
        assert list(zip(sampler, sampler, strict=True)) == list(zip(order, order, strict=True))
        assert list(pickle.loads(pickle.dumps(sampler))) == order
        assert list(set_epoch_if_supported(case.make_sampler(), epoch)) == order
        assert list(abandoned) == order[1:]
        assert (order not in orders) == (case.shuffles or epoch == 0)
        orders.append(order)
    assert list(set_epoch_if_supported(sampler, 0)) == orders[0]
    assert dump_global_generators() == before


@every_sampler
def test_torch_loader_yields_sampler_order(case):
    batches = list_torch_batches(case, epoch=1)
    assert all(batches)
    assert {type(index) for index in chain(*batches)} == {int}
    assert list(set_epoch_if_supported(case.make_sampler(), 1)) == (
        batches if case.gives_batches else list(chain(*batches))
    )


@every_sampler
def test_chainer_loader_sets_epoch_and_shuffles_after_start_shuffle(case):
    loader = make_chainer_loader(case)
    for epoch in (0, 1):
        assert list_indices(read_rest_of_epoch(loader)) == list_torch_batches(case, epoch)
    loader.start_shuffle()
    shuffled, unshuffled = list_indices(read_rest_of_epoch(loader)), list_torch_batches(case, 2)
    assert shuffled != unshuffled
    if case.gives_batches:
        assert sorted(shuffled) == sorted(unshuffled)
    else:
        assert sorted(chain(*shuffled)) == sorted(chain(*unshuffled))


@every_sampler
def test_chainer_loader_resumes_exactly_from_any_step(case):
    def take_step(loader):
        batch = loader.next()
        if loader.epoch == 2:
            loader.start_shuffle()
        return batch, loader.epoch_detail

    uninterrupted, states, steps = make_chainer_loader(case, seed=1), [], []
    while uninterrupted.epoch < 3:
        states.append(save_and_load(uninterrupted.state_dict()))
        steps.append(take_step(uninterrupted))
    for start, state in enumerate(states):
        resumed = make_chainer_loader(case, seed=2)
        resumed.load_state_dict(state)
        expected = steps[start : start + 12]
        assert [take_step(resumed) for _ in expected] == expected


@every_sampler
def test_saveable_loader_resumes_exactly_mid_epoch(case):
    def make_loader():
        arguments = case.make_loader_kwargs(set_epoch_if_supported(case.make_sampler(), 2))
        return SaveableDataLoader(NoisyDataset(), collate_fn=list, **arguments)

    uninterrupted, resumed = make_loader(), make_loader()
    batches = iter(uninterrupted)
    next(batches)
    resumed.load_state_dict(save_and_load(uninterrupted.state_dict()))
    rest = list(resumed)
    assert rest == list(batches)
    assert list_indices(rest) == list_torch_batches(case, 2)[1:]


def test_saved_state_excludes_sampler_tables():
    rows = 100_000
    sampler = CustomBatchSampler({"xlen": np.ones(rows)}, batch_size=rows // 2, sort_stop_epoch=1)
    loader = ChainerDataLoader(range(rows), batch_sampler=sampler, collate_fn=len)
    for _ in range(5):
        loader.next()
    assert len(pickle.dumps(loader.state_dict())) < rows // 10
