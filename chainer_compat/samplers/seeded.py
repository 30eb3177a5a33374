"""The base class for samplers whose order depends only on a seed and an epoch."""

import numpy as np
import torch
from torch.utils.data import Sampler

from chainer_compat.samplers.validation import check_integer


class SeededSampler[T](Sampler[T]):
    """Each iteration draws from a new generator, seeded with `seed + epoch`."""

    def __init__(self, seed: int, epoch: int = 0) -> None:
        self.seed = check_integer("seed", seed)
        self.epoch = check_integer("epoch", epoch)

    def set_epoch(self, epoch: int) -> None:
        """Set the `epoch` that seeds later iterations."""
        self.epoch = check_integer("epoch", epoch)


def make_epoch_generator(seed: int, epoch: int) -> torch.Generator:
    # torch wraps negative seeds in the same way, but rejects seeds above 64 bits.
    return torch.Generator().manual_seed((seed + epoch) % 2**64)


def draw_permutation(count: int, generator: torch.Generator) -> np.ndarray:
    # `device` is explicit because the default device may be a GPU.
    return torch.randperm(count, generator=generator, device="cpu").numpy()
