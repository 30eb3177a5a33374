"""Samplers that store their state in each of the common ways.

The stored states contain their attribute names and the keys of `SAMPLER_OPTIONS`.
"""

import io
import random
from collections import defaultdict

import numpy as np
import torch
from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler, WeightedRandomSampler

SIZE = 7


class InPlaceShuffleSampler:
    def __init__(self, buckets=([0, 1, 2], [3, 4], [5, 6])):
        self.buckets = [list(bucket) for bucket in buckets]
        self.source = "train"

    def __iter__(self):
        random.shuffle(self.buckets)
        for bucket in self.buckets:
            np.random.shuffle(bucket)
        return iter(self.buckets)


class EpochCountingSampler:
    def __init__(self):
        self.passes = 0

    def __iter__(self):
        self.passes += 1
        return iter(np.random.default_rng(self.passes).permutation(SIZE))


class MultiGeneratorSampler:
    def __init__(self):
        self.python, self.old, self.new = (
            random.Random(),
            np.random.RandomState(),
            np.random.default_rng(),
        )

    def __iter__(self):
        yield self.python.randrange(SIZE)
        yield from (self.old.randint(SIZE), self.new.integers(SIZE))


class VariableLengthSampler:
    def set_epoch(self, epoch):
        self._length = 2 + epoch % 3

    def __iter__(self):
        return iter(range(self._length))


class StateDictSampler:
    def __init__(self):
        self._hidden = type("Hidden", (), {"offset": 0})

    def __iter__(self):
        self._hidden.offset += 3
        return ((self._hidden.offset + i) % SIZE for i in range(4))

    def state_dict(self):
        return {"offset": np.int64(self._hidden.offset), "extras": (2**100, torch.ones(2))}

    def load_state_dict(self, state):
        self._hidden.offset = int(state["offset"])


class LazySampler:
    def __init__(self):
        self.rng = None
        self.buckets = defaultdict(list, short=[0, 1, 2], long=[3, 4, 5, 6])

    def __iter__(self):
        self.rng = self.rng or np.random.default_rng(random.getrandbits(32))
        self.turn = getattr(self, "turn", 0) + 1
        for bucket in self.buckets.values():
            self.rng.shuffle(bucket)
            yield bucket[self.turn % 2 :]


class AlternatingSampler:
    def __init__(self):
        self.direction, self.name = "up", "never changes"
        self.items = list(range(SIZE))

    def __iter__(self):
        self.direction = {"up": "down", "down": "up"}[self.direction]
        return iter(sorted(self.items, reverse=self.direction == "down"))


def make_random_generator():
    return torch.Generator().manual_seed(random.getrandbits(32))


SAMPLER_OPTIONS = {
    "sequential": lambda: {"batch_size": 2},
    "shuffled": lambda: {"batch_size": 2, "shuffle": True, "drop_last": True},
    "random sampler": lambda: {"sampler": RandomSampler(range(SIZE))},
    "own generator": lambda: {
        "batch_sampler": BatchSampler(
            WeightedRandomSampler([1.0] * SIZE, 5, generator=make_random_generator()), 2, False
        )
    },
    "distributed sampler": lambda: {"sampler": DistributedSampler(range(SIZE), 2, 1)},
    "shuffles in place": lambda: {"batch_sampler": InPlaceShuffleSampler()},
    "counts its epochs": lambda: {"sampler": EpochCountingSampler(), "batch_size": 3},
    "owns generators": lambda: {"sampler": MultiGeneratorSampler()},
    "builds itself lazily": lambda: {"batch_sampler": LazySampler()},
    "keeps a string": lambda: {"sampler": AlternatingSampler()},
    "grows": lambda: {"sampler": VariableLengthSampler()},
    "state_dict": lambda: {"sampler": StateDictSampler()},
}


def round_trip_state(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)
