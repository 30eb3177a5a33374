"""Converting Chainer's devices and batches for a torch module."""

from typing import Any

import numpy as np

from chainer_compat.core.optional_imports import get_loaded_torch
from chainer_compat.legacy.patching import Method, wrap_method
from chainer_compat.training.state.object_graph import is_tensor, map_leaves


def patch_converters(chainer: Any) -> None:
    """Make `concat_examples` and `to_device` return tensors if they are given a torch device."""

    class TorchDevice(chainer.backend.CpuDevice):
        def __init__(self, device: Any) -> None:
            self.device = device

        def send_array(self, array: Any) -> Any:
            return _to_tensor(array, self.device)

    def get_device(get: Method, device: Any) -> Any:
        return TorchDevice(device) if is_torch_device(device) else get(device)

    wrap_method(chainer.dataset.convert, "_get_device", get_device)


def is_torch_device(value: object) -> bool:
    return (torch := get_loaded_torch()) is not None and isinstance(value, torch.device)


def to_torch_device(device: Any) -> Any:
    """Return the `torch.device` for a Chainer or torch device specifier, or None for None."""
    if device is None:
        return None
    name = str(device).replace("@numpy", "cpu").replace("@cupy", "cuda")
    if name.removeprefix("-").isdigit():
        name = "cpu" if name.startswith("-") else f"cuda:{name}"
    return get_loaded_torch().device(name)


def convert_batch(batch: Any, converter: Any, iterator: Any, device: Any, parameter: Any) -> Any:
    """Return the input of a torch module: a tuple of arguments, a dict of them, or one argument.

    Args:
        batch: The batch that `iterator` has returned.
        converter: The updater's or evaluator's converter. Arrays that it returns become tensors.
        iterator: Determines whether the default converter must collate `batch`.
        device: The input device that the user has specified, or None.
        parameter: One of the module's parameters, or None. Its device is the default `device`.
    """
    from chainer.dataset import concat_examples

    device = to_torch_device(device)
    destination = device or getattr(parameter, "device", None)
    if converter is not concat_examples:
        inputs = converter(batch, device)
        return map_leaves(lambda x: x if is_tensor(x) else _to_tensor(x, destination), inputs)
    if _is_example_list(batch, iterator):
        batch = get_loaded_torch().utils.data.default_collate(batch)
    inputs = tuple(batch) if isinstance(batch, list | tuple) else batch
    return map_leaves(lambda x: _to_tensor(x, destination), inputs)


def _is_example_list(batch: Any, iterator: Any) -> bool:
    """A DataLoader collates tuples into a list of tensors; Chainer's iterators do not collate."""
    is_collating = getattr(iterator, "collate_fn", list) is not list
    return isinstance(batch, list) and not (is_collating and any(map(is_tensor, batch)))


def _to_tensor(value: Any, device: Any) -> Any:
    if is_tensor(value) or (isinstance(value, np.ndarray) and value.dtype.kind in "biufc"):
        return get_loaded_torch().as_tensor(value, device=device)
    return value
