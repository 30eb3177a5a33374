import copy
import doctest
import inspect
import pickle

import numpy as np
import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, SequentialSampler

from chainer_compat import ChainerDataLoader, Transform, TransformDataset, samplers
from chainer_compat.core.batch_memory import next_batch_getter
from tests.loader.support import (
    NoisyDataset,
    draw_noise,
    get_indices,
    make_loader,
    seed_globals,
    take_batches,
)
from tests.originals import load_espnet_module


def test_transform_dataset_is_picklable():
    dataset = pickle.loads(pickle.dumps(TransformDataset([[1, 2], [3]], Transform(tuple, sum))))
    assert (len(dataset), dataset[0], dataset[1]) == (2, (3,), (3,))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"batch_size": 3},
        {"batch_size": 3, "drop_last": True},
        {"batch_size": None},
        {"batch_size": 2, "sampler": [6, 1, 3]},
        {"batch_sampler": [[4, 0], [2]]},
        {"batch_sampler": BatchSampler(SequentialSampler(range(7)), 2, drop_last=True)},
        {"collate_fn": ChainerDataLoader.get_first_element},
    ],
)
def test_batches_and_counters_match_espnet(options):
    data = [np.full(2, i) for i in range(7)]
    upstream = load_espnet_module("utils.dataset").ChainerDataLoader(dataset=data, **options)
    loader = ChainerDataLoader(dataset=data, **options)
    assert loader.len == len(loader) == upstream.len == len(loader.loader)
    assert loader.kwargs.keys() == upstream.kwargs.keys()
    for _ in range(16):
        actual, expected = loader.next(), upstream.next()
        assert (type(actual), actual.tolist()) == (type(expected), expected.tolist())
        for name in ("epoch", "current_position", "epoch_detail"):
            assert getattr(loader, name) == getattr(upstream, name)


def test_is_new_epoch_and_previous_epoch_detail_follow_steps():
    loader = make_loader(4, batch_size=2)
    flags = [(loader.is_new_epoch, loader.previous_epoch_detail)]
    for _ in range(3):
        next(loader)
        flags.append((loader.is_new_epoch, loader.previous_epoch_detail))
    assert flags == [(False, None), (False, 0.0), (True, 0.5), (False, 1.0)]


def test_constructor_accepts_positional_arguments():
    assert next(ChainerDataLoader(range(5), 2)).tolist() == [0, 1]


def test_epochs_differ_in_order_and_augmentation():
    loader = make_loader(20, shuffle=True, seed=1)
    first, second = take_batches(loader, 20), take_batches(loader, 20)
    assert sorted(get_indices(first)) == sorted(get_indices(second)) == list(range(20))
    assert get_indices(first) != get_indices(second)
    assert len({value for batch in first + second for value in batch[0][1:]}) == 120


def test_default_seed_comes_from_generator_or_global_generator():
    def read_epoch(global_seed, generator_seed=None):
        torch.manual_seed(global_seed)
        generator = generator_seed and torch.Generator().manual_seed(generator_seed)
        return take_batches(make_loader(shuffle=True, generator=generator), 10)

    assert read_epoch(1) == read_epoch(1) != read_epoch(2)
    assert read_epoch(1, 5) == read_epoch(2, 5) != read_epoch(2, 6)


@pytest.mark.parametrize("workers", [0, 1])
def test_loading_preserves_global_random_state(workers):
    loader = make_loader(4, sampler=torch.utils.data.RandomSampler(range(4)), num_workers=workers)
    seed_globals(3)
    expected = [draw_noise() for _ in range(7)]
    seed_globals(3)
    drawn = []
    for _ in range(7):
        # One normal deviate at a time: after every other draw, NumPy caches a second one.
        drawn.append(draw_noise())
        next(loader)
        list(loader)
        loader.load_state_dict(loader.state_dict())
    assert drawn == expected


@pytest.mark.parametrize("workers", [0, 1])
def test_custom_numpy_bit_generator_is_preserved_and_changes_no_batch(workers):
    expected, default = list(make_loader(seed=1)), np.random.get_bit_generator()
    np.random.set_bit_generator(np.random.PCG64(7))
    try:
        assert list(make_loader(seed=1, num_workers=workers)) == expected
        assert np.random.rand() == np.random.RandomState(np.random.PCG64(7)).rand()
    finally:
        np.random.set_bit_generator(default)


