"""The per-rank job of test_loaders.py, which records observations and asserts nothing."""

import sys
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch.utils.data import (
    BatchSampler,
    DistributedSampler,
    RandomSampler,
    Subset,
    SubsetRandomSampler,
)

from chainer_compat import ChainerDataLoader, ShufflingEnabler
from chainer_compat.samplers import (
    CustomBatchSampler,
    DistributedSamplerWrapper,
    ReproducibleRandomSampler,
    SortedBucketingSampler,
    distributed_loader_specifics,
    make_dataloader,
)
from tests.distributed.launch import end_job
from tests.loader.support import NoisyDataset, make_loader, seed_globals, take_batches

SIZE = 25
STOP_STEP = 2
LENGTHS = list(range(100, 100 + SIZE))


def make_random_generator():
    return torch.Generator().manual_seed(np.random.randint(1000))


def make_specifics(**options):
    return distributed_loader_specifics(True, dist.get_rank(), NoisyDataset(SIZE), options)


LOADERS = {
    "distributed": lambda: {"distributed": True, "shuffle": True, "batch_size": 2},
    "distributed from a sampler": lambda: {
        "distributed": True,
        "sampler": RandomSampler(range(SIZE), generator=make_random_generator()),
    },
    "DistributedSampler": lambda: {"sampler": DistributedSampler(range(SIZE))},
    "batched DistributedSampler": lambda: {
        "batch_sampler": BatchSampler(DistributedSampler(range(SIZE)), 2, False)
    },
    "DistributedSamplerWrapper": lambda: {
        "sampler": DistributedSamplerWrapper(ReproducibleRandomSampler(range(SIZE)))
    },
    "specifics": lambda: make_specifics(shuffle=True, batch_size=2),
    "specifics of batches": lambda: make_specifics(
        batch_sampler=SortedBucketingSampler(LENGTHS, 2, shuffle=True)
    ),
    "CustomBatchSampler": lambda: {
        "batch_sampler": CustomBatchSampler(
            {"xlen": LENGTHS, "ylen": LENGTHS}, True, 2, shuffle_bucket=True
        )
    },
}
SORTABLE_LOADERS = {
    "distributed": lambda: {"distributed": True},
    "DistributedSampler": lambda: {"sampler": DistributedSampler(range(SIZE))},
    "DistributedSamplerWrapper": lambda: {"sampler": DistributedSamplerWrapper(range(SIZE))},
    "specifics": lambda: make_specifics(shuffle=True),
    "CustomBatchSampler": lambda: {
        "batch_sampler": CustomBatchSampler({"xlen": LENGTHS, "ylen": LENGTHS}, True, 1)
    },
}


def finish_epoch(loader):
    epoch, batches = loader.epoch, []
    while loader.epoch == epoch:
        batches.append(next(loader))
    return batches


def broadcast_value(value):
    objects = [value]
    dist.broadcast_object_list(objects)
    return objects[0]


def observe_resume(options, previous):
    loader = make_loader(SIZE, **options())
    record = {
        "length": len(loader),
        "first": finish_epoch(loader),
        "before": take_batches(loader, STOP_STEP),
    }
    record["state"] = broadcast_value(loader.state_dict())
    record["after"] = [finish_epoch(loader), finish_epoch(loader)]

    resumed = make_loader(SIZE, **options())
    resumed.load_state_dict(record["state"])
    record["resumed"] = [finish_epoch(resumed), finish_epoch(resumed)]

    if previous:
        # One step after the change of world size, resume from rank 0's state a second time.
        resized, reloaded = make_loader(SIZE, **options()), make_loader(SIZE, **options())
        resized.load_state_dict(previous["state"])
        step = take_batches(resized, 1)
        reloaded.load_state_dict(broadcast_value(resized.state_dict()))
        record["resized"] = step + finish_epoch(reloaded)
        record["after resizing"] = finish_epoch(reloaded)
    return record


def observe_sortagrad(options):
    loader = make_loader(SIZE, **options())
    enabler = ShufflingEnabler([loader])
    epochs = [finish_epoch(loader), finish_epoch(loader)]
    enabler(None)
    return [*epochs, finish_epoch(loader)]


def run_validation(size, workers):
    with make_loader(size, distributed=True, pad=False, num_workers=workers) as loader:
        loader.reset()
        return [list(loader), list(loader)]


