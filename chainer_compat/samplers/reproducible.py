"""SpeechBrain's ReproducibleRandomSampler."""

from collections.abc import Iterator, Sized
from typing import Any

import numpy as np
import torch
from torch.utils.data import RandomSampler

from chainer_compat.samplers.seeded import SeededSampler, draw_permutation, make_epoch_generator
from chainer_compat.samplers.validation import check_bool, check_integer, check_seed, check_sized

DEFAULT_SEED = 563375142


class ReproducibleRandomSampler(SeededSampler[int], RandomSampler):
    """torch's RandomSampler, with an order that only `set_epoch` changes.

    Args:
        data_source: The dataset to sample from.
        seed: The base seed, to which the epoch is added.
        epoch: The initial epoch.
        kwargs: RandomSampler's `replacement` and `num_samples`.

    Example:
        >>> sampler = ReproducibleRandomSampler(range(100), seed=1)
        >>> first, again = list(sampler), list(sampler)
        >>> sampler.set_epoch(1)
        >>> first == again, first == list(sampler)
        (True, False)
    """

    def __init__(
        self, data_source: Sized, seed: int | str = DEFAULT_SEED, epoch: int = 0, **kwargs: Any
    ) -> None:
        if "generator" in kwargs:
            raise ValueError("generator cannot be given: seed and epoch decide the order")
        if not check_sized("data_source", data_source):
            raise ValueError("data_source is empty")
        kwargs["replacement"] = check_bool("replacement", kwargs.get("replacement"))
        if kwargs.get("num_samples") is not None:
            kwargs["num_samples"] = check_integer("num_samples", kwargs["num_samples"], minimum=1)
        SeededSampler.__init__(self, check_seed(seed), epoch)
        RandomSampler.__init__(self, data_source, **kwargs)

    def __iter__(self) -> Iterator[int]:
        generator = make_epoch_generator(self.seed, self.epoch)
        count, total = len(self.data_source), len(self)
        # The draws are RandomSampler's, made in fewer calls.
        if self.replacement:
            indices = torch.randint(count, (total,), generator=generator, device="cpu").numpy()
        else:
            permutations = [draw_permutation(count, generator) for _ in range(0, total, count)]
            indices = np.concatenate(permutations)
        return iter(indices[:total].data)
