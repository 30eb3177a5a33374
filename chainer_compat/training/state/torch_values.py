"""Classifying the values that an updater or an extension references, and saving plain tensors."""

import logging
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from chainer_compat.core.protocols import Resumable
from chainer_compat.training.state.object_graph import Reference, iter_leaves, map_leaves
from chainer_compat.training.state.torch_modules import get_weights, unwrap_module

logger = logging.getLogger(__name__)

TORCH_TYPES = (
    torch.nn.Module,
    torch.optim.Optimizer,
    torch.optim.lr_scheduler.LRScheduler,
    torch.amp.GradScaler,
)
_SCALAR_TYPES = (type(None), bool, int, float, str, bytes, torch.dtype, torch.device)


def has_state_dict(value: Any) -> bool:
    """Return False for loaders and samplers, which an iterator's `serialize` saves."""
    if isinstance(value, TORCH_TYPES):
        return True
    # Checking the class avoids a call of a config object's `__getattr__`.
    return issubclass(type(value), Resumable) and not isinstance(value, Iterable)


def is_tensor_data(value: Any) -> bool:
    """Return whether `value` is a numeric array, a tensor, or nested containers of only tensors."""
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "bif" and value.ndim > 0
    return (
        torch.is_tensor(next(iter_leaves(value), None))
        and all(map(torch.is_tensor, iter_leaves(value)))
        and is_weights_only(value)
    )


def get_state(value: Any) -> Any:
    """Return the state dict of `value`, or `value` itself if it satisfies `is_tensor_data`."""
    if isinstance(value, torch.nn.Module):
        return get_weights(unwrap_module(value))
    if is_tensor_data(value):
        return value
    state = value.state_dict()
    if isinstance(value, torch.optim.lr_scheduler.LRScheduler):
        # Its state is its `__dict__`, with any function or wrapped scheduler that a subclass adds.
        return {k: v for k, v in state.items() if not _has_objects(v, vars(value).get(k))}
    return state


def _has_objects(entry: Any, attribute: Any) -> bool:
    leaves = iter_leaves(entry) if entry is attribute else ()
    return any(callable(leaf) or has_state_dict(leaf) for leaf in leaves)


def is_weights_only(value: Any) -> bool:
    """Return whether `torch.load(weights_only=True)` would accept `value`."""
    if isinstance(value, dict):
        is_allowed = type(value).__name__ in ("dict", "OrderedDict", "Counter")
        return is_allowed and all(map(is_weights_only, [*value, *value.values()]))
    if type(value) in (list, tuple):
        return all(map(is_weights_only, value))
    return type(value) in (*_SCALAR_TYPES, torch.Tensor, torch.nn.Parameter)


def capture_tensor_data(value: Any) -> dict[str, Any]:
    """Return the saved form of `value`, which must satisfy `is_tensor_data`."""
    if isinstance(value, np.ndarray):
        return {"value": torch.from_numpy(value.copy()), "place": "numpy"}
    device_type = next(iter_leaves(value)).device.type
    return {"value": map_leaves(torch.Tensor.detach, value), "place": device_type}


def restore_tensor_data(saved: dict[str, Any], target: Reference, device: torch.device) -> None:
    """Restore `saved` to `target`, in place where possible, since other objects may share it."""
    current, value, location = target.value, saved["value"], saved["place"]
    if is_tensor_data(current) and _get_structure(current) == _get_structure(value):
        for destination, source in zip(iter_leaves(current), iter_leaves(value), strict=True):
            torch.as_tensor(destination).detach().copy_(source)
        return
    device = torch.device("cpu") if location in ("cpu", "numpy") else device
    value = map_leaves(lambda tensor: tensor.to(device, copy=True), value)
    if isinstance(current, dict) and isinstance(value, dict):
        current.clear()
        current.update(value)
    elif isinstance(current, list) and isinstance(value, list):
        current[:] = value
    elif target.assign:
        target.assign(value.numpy() if location == "numpy" else value)
    else:
        logger.warning("`%s` cannot be assigned, so its saved value is not used.", target.name)


def _get_structure(value: Any) -> object:
    keys = list(value) if isinstance(value, dict) else None
    return keys, [tuple(leaf.shape) for leaf in iter_leaves(value)]
