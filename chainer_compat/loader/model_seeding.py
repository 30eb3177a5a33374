"""Seeding the model in distributed training, where only rank 0's generators are saved."""

from collections.abc import Iterable

import torch
from torch.utils.hooks import RemovableHandle

from chainer_compat.loader.cursor import Cursor
from chainer_compat.loader.seeding import SeedPurpose, seed_all_devices, seed_cpu


class ModelSeeder:
    """Seeds each rank differently for the forward pass, and all ranks identically after it."""

    _shared_key: tuple[int, ...] | None = None

    def seed_step(self, cursor: Cursor) -> None:
        state, position, loop = cursor.state, cursor.training.position, cursor.loop
        loop_position = loop.position if loop and loop.is_in_use else None
        loop_key = (loop_position.epoch, loop_position.consumed_count) if loop_position else ()
        key = (state.seed, position.epoch, position.consumed_count, state.rank, *loop_key)
        seed_all_devices(SeedPurpose.MODEL, *key)
        self._shared_key = (state.seed, state.step_count, *loop_key)
        if torch.cuda.is_initialized():
            # Dropout draws on the GPU. CPU draws, such as the choice of layers to skip, must be
            # equal across ranks, as they are in a recipe that gives all ranks the same seed.
            seed_cpu(SeedPurpose.ALL_RANKS, *self._shared_key, 0)

    def register_backward_hook(self, parameters: Iterable[torch.Tensor]) -> RemovableHandle:
        tensors = [parameter for parameter in parameters if parameter.requires_grad]
        return torch.autograd.graph.register_multi_grad_hook(tensors, self._seed_ranks, mode="any")

    def _seed_ranks(self, _gradient: object) -> None:
        key, self._shared_key = self._shared_key, None  # A second `backward()` does not reseed.
        if key is not None:
            seed_all_devices(SeedPurpose.ALL_RANKS, *key)
