import multiprocessing
import pickle

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler

from chainer_compat.samplers.speechbrain.saveable import SaveableDataLoader
from tests.loader.support import NoisyDataset, NoisyIterableDataset, get_indices


def make_loader(dataset=None, **options):
    dataset = NoisyDataset(8) if dataset is None else dataset
    sampler = DistributedSampler(dataset, num_replicas=1, rank=0)
    return SaveableDataLoader(dataset, 2, sampler=sampler, collate_fn=list, **options)


def run_epochs(loader, first_epoch, on_batch=lambda step: None):
    batches = []
    for epoch in range(first_epoch, 3):
        loader.sampler.set_epoch(epoch)
        for batch in loader:
            batches.append(batch)
            on_batch(len(batches))
    return batches


def test_batches_match_torch_dataloader():
    loader = make_loader()
    plain = DataLoader(NoisyDataset(8), 2, sampler=loader.sampler, collate_fn=list)
    assert isinstance(loader, DataLoader)
    assert len(loader) == 4
    assert get_indices(run_epochs(loader, 0)) == get_indices(run_epochs(plain, 0))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("stop", [1, 4, 7])
def test_state_saved_inside_loop_resumes_exactly(stop, workers, tmp_path):
    uninterrupted, dataset = make_loader(), NoisyDataset(8)
    expected = run_epochs(
        uninterrupted,
        0,
        lambda step: step == stop and torch.save(uninterrupted.state_dict(), tmp_path / "s"),
    )
    resumed = make_loader(dataset, num_workers=workers)
    resumed.load_state_dict(torch.load(tmp_path / "s", weights_only=True))
    assert run_epochs(resumed, (stop - 1) // 4) == expected[stop:]
    assert dataset.read_indices == ([] if workers else get_indices(expected[stop:]))


def test_state_saved_after_loop_starts_next_epoch():
    uninterrupted, resumed = make_loader(), make_loader()
    list(uninterrupted)
    resumed.load_state_dict(uninterrupted.state_dict())
    assert run_epochs(resumed, 1) == run_epochs(uninterrupted, 1)


def test_abandoned_and_nested_iterators_do_not_shorten_outer_loop():
    loader = make_loader()
    next(iter(loader))
    outer = [(batch, next(iter(loader)))[0] for batch in loader]
    assert sorted(get_indices(outer)) == list(range(8))


def test_concurrent_iterators_have_different_orders():
    loader = SaveableDataLoader(NoisyDataset(20), shuffle=True, collate_fn=list)
    first, second = zip(*zip(loader, loader, strict=True), strict=True)
    assert get_indices(first) != get_indices(second)


def test_load_state_dict_does_not_undo_set_epoch():
    def add_sampler_state_dict(loader):
        sampler = loader.sampler
        sampler.state_dict, sampler.load_state_dict = lambda: sampler.epoch, sampler.set_epoch
        return SaveableDataLoader(loader.dataset, 2, sampler=sampler, collate_fn=list)

    uninterrupted, resumed = (
        add_sampler_state_dict(make_loader()),
        add_sampler_state_dict(make_loader()),
    )
    list(uninterrupted)
    resumed.load_state_dict(uninterrupted.state_dict())
    assert run_epochs(resumed, 1) == run_epochs(uninterrupted, 1)


def test_interrupt_in_first_batch_loses_no_batch():
    loader, resumed = (
        make_loader(NoisyDataset(8, dict.fromkeys(range(8), KeyboardInterrupt()))),
        make_loader(),
    )
    with pytest.raises(KeyboardInterrupt):
        list(loader)
    resumed.load_state_dict(loader.state_dict())
    assert len(list(resumed)) == 4


def test_deleting_loader_stops_workers():
    other_children = set(multiprocessing.active_children())
    loader = make_loader(num_workers=1, persistent_workers=True)
    next(iter(loader))
    del loader
    assert set(multiprocessing.active_children()) <= other_children


def test_loader_with_iterable_dataset_survives_pickling():
    loader = pickle.loads(
        pickle.dumps(SaveableDataLoader(NoisyIterableDataset(3), collate_fn=list))
    )
    assert get_indices(loader) == [0, 1, 2]


def test_empty_dataset_gives_no_batches():
    assert list(SaveableDataLoader([])) == []


def test_wrong_sampler_epoch_raises_error_after_resume():
    loader, resumed = make_loader(), make_loader()
    loader.sampler.set_epoch(2)
    next(iter(loader))
    resumed.load_state_dict(loader.state_dict())
    with pytest.raises(ValueError, match="another order"):
        list(resumed)


@pytest.mark.parametrize(("end_of_epoch", "remaining_count"), [(False, 3), (True, 4)])
def test_speechbrain_hooks_restore_position_only_before_first_iteration(
    end_of_epoch, remaining_count, tmp_path
):
    loader, resumed = make_loader(), make_loader()
    next(iter(loader))
    loader._speechbrain_save(tmp_path / "ckpt")
    resumed._speechbrain_load(tmp_path / "ckpt", end_of_epoch)
    assert len(list(resumed)) == remaining_count
    resumed._speechbrain_load(tmp_path / "ckpt", end_of_epoch)
    assert len(list(resumed)) == 4


@pytest.mark.parametrize(("saved", "remaining_count"), [("None", 4), ("1", 3), ("4", 0)])
def test_speechbrain_checkpoint_file_restores_position(saved, remaining_count, tmp_path):
    (tmp_path / "ckpt").write_text(saved)
    loader = make_loader()
    loader._speechbrain_load(tmp_path / "ckpt", end_of_epoch=False)
    rest, complete = get_indices(loader), get_indices(loader)
    assert rest == complete[8 - 2 * remaining_count :]
