"""Changes that recipes make between epochs, with ESPnet's loader as the oracle."""

import inspect

import pytest
from torch.utils.data import BatchSampler, DataLoader

from chainer_compat import ChainerDataLoader
from tests.originals import load_espnet_module


def edit_kwargs(loader):
    loader.kwargs.update(dataset=range(20, 28), batch_size=8)
    loader.start_shuffle()


def edit_batch_size(loader):
    loader.loader.batch_sampler.batch_size = 4


def assign_loader(loader):
    loader.loader = DataLoader(range(10, 19), batch_size=3)


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("change", [edit_kwargs, edit_batch_size, assign_loader])
def test_change_between_epochs_matches_espnet(change, shuffle):
    def run_epochs(loader_class):
        loader = loader_class(dataset=range(8), batch_size=2, shuffle=shuffle)
        for _ in range(4):
            loader.next()
        change(loader)
        loader.len = len(loader.loader)
        batches = [loader.next().tolist() for _ in range(2 * loader.len)]
        items = [item for batch in batches for item in batch]
        is_shuffled = change is edit_kwargs or (shuffle and change is edit_batch_size)
        return list(map(len, batches)), sorted(items) if is_shuffled else items, loader.epoch

    upstream_class = load_espnet_module("utils.dataset").ChainerDataLoader
    assert run_epochs(ChainerDataLoader) == run_epochs(upstream_class)


@pytest.mark.parametrize(
    ("change", "size", "items"), [(assign_loader, 3, range(10, 19)), (edit_batch_size, 4, range(8))]
)
def test_start_shuffle_preserves_earlier_change(change, size, items):
    loader = ChainerDataLoader(range(8), batch_size=2, seed=0)
    change(loader)
    loader.start_shuffle()
    batches = [loader.next().tolist() for _ in range(len(loader))]
    indices = [item for batch in batches for item in batch]
    assert {len(batch) for batch in batches} == {size}
    assert indices != sorted(indices) == list(items)


def test_batch_size_change_applies_from_next_epoch():
    batch_sampler = BatchSampler(range(8), 2, False)
    loader = ChainerDataLoader(range(8), batch_sampler=batch_sampler)
    loader.next()
    batch_sampler.batch_size = 4
    assert [len(loader.next()) for _ in range(5)] == [2, 2, 2, 4, 4]


def test_next_raises_if_assigned_len_differs():
    loader = ChainerDataLoader(range(8))
    loader.len = 5
    with pytest.raises(ValueError, match=r"set to 5.* 8 batches"):
        loader.next()


def test_signature_extends_torch_dataloader():
    actual, expected = (
        inspect.signature(loader_class).parameters
        for loader_class in (ChainerDataLoader, DataLoader)
    )
    assert list(actual) == [*expected, "seed", "distributed", "pad"]
    assert all(
        (actual[n].default, actual[n].kind) == (p.default, p.kind) for n, p in expected.items()
    )
