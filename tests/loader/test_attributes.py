"""Assigning DataLoader attributes after construction, with torch's DataLoader as the oracle."""

import copy
import inspect
import os
import time

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, get_worker_info

from chainer_compat import ChainerDataLoader, TransformDataset
from chainer_compat.legacy.parts import loader as legacy
from chainer_compat.samplers import SaveableDataLoader
from tests.loader.support import NoisyIterableDataset, get_indices, make_loader, take_batches


def count_workers(items):
    return info.num_workers if (info := get_worker_info()) else 0


def is_rejected(loader, name):
    try:
        setattr(loader, name, getattr(loader, name))
    except ValueError as error:
        assert name in str(error)
        return True
    return False


@pytest.mark.parametrize("name", sorted({*inspect.signature(DataLoader).parameters} - {"shuffle"}))
def test_assignment_raises_where_torch_raises(name):
    expected = is_rejected(DataLoader(range(4)), name) or name == "generator"
    loader = ChainerDataLoader(range(4), batch_size=2)
    assert is_rejected(loader, name) == expected
    assert [batch.tolist() for batch in loader] == [[0, 1], [2, 3]]


@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "persistent_workers": True}])
@pytest.mark.parametrize("step_count", [0, 1, 3])
def test_collate_fn_applies_to_next_batch(step_count, options):
    with make_loader(6, batch_size=2, **options) as loader:
        take_batches(loader, step_count)
        loader.collate_fn = len
        assert take_batches(loader, 4) + list(loader) == [2] * 7
        assert loader.collate_fn is loader.loader.collate_fn is len


def test_running_loop_keeps_collate_fn_as_in_torch():
    for loader in (DataLoader(range(3), collate_fn=list), make_loader(range(3))):
        batches = iter(loader)
        next(batches)
        loader.collate_fn = tuple
        assert [*batches, *loader] == [[1], [2], (0,), (1,), (2,)]


def test_collate_fn_applies_to_restored_loop():
    loader, resumed = make_loader(range(3)), make_loader(range(3))
    next(iter(loader))
    resumed.load_state_dict(loader.state_dict())
    resumed.collate_fn = tuple
    assert list(resumed) == [(1,), (2,)]


def test_num_workers_applies_and_survives_start_shuffle():
    with make_loader(4, collate_fn=count_workers, num_workers=1, prefetch_factor=3) as loader:
        for worker_count in (2, 0, 1):
            loader.num_workers = worker_count
            assert next(loader) == worker_count
            loader.kwargs["timeout"] = 100 + worker_count
            loader.start_shuffle()
            assert take_batches(loader, 4) == [worker_count] * 4


@settings(max_examples=15)
@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 4)), max_size=3))
def test_num_workers_changes_no_batch_and_no_state(changes):
    reference = make_loader(5, shuffle=True, seed=1)
    with make_loader(5, shuffle=True, seed=1) as loader:
        for worker_count, step_count in changes:
            loader.num_workers = worker_count
            assert take_batches(loader, step_count) == take_batches(reference, step_count)
        assert loader.state_dict() == reference.state_dict()


def test_iterable_dataset_keeps_worker_count_until_epoch_ends():
    with make_loader(NoisyIterableDataset(4), batch_size=2) as loader:
        first = next(loader)
        loader.num_workers = 2
        assert get_indices([first, *take_batches(loader, 3)]) == [0, 1, 2, 3, 0, 2, 1, 3]


@pytest.mark.parametrize("loader_class", [DataLoader, ChainerDataLoader, SaveableDataLoader])
def test_num_workers_applies_to_iterable_dataset(loader_class):
    loader = loader_class(NoisyIterableDataset(2), collate_fn=count_workers)
    loader.num_workers, loader.prefetch_factor = 2, 2
    assert list(loader) == [2, 2]


def test_worker_init_fn_and_timeout_apply():
    with make_loader(
        1, num_workers=1, collate_fn=lambda _: os.environ.get("INITIALIZED")
    ) as loader:
        loader.worker_init_fn = lambda index: os.environ.update(INITIALIZED=str(index))
        assert next(loader) == "0"
    with make_loader(TransformDataset([600], time.sleep), num_workers=1) as loader:
        loader.timeout = 0.01
        with pytest.raises(RuntimeError, match="timed out"):
            next(loader)


def test_pin_memory_applies(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    loader = make_loader()
    loader.pin_memory = True
    with pytest.warns(UserWarning, match="pin_memory=True"):
        next(loader)


@pytest.mark.parametrize(
    ("name", "value"), [("num_workers", -1), ("timeout", -1), ("multiprocessing_context", "fork")]
)
def test_invalid_value_raises_and_changes_nothing(name, value):
    loader = make_loader(range(2))
    with pytest.raises(ValueError, match=name):
        setattr(loader, name, value)
    assert not getattr(loader, name)
    assert list(loader) == [[0], [1]]


def test_assignment_to_copy_leaves_original_unchanged():
    loader = make_loader(range(3))
    next(loader)
    duplicate = copy.copy(loader)
    duplicate.collate_fn = tuple
    loader.start_shuffle()
    assert (next(loader), next(duplicate)) == ([1], (1,))


def test_espnet_subclass_keeps_own_attributes():
    class ForkLoader(legacy.ChainerDataLoader):
        def __init__(self, batch_size, **kwargs):
            super().__init__(**kwargs)
            self.batch_size, self.dataset = batch_size, kwargs["dataset"]

    loader = ForkLoader(32, dataset=range(2), collate_fn=list)
    assert (loader.batch_size, next(loader)) == (32, [0])


def test_espnet_class_accepts_same_dataset_and_applies_collate_fn():
    loader = legacy.ChainerDataLoader(dataset=(dataset := range(2)))
    loader.dataset, loader.collate_fn = dataset, tuple
    assert next(loader) == (0,)
    with pytest.raises(ValueError, match="dataset"):
        loader.dataset = range(3)
