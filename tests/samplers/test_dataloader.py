import pytest
import torch
import torch.distributed as dist
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

from chainer_compat import samplers
from chainer_compat.samplers import (
    DynamicItemDataset,
    PaddedBatch,
    ReproducibleRandomSampler,
    SaveableDataLoader,
    SortedBucketingSampler,
    distributed_loader_specifics,
    make_dataloader,
)
from tests.samplers.originals import load_speechbrain

ITEMS = range(11)


class ItemStream(IterableDataset):
    def __iter__(self):
        return iter(ITEMS)


def make_dataset(package):
    data = {f"utt{n}": {"n": n} for n in range(1, 12)}
    items = [{"func": torch.arange, "takes": "n", "provides": "wav"}]
    return package.DynamicItemDataset(data, items, ["id", "wav"])


def list_contents(batches):
    return [(b.id, b.wav.data.tolist(), b.wav.lengths.tolist()) for b in batches]


@pytest.mark.parametrize("global_seed", ["", "7"])
@pytest.mark.parametrize("options", [{}, {"shuffle": True}, {"shuffle": True, "num_workers": 1}])
def test_make_dataloader_matches_speechbrain(options, global_seed, monkeypatch):
    monkeypatch.setenv("SB_GLOBAL_SEED", global_seed)
    if not global_seed:
        monkeypatch.delenv("SB_GLOBAL_SEED")
    actual = make_dataloader(make_dataset(samplers), batch_size=3, **options)
    options = options | {"num_workers": 0}
    original = load_speechbrain().make_dataloader(
        make_dataset(load_speechbrain()), batch_size=3, **options
    )
    assert list_contents(actual) == list_contents(original)


def test_loader_resumes_mid_epoch():
    def make_loader():
        loader = make_dataloader(make_dataset(samplers), batch_size=3, shuffle=True)
        loader.sampler.set_epoch(2)
        return loader

    first, second = make_loader(), make_loader()
    batches = iter(first)
    next(batches)
    second.load_state_dict(first.state_dict())
    assert list_contents(second) == list_contents(batches) == list_contents(make_loader())[1:]


def test_dataset_type_selects_loader_and_collate_fn():
    dataset = DynamicItemDataset({"a": {}}, output_keys=["id"])
    assert type(make_dataloader(ItemStream())) is DataLoader
    assert type(make_dataloader(ITEMS)) is SaveableDataLoader
    assert type(next(iter(make_dataloader(dataset)))) is PaddedBatch
    assert list(make_dataloader(dataset, collate_fn=list)) == [[{"id": "a"}]]


@pytest.mark.parametrize("name", ["sampler", "batch_sampler"])
def test_shuffle_with_sampler_raises_error(name):
    with pytest.raises(ValueError, match=f"shuffle=True .* a {name}"):
        make_dataloader(ITEMS, shuffle=True, **{name: [0]})


class TestDistributedLoaderSpecifics:
    @pytest.fixture
    def three_ranks(self):
        from torch.testing._internal.distributed import fake_pg  # noqa: F401 (adds the backend)

        dist.init_process_group("fake", rank=0, world_size=3, store=dist.HashStore())
        yield
        dist.destroy_process_group()

    @staticmethod
    def list_batches(package, rank, kwargs):
        kwargs = package.distributed_loader_specifics(True, rank, ITEMS, kwargs)
        return list(DataLoader(ITEMS, collate_fn=list, **kwargs))

    @pytest.mark.parametrize("rank", range(3))
    @pytest.mark.parametrize(
        "kwargs",
        [
            {"batch_size": 2, "shuffle": True},
            {"batch_size": 2, "shuffle": True, "drop_last": True},
            {"batch_size": 2, "sampler": ReproducibleRandomSampler(ITEMS)},
            {"sampler": ReproducibleRandomSampler(ITEMS), "shuffle": True, "drop_last": True},
        ],
    )
    def test_result_matches_speechbrain_without_modifying_kwargs(self, three_ranks, rank, kwargs):
        before = dict(kwargs)
        assert self.list_batches(samplers, rank, kwargs) == self.list_batches(
            load_speechbrain(), rank, {**kwargs}
        )
        assert kwargs == before

    def test_order_is_kept_without_shuffle(self, three_ranks):
        assert self.list_batches(samplers, 1, {"batch_size": 2}) == [[1, 4], [7, 10]]
        kwargs = {"batch_sampler": SortedBucketingSampler(ITEMS, 3)}
        assert self.list_batches(samplers, 1, kwargs) == [[7, 6, 5], [10, 9, 8]]
        assert self.list_batches(samplers, 1, kwargs | {"drop_last": True}) == [[7, 6, 5]]

    def test_batches_are_shuffled_as_in_speechbrain_with_shuffle(self, three_ranks):
        kwargs = {"batch_sampler": SortedBucketingSampler(ITEMS, 2)}
        actual = self.list_batches(samplers, 2, kwargs | {"shuffle": True})
        assert actual == self.list_batches(load_speechbrain(), 2, kwargs)

    def test_distributed_sampler_is_not_sharded_again(self, three_ranks):
        kwargs = {"sampler": DistributedSampler(ITEMS, 3, 1)}
        assert distributed_loader_specifics(True, 1, ITEMS, kwargs) == kwargs

    def test_nested_distributed_sampler_is_not_sharded_again(self, three_ranks):
        kwargs = {"batch_sampler": BatchSampler(DistributedSampler(ITEMS, 3, 1, False), 2, False)}
        assert self.list_batches(samplers, 1, kwargs) == [[1, 4], [7, 10]]

    def test_set_epoch_reaches_sampler_inside_batch_sampler(self, three_ranks):
        batched = BatchSampler(ReproducibleRandomSampler(ITEMS), 2, False)
        kwargs = distributed_loader_specifics(True, 0, ITEMS, {"batch_sampler": batched})
        kwargs["batch_sampler"].set_epoch(5)
        order = list(ReproducibleRandomSampler(ITEMS, epoch=5))
        assert list(kwargs["batch_sampler"]) == [order[0:2], order[6:8]]

    def test_kwargs_are_copied_unchanged_for_one_process_or_iterable_dataset(self):
        kwargs = {"shuffle": True}
        returned = distributed_loader_specifics(False, 0, ITEMS, kwargs)
        assert returned == kwargs
        assert returned is not kwargs
        with pytest.warns(UserWarning, match="IterableDataset"):
            assert distributed_loader_specifics(True, 0, ItemStream(), kwargs) == kwargs

    def test_missing_process_group_error_mentions_torchrun(self):
        with pytest.raises(ValueError, match="torchrun"):
            distributed_loader_specifics(True, 0, ITEMS, {})