def capture_error(**options):
    try:
        make_loader(distributed=True, **options)
    except ValueError as error:
        return str(error)
    return None


def iterate_wrapped_sampler(seed):
    """Return two epochs of a wrapped sampler that has its own generator, or the error message."""
    inner = RandomSampler(range(24), generator=torch.Generator().manual_seed(seed))
    wrapper = DistributedSamplerWrapper(inner)
    try:
        return [list(wrapper), list(wrapper)]
    except ValueError as error:
        return str(error)


def make_manual_loaders(rank, rank_count):
    """Return factories of manually sharded loaders, whose shards differ in length."""
    shard = range(rank, SIZE, rank_count)
    return {
        "subset": lambda: make_loader(Subset(NoisyDataset(SIZE), shard), shuffle=True),
        "subset with a seed": lambda: make_loader(
            Subset(NoisyDataset(SIZE), shard), shuffle=True, seed=3
        ),
        "generator": lambda: make_loader(
            SIZE, sampler=SubsetRandomSampler(shard, torch.Generator().manual_seed(rank))
        ),
    }


def run_steps(loader, count):
    """Return each step's batch, dropout, and a number drawn after the backward pass."""
    weight, record = torch.ones(1, requires_grad=True), []
    hook = loader.share_gradient_noise([weight])
    for _ in range(count):
        loader.seed_model()
        batch = next(loader)
        dropout = torch.rand(1 + batch[0][0])
        (weight * dropout).sum().backward()
        record.append({"batch": batch, "dropout": dropout[0].item(), "noise": torch.rand(1).item()})
    hook.remove()
    return record


def observe_manual_sharding(build_loader, rank):
    seed_globals(rank)
    if rank == 0:
        make_loader(range(3))  # Such as a validation loader that other ranks lack.
    loader = build_loader()
    run_steps(loader, 15)
    dist.barrier()
    state = broadcast_value(loader.state_dict())
    seed_globals(100 + rank)
    resumed = build_loader()
    resumed.load_state_dict(state)
    run_steps(resumed, 2)
    reloaded = build_loader()
    reloaded.load_state_dict(broadcast_value(resumed.state_dict()))
    return {"after": run_steps(loader, 17)[2:], "resumed": run_steps(reloaded, 15)}


def observe_seeds(build_loader):
    """Return the steps of two runs with the same seed on every rank, and of one with another."""
    record = []
    for seed in (1, 1, 2):
        seed_globals(seed)
        record.append(run_steps(build_loader(), 15))
    return record


def iterate_with_accelerate():
    accelerator = Accelerator(cpu=True)
    options = {"batch_size": 2, "shuffle": True, "collate_fn": list}
    loaders = ChainerDataLoader(range(24), **options), make_dataloader(range(24), **options)
    return [[i for batch in accelerator.prepare(each) for i in batch] for each in loaders]


def main(output_directory, previous_directory=None):
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    seed_globals(rank)
    previous = torch.load(Path(previous_directory, "0"))["loaders"] if previous_directory else {}
    manual_loaders = make_manual_loaders(rank, dist.get_world_size())
    record = {
        "loaders": {
            name: observe_resume(options, previous.get(name)) for name, options in LOADERS.items()
        },
        "sortagrad": {
            name: observe_sortagrad(options) for name, options in SORTABLE_LOADERS.items()
        },
        "validation": {SIZE: run_validation(SIZE, 1), 1: run_validation(1, 0)},
        "manual": {
            name: observe_manual_sharding(build_loader, rank)
            for name, build_loader in manual_loaders.items()
        },
        "seeds": {
            "distributed": observe_seeds(lambda: make_loader(SIZE, distributed=True)),
            "sampler": observe_seeds(
                lambda: make_loader(SIZE, sampler=DistributedSampler(range(SIZE)))
            ),
            "manual": observe_seeds(manual_loaders["subset"]),
        },
        "other data": capture_error(dataset=SIZE + rank),
        "other order": capture_error(sampler=np.random.RandomState(rank).permutation(10).tolist()),
        "wrapped": {
            "same seed": iterate_wrapped_sampler(0),
            "different seeds": iterate_wrapped_sampler(rank),
        },
        "split twice": capture_error(sampler=DistributedSampler(range(10))),
    }
    record["accelerate"] = iterate_with_accelerate()
    torch.save(record, Path(output_directory, str(rank)))
    end_job()


if __name__ == "__main__":
    main(*sys.argv[1:])
