from collections import Counter

import pytest
import torch

from tests.distributed.launch import launch_job
from tests.distributed.loader_job import LOADERS, SIZE, SORTABLE_LOADERS, make_manual_loaders
from tests.loader.support import get_indices


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    """Return each rank's record for three jobs, each of which also resumes the previous job."""
    records, previous = [], []
    for ranks in (2, 3, 2):
        output_directory = tmp_path_factory.mktemp("job")
        result = launch_job(ranks, "loader_job", output_directory, *previous)
        assert result.returncode == 0, result.stderr
        records.append([torch.load(output_directory / str(rank)) for rank in range(ranks)])
        previous = [output_directory]
    return records


@pytest.fixture(params=[0, 1], ids=["2 ranks", "3 ranks"])
def job(request, jobs):
    return jobs[request.param]


def get_rank_values(job, name, key):
    return [record["loaders"][name][key] for record in job]


def interleave_shards(shards):
    """Return all ranks' batches in step order."""
    return [batch for batches in zip(*shards, strict=True) for batch in batches]


@pytest.mark.parametrize("name", LOADERS)
def test_ranks_cover_epoch_with_equal_step_counts(job, name):
    shards = get_rank_values(job, name, "first")
    assert {len(shard) for shard in shards} == set(get_rank_values(job, name, "length"))
    batches = interleave_shards(shards)
    assert set(get_indices(batches)) == set(range(SIZE))
    before_padding = get_indices(batches[: -len(job)])
    assert len(set(before_padding)) == len(before_padding)
    assert len({batch[0][1:] for batch in batches}) == len(batches)

    later = interleave_shards([after[1] for after in get_rank_values(job, name, "after")])
    assert get_indices(later) != get_indices(batches)


@pytest.mark.parametrize("name", LOADERS)
def test_rank_0_state_resumes_every_rank(job, name):
    assert get_rank_values(job, name, "resumed") == get_rank_values(job, name, "after")


@pytest.mark.parametrize("name", LOADERS)
@pytest.mark.parametrize("first", [0, 1], ids=["2 to 3", "3 to 2"])
def test_resume_with_other_world_size_yields_remaining_batches(jobs, name, first):
    old, new = jobs[first], jobs[first + 1]
    remaining = [
        get_indices([b])
        for b in interleave_shards([after[0] for after in get_rank_values(old, name, "after")])
    ]
    actual = [
        get_indices([batch]) for batch in interleave_shards(get_rank_values(new, name, "resized"))
    ]
    common = min(len(remaining), len(actual))
    assert actual[:common] == remaining[:common]
    assert len(remaining) - len(old) < common > len(actual) - len(new)
    before = get_indices(interleave_shards(get_rank_values(old, name, "before")))
    assert {*before, *(index for batch in actual for index in batch)} == set(range(SIZE))
    assert set(get_indices(interleave_shards(get_rank_values(new, name, "after resizing")))) == set(
        range(SIZE)
    )


@pytest.mark.parametrize("name", SORTABLE_LOADERS)
def test_epochs_are_sorted_across_ranks_until_start_shuffle(job, name):
    epochs = [interleave_shards([record["sortagrad"][name][e] for record in job]) for e in range(3)]
    first, second, third = ([batch[0][0] for batch in epoch] for epoch in epochs)
    assert first[:24] == second[:24] == list(range(24)) != third[:24]
    assert set(get_indices(epochs[2])) == set(range(SIZE))


@pytest.mark.parametrize("size", [SIZE, 1])
@pytest.mark.parametrize("loop_index", [0, 1], ids=["after reset", "plain"])
def test_validation_yields_every_batch_once(job, size, loop_index):
    indices = [i for record in job for i in get_indices(record["validation"][size][loop_index])]
    assert Counter(indices) == Counter(range(size))


def test_invalid_configuration_raises_on_every_rank(job):
    for record in job:
        assert f"([{SIZE}, {SIZE + 1}" in record["other data"]
        assert "same order on every rank" in record["other order"]
        assert "DistributedSampler would each split" in record["split twice"]


def test_wrapped_sampler_raises_if_order_differs_between_ranks(job):
    for shards in zip(*(record["wrapped"]["same seed"] for record in job), strict=True):
        assert sorted(interleave_shards(shards)) == list(range(24))
    has_error = ["use one seed" in record["wrapped"]["different seeds"] for record in job]
    assert sum(has_error) == len(job) - 1  # All except the first rank to iterate it.


@pytest.mark.parametrize("name", make_manual_loaders(0, 1))
def test_manually_sharded_ranks_resume_from_rank_0_state(job, name):
    for record in job:
        assert record["manual"][name]["resumed"] == record["manual"][name]["after"]


each_split = pytest.mark.parametrize("split", ["distributed", "sampler", "manual"])


@each_split
def test_global_seed_determines_augmentation_and_dropout(job, split):
    for record in job:
        first, same, other = record["seeds"][split]
        assert first == same
        for step, other_step in zip(first, other, strict=True):
            assert step["batch"][0][1:] != other_step["batch"][0][1:]
            assert step["dropout"] != other_step["dropout"]


@each_split
def test_ranks_differ_in_dropout_and_share_gradient_noise(job, split):
    steps = list(zip(*(record["seeds"][split][0] for record in job), strict=True))
    assert len({rank["dropout"] for step in steps for rank in step}) == len(steps) * len(job)
    assert all(len({rank["noise"] for rank in step}) == 1 for step in steps)
    assert len({step[0]["noise"] for step in steps}) == len(steps)


@pytest.mark.parametrize("loader", [0, 1], ids=["ChainerDataLoader", "SaveableDataLoader"])
def test_accelerate_shards_loader_across_ranks(job, loader):
    assert sorted(i for record in job for i in record["accelerate"][loader]) == list(range(24))
