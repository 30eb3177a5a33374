import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset
from torch.utils.data.datapipes.iter import IterableWrapper

from tests.loader.support import (
    NoisyIterableDataset,
    get_indices,
    make_loader,
    take_batches,
    trace_batches,
)


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize(
    "workers", [{}, {"num_workers": 2}, {"num_workers": 3, "persistent_workers": True}]
)
def test_epochs_match_torch_batches(workers, drop_last):
    options = {"batch_size": 3, "drop_last": drop_last, "collate_fn": list, **workers}
    expected = [get_indices([batch]) for batch in DataLoader(NoisyIterableDataset(14), **options)]
    loader = make_loader(NoisyIterableDataset(14), **options)
    for epoch in (1, 2):
        assert [get_indices([batch]) for batch in take_batches(loader, len(expected))] == expected
        assert loader.epoch_detail == epoch


@pytest.mark.parametrize("stop", [0, 2, 5, 6, 8])
@pytest.mark.parametrize(("saved_workers", "resumed_workers"), [(0, 2), (2, 0)])
def test_resume_is_exact_with_other_worker_count(stop, saved_workers, resumed_workers):
    uninterrupted = make_loader(NoisyIterableDataset(14), batch_size=3, num_workers=saved_workers)
    take_batches(uninterrupted, stop)
    resumed = make_loader(NoisyIterableDataset(14), batch_size=3, num_workers=resumed_workers)
    resumed.load_state_dict(uninterrupted.state_dict())
    assert trace_batches(resumed, 8) == trace_batches(uninterrupted, 8)


def test_collate_error_consumes_one_batch():
    loader = make_loader(NoisyIterableDataset(3), collate_fn=lambda items: 1 / (items[0][0] - 1))
    assert next(loader) == -1
    with pytest.raises(ZeroDivisionError):
        next(loader)
    assert (next(loader), loader.epoch) == (1, 1)


def test_persistent_workers_receive_set_epoch():
    class EpochDataset(NoisyIterableDataset):
        def set_epoch(self, epoch):
            self.epoch = epoch

        def __iter__(self):
            return iter([self.epoch] * self.size)

    with make_loader(EpochDataset(2), num_workers=1, persistent_workers=True) as loader:
        assert take_batches(loader, 6) == [[0], [0], [1], [1], [2], [2]]


def test_read_ahead_preserves_reused_buffer():
    class BufferReusingDataset(NoisyIterableDataset):
        def __iter__(self):
            buffer = torch.zeros(())
            return (buffer.fill_(value) for value in range(self.size))

    assert [batch[0].item() for batch in make_loader(BufferReusingDataset(4))] == [0, 1, 2, 3]


def test_datapipe_with_several_workers_raises():
    with pytest.raises(ValueError, match="DataPipe"):
        make_loader(IterableWrapper(range(8)).sharding_filter(), num_workers=2)


def test_dataset_without_len_raises():
    class UnsizedDataset(IterableDataset):
        def __iter__(self):
            return iter(range(3))

    with pytest.raises(TypeError, match="epoch_detail"):
        make_loader(UnsizedDataset())


def test_load_raises_if_length_changed_mid_epoch():
    loader = make_loader(NoisyIterableDataset(9))
    take_batches(loader, 2)
    with pytest.raises(ValueError, match=r"9 items.* 8 items"):
        make_loader(NoisyIterableDataset(8)).load_state_dict(loader.state_dict())