def test_augmentation_depends_on_global_and_sampler_seeds():
    def read_first_batch(global_seed, sampler_seed):
        torch.manual_seed(global_seed)
        sampler = DistributedSampler(range(4), 2, 0, shuffle=False, seed=sampler_seed)
        return tuple(next(make_loader(sampler=sampler)))

    assert len({read_first_batch(*seeds) for seeds in [(1, 0), (1, 0), (2, 0), (1, 1)]}) == 3


def test_nested_loader_preserves_outer_augmentation():
    inner = make_loader(3, seed=0)

    def read_inner_loader(_):
        next(inner)
        return draw_noise()

    plain = make_loader(TransformDataset(range(3), lambda _: draw_noise()), seed=1)
    assert take_batches(
        make_loader(TransformDataset(range(3), read_inner_loader), seed=1), 3
    ) == take_batches(plain, 3)


@pytest.mark.parametrize("workers", [0, 1])
def test_for_loop_yields_complete_epoch_and_preserves_position(workers):
    expected = take_batches(make_loader(shuffle=True, seed=1), 15)
    loader = make_loader(
        shuffle=True, seed=1, num_workers=workers, persistent_workers=bool(workers)
    )
    batches = take_batches(loader, 4)
    for source in (loader, copy.copy(loader)):
        assert sorted(get_indices(source)) == list(range(10))
        assert (loader.epoch, loader.current_position) == (0, 4)
    assert batches + take_batches(loader, 11) == expected


def test_for_loops_differ_and_resume():
    loader, resumed = make_loader(20, shuffle=True), make_loader(20, shuffle=True)
    first = list(loader)
    resumed.load_state_dict(loader.state_dict())
    second = list(loader)
    assert get_indices(first) != get_indices(second)
    assert list(resumed) == second


@pytest.mark.parametrize("copy_loader", [copy.copy, copy.deepcopy])
def test_copy_advances_independently(copy_loader):
    loader = make_loader(shuffle=True, num_workers=1)
    take_batches(loader, 3)
    duplicate = copy_loader(loader)
    assert take_batches(duplicate, 9) == take_batches(loader, 9)


def test_loop_after_reset_advances_counters_and_repeats():
    loader = make_loader(4)
    take_batches(loader, 6)
    loader.reset()
    first = [(batch, loader.epoch_detail) for batch in loader]
    assert [detail for _, detail in first] == [0.25, 0.5, 0.75, 1.0]
    loader.reset()
    assert [(batch, loader.epoch_detail) for batch in loader] == first


def test_assigned_counters_move_loader():
    loader = make_loader()
    loader.epoch, loader.current_position = 2, 7
    assert (get_indices([next(loader)]), loader.epoch_detail) == ([7], 2.8)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_workers": 2, "persistent_workers": True},
        {"sampler": range(20)},
        {"batch_sampler": [[i] for i in range(20)]},
    ],
)
def test_start_shuffle_applies_from_next_epoch(options):
    loader = make_loader(20, seed=0, **options)
    batches = take_batches(loader, 5)
    loader.start_shuffle()
    batches += take_batches(loader, 17)
    loader.start_shuffle()
    order = get_indices(batches + take_batches(loader, 18))
    assert order[:20] == sorted(order[20:]) == list(range(20)) != order[20:]


def test_start_shuffle_applies_immediately_between_epochs():
    loader = make_loader(20, seed=0)
    loader.start_shuffle()
    assert loader.kwargs["shuffle"]
    assert isinstance(loader.loader, DataLoader)
    assert take_batches(loader, 20) == take_batches(make_loader(20, seed=0, shuffle=True), 20)


@pytest.mark.parametrize(
    "batch_sampler", [[[i, i + 1] for i in range(0, 20, 2)], BatchSampler(range(20), 2, False)]
)
def test_start_shuffle_preserves_batch_sampler_batches(batch_sampler):
    loader = make_loader(20, seed=0, batch_sampler=batch_sampler)
    loader.start_shuffle()
    batches = [get_indices([batch]) for batch in take_batches(loader, 10)]
    assert batches != sorted(batches) == list(batch_sampler)


