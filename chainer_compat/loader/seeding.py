"""Seeds for the global generators. The mapping from keys to seeds is part of the state format."""

import enum
import hashlib
import random
import struct
from typing import Any

import numpy as np
import torch

_SEED_LAYOUT = struct.Struct("<QII")


class SeedPurpose(enum.IntEnum):
    """The first element of every key, so that no two purposes share a seed."""

    SAMPLER = 1
    SHUFFLE = 2
    BATCH = 3
    WORKER = 4
    MODEL = 5
    ALL_RANKS = 6
    SHARDING = 7


def derive_seeds(purpose: SeedPurpose, *key: int) -> tuple[int, int, int]:
    """Return independent seeds for `random`, NumPy and torch."""
    packed = struct.pack(f"<{len(key) + 1}q", purpose, *key)
    return _SEED_LAYOUT.unpack(hashlib.blake2b(packed, digest_size=_SEED_LAYOUT.size).digest())


def seed_cpu(purpose: SeedPurpose, *key: int) -> None:
    python_seed, numpy_seed, torch_seed = derive_seeds(purpose, *key)
    random.seed(python_seed)
    np.random.seed(numpy_seed)
    torch.default_generator.manual_seed(torch_seed)  # torch.manual_seed would seed the GPUs too.


def seed_all_devices(purpose: SeedPurpose, *key: int) -> None:
    seed_cpu(purpose, *key)
    torch.manual_seed(torch.initial_seed())


def draw_seed(generator: torch.Generator | None) -> int:
    """Draw a seed as torch's DataLoader does, from the global generator if `generator` is None."""
    return int(torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator))


class SeedScope:
    """Seeds the global CPU generators from `key` within the block, and restores them on exit."""

    def __init__(self, purpose: SeedPurpose, *key: int) -> None:
        self._purpose, self._key = purpose, key

    def __enter__(self) -> None:
        # This runs for every batch, so it calls the generators directly instead of `core.rng`.
        numpy_state: Any = np.random.get_state(legacy=False)
        self._states = random.getstate(), numpy_state, torch.default_generator.get_state()
        self._bit_generator = np.random.get_bit_generator()
        if numpy_state["bit_generator"] == "MT19937":  # NumPy reads a list five times as fast.
            numpy_state["state"]["key"] = numpy_state["state"]["key"].tolist()
        else:  # The program's choice of bit generator must not change any batch.
            np.random.set_bit_generator(np.random.MT19937(0))
        seed_cpu(self._purpose, *self._key)

    def __exit__(self, *exc_info: object) -> None:
        python_state, numpy_state, torch_state = self._states
        if np.random.get_bit_generator() is not self._bit_generator:
            np.random.set_bit_generator(self._bit_generator)
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        torch.default_generator.set_state(torch_state)
