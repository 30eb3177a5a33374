"""Pickling plain CPU tensors as NumPy pickles arrays: with their memory out of band."""

import pickle
from functools import partial
from typing import Any

import torch

from chainer_compat.loader.workers.shared_memory import MIN_SHARED_SIZE

# A view that covers less than this fraction of the memory it spans is made contiguous.
_MIN_VIEW_DENSITY = 1 / 16


def reduce_tensor(value: Any) -> Any:
    """Implement `Pickler.reducer_override` for `value`, if it is a plain CPU tensor."""
    if type(value) is not torch.Tensor or not value.is_cpu or value.layout is not torch.strided:
        return NotImplemented
    if value.requires_grad or value.is_quantized or value.is_nested:
        return NotImplemented
    if value.numel() == 0:
        return partial(torch.empty, dtype=value.dtype, device="cpu"), (tuple(value.shape),)
    tensor = value.resolve_conj().resolve_neg()
    span = tensor.numel()
    if not tensor.is_contiguous():
        # Strides are preserved: they select the kernel, and so affect a result's last bit.
        span = 1 + sum((n - 1) * s for n, s in zip(tensor.shape, tensor.stride(), strict=True))
        if tensor.numel() < span * _MIN_VIEW_DENSITY:
            tensor, span = tensor.contiguous(), tensor.numel()
    memory = tensor.as_strided((span,), (1,)).view(torch.uint8).numpy()
    layout = (tensor.dtype, tuple(tensor.shape), tensor.stride())
    return _rebuild_tensor, (pickle.PickleBuffer(memory.data), *layout)


def _rebuild_tensor(
    data: Any, dtype: torch.dtype, shape: tuple[int, ...], strides: tuple[int, ...]
) -> torch.Tensor:
    tensor = torch.frombuffer(data, dtype=dtype)
    return (tensor.clone() if len(data) < MIN_SHARED_SIZE else tensor).as_strided(shape, strides)