def test_assigned_loader_and_kwargs_apply_from_next_epoch():
    loader = make_loader(4)
    next(loader)
    loader.loader = DataLoader(NoisyDataset(6), batch_size=3, collate_fn=list)
    assert [len(batch) for batch in take_batches(loader, 5)] == [1, 1, 1, 3, 3]
    loader.kwargs["batch_size"] = 4
    loader.start_shuffle()
    assert (len(next(loader)), loader.epoch) == (4, 3)


def test_set_epoch_reaches_every_nested_sampler():
    class ChainedSampler:
        def __init__(self):
            self.samplers = [DistributedSampler(range(2), 1, 0) for _ in range(2)]

        def __iter__(self):
            return (index for sampler in self.samplers for index in sampler)

    chained = ChainedSampler()
    take_batches(make_loader(sampler=chained), 9)
    assert [sampler.epoch for sampler in chained.samplers] == [2, 2]


def test_keep_sorted_disables_distributed_sampler_shuffling():
    sampler = DistributedSampler(range(20), num_replicas=2, rank=1)
    loader = make_loader(20, sampler=sampler)
    loader.keep_sorted()
    assert get_indices(take_batches(loader, 10)) == list(range(1, 20, 2))
    loader.start_shuffle()
    assert sorted(get_indices(take_batches(loader, 10))) == sorted(sampler) != list(range(1, 20, 2))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    ("failure", "error_type"), [(KeyError("x"), KeyError), (StopIteration(), RuntimeError)]
)
def test_dataset_error_propagates_and_consumes_one_batch(workers, failure, error_type):
    loader = make_loader(NoisyDataset(3, failures={2: failure}), num_workers=workers)
    for epoch in (1, 2):
        assert get_indices(take_batches(loader, 2)) == [0, 1]
        with pytest.raises(error_type):
            next(loader)
        assert loader.epoch_detail == epoch
    with pytest.raises(error_type):
        list(loader)


def test_keyboard_interrupt_consumes_no_batch():
    dataset = NoisyDataset(3, failures={1: KeyboardInterrupt()})
    loader = make_loader(dataset)
    next(loader)
    with pytest.raises(KeyboardInterrupt):
        next(loader)
    dataset.failures.clear()
    assert get_indices(take_batches(loader, 2)) == [1, 2]


@pytest.mark.parametrize(
    ("size", "options"), [(0, {}), (3, {"sampler": []}), (3, {"batch_size": 4, "drop_last": True})]
)
def test_constructor_raises_without_batches(size, options):
    with pytest.raises(ValueError, match="empty"):
        make_loader(size, **options)


def test_infinite_sampler_raises():
    class InfiniteSampler:
        def __len__(self):
            return 3

        def __iter__(self):
            return iter(int, 1)

    with pytest.raises(ValueError, match="InfiniteSampler yielded more than"):
        next(make_loader(sampler=InfiniteSampler()))


@pytest.mark.parametrize("batch_size", [None, 2])
def test_next_batch_getter_returns_next_utterances_without_workers(batch_size):
    def attach_next_batch(batch):
        return batch, next_batch_getter.get()()

    dataset = TransformDataset([[(f"u{n}", {})] for n in range(6)], attach_next_batch)
    loader = make_loader(dataset, batch_size=batch_size, shuffle=True)
    batches = [[batch] if batch_size is None else batch for batch in loader]
    read = [[pair for pairs, _ in batch for pair in pairs] for batch in batches]
    assert [batch[0][1] for batch in batches] == [*read[1:], []]
    assert next_batch_getter.get()() == []


@pytest.mark.parametrize(
    "documented_class",
    [
        ChainerDataLoader,
        samplers.DynamicItemDataset,
        samplers.PaddedBatch,
        samplers.SaveableDataLoader,
    ],
)
def test_docstring_example_passes(documented_class):
    names = vars(inspect.getmodule(documented_class))
    example = doctest.DocTestParser().get_doctest(
        documented_class.__doc__, dict(names), documented_class.__name__, None, 0
    )
    failed, tried = doctest.DocTestRunner().run(example)
    assert failed == 0 < tried


def test_getitems_is_used_if_defined():
    class GetitemsDataset(NoisyDataset):
        def __getitems__(self, indices):
            return [sum(indices)]

    assert take_batches(make_loader(GetitemsDataset(4), batch_size=2), 2) == [[1], [5]]


def test_distributed_without_process_group_raises():
    with pytest.raises(RuntimeError, match="torchrun"):
        make_loader(distributed=True)
