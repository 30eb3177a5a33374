"""Datasets and helpers for the loader's tests, in a module that spawned workers can import."""

import random

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset, get_worker_info

from chainer_compat import ChainerDataLoader


def draw_noise():
    return (random.random(), float(np.random.randn()), torch.rand(()).item())


class NoisyDataset(Dataset):
    """Item `i` is `i` and a draw from each global generator."""

    def __init__(self, size, failures=None):
        self.size = size
        self.failures = failures or {}
        self.read_indices = []

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.read_indices.append(index)
        if index in self.failures:
            raise self.failures[index]
        return (int(index), *draw_noise())


class NoisyIterableDataset(IterableDataset):
    """The items of `NoisyDataset`, sharded across the workers."""

    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __iter__(self):
        worker = get_worker_info()
        first, step = (worker.id, worker.num_workers) if worker else (0, 1)
        return ((index, *draw_noise()) for index in range(first, self.size, step))


def make_loader(dataset=10, **options):
    dataset = NoisyDataset(dataset) if isinstance(dataset, int) else dataset
    return ChainerDataLoader(dataset=dataset, **{"collate_fn": list, **options})


def take_batches(loader, count):
    return [next(loader) for _ in range(count)]


def get_indices(batches):
    return [item[0] for batch in batches for item in batch]


def trace_batches(loader, count):
    """Return `count` batches, each with the counters that Chainer reads after it."""
    return [
        (next(loader), loader.epoch_detail, loader.previous_epoch_detail, loader.is_new_epoch)
        for _ in range(count)
    ]


def seed_globals(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
