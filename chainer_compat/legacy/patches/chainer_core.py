"""Patches to Chainer's updaters, iterators and serializers."""

import contextlib
import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from chainer_compat.core.protocols import Deserializer
from chainer_compat.legacy.patches import (
    chainer_converters,
    chainer_evaluator,
    chainer_shifts,
    chainer_updater,
)
from chainer_compat.legacy.patching import Method, replace_names, wrap_method
from chainer_compat.legacy.trainer import hooks
from chainer_compat.training.state.object_graph import is_tensor


def patch_chainer(chainer: Any) -> None:
    if not chainer.__version__.startswith("7."):
        raise ImportError(
            f"Chainer {chainer.__version__} is not supported, expected 7.x; "
            "replace it with `chainer-compat install-chainer`"
        )
    training, serializers = chainer.training, chainer.serializers

    chainer_converters.patch_converters(chainer)
    chainer_updater.patch_updater(chainer)
    chainer_evaluator.patch_evaluator(chainer)
    chainer_shifts.patch_shifts(chainer)

    training.StandardUpdater.device = training.StandardUpdater.device.setter(_set_device)
    wrap_method(training.StandardUpdater, "__init__", _accept_bare_loader)
    wrap_method(training.extensions.Evaluator, "__init__", _accept_bare_loader)

    hooks.install_trainer_hooks(chainer)

    wrap_method(chainer.iterators.MultiprocessIterator, "serialize", _serialize_unshuffled)
    wrap_method(chainer.iterators.multiprocess_iterator._PrefetchLoop, "_task", _fix_chunk_size)
    wrap_method(chainer.reporter.Summary, "serialize", _serialize_with_precision)
    wrap_method(training.extensions.MicroAverage, "serialize", _serialize_with_precision)
    wrap_method(serializers.HDF5Serializer, "__call__", _write_text)
    wrap_method(serializers.HDF5Deserializer, "__call__", _read_text)
    replace_names(serializers.hdf5, save_hdf5=partial(_save_hdf5, serializers.hdf5.save_hdf5))


def _set_device(updater: Any, device: Any) -> None:
    # Chainer 6 had one assignable `device`, which was also the device of the input batches.
    import chainer

    if getattr(updater, "_input_device", None) is getattr(updater, "_device", None):
        is_torch = hasattr(updater, "_module_device")  # No optimizer has a link as its target.
        get_device = chainer_converters.to_torch_device if is_torch else chainer.get_device
        # Chainer's own `update_core` cannot use a torch device, or ESPnet's list of GPUs.
        with contextlib.suppress(RuntimeError, TypeError, ValueError):
            updater._input_device = device if device is None else get_device(device)
    updater._device = device


def _accept_bare_loader(init: Method, self: Any, iterator: Any, *args: Any, **kwargs: Any) -> None:
    # Chainer treats any `iterator` that is not a `chainer.dataset.Iterator` as a dict.
    if hasattr(iterator, "__next__") and not isinstance(iterator, Mapping):
        iterator = {"main": iterator}
    init(self, iterator, *args, **kwargs)


def _serialize_unshuffled(serialize: Method, iterator: Any, serializer: Any) -> None:
    # `serialize` copies the order, which is None with `shuffle=False`.
    from chainer.iterators import SerialIterator

    if iterator._state.order is None:
        SerialIterator.serialize(iterator, serializer)
        iterator._reset_state(*iterator._state)
    else:
        serialize(iterator, serializer)


def _fix_chunk_size(task: Method, loop: Any) -> bool:
    # `Pool.map_async` divides by the worker count, which can be zero while workers restart. The
    # error kills the prefetch thread, and training then hangs.
    if (pool := loop._pool) is not None:
        chunk_size = math.ceil(loop.batch_size / (4 * loop.n_processes))
        pool.map_async = partial(type(pool).map_async, pool, chunksize=chunk_size)
    return task(loop)


def _serialize_with_precision(serialize: Method, summary: Any, serializer: Any) -> None:
    # `serialize` cannot save a sum of tensors, and loads float32 sums as float64.

    def save(key: str, value: Any) -> Any:
        array = value
        if is_tensor(value):
            is_bfloat16 = str(value.dtype) == "torch.bfloat16"  # NumPy has no such type.
            array = (value.float() if is_bfloat16 else value).detach().cpu().numpy()
            if is_bfloat16:
                serializer(f"{key}_is_bfloat16", True)
        serializer(key, array)
        return value

    def load(key: str, value: Any) -> Any:
        if (loaded := serializer(key, None)) is None:
            return value
        with contextlib.suppress(KeyError):
            if serializer(f"{key}_is_bfloat16", False):
                import torch

                return torch.tensor(loaded.item(), dtype=torch.bfloat16)
        return loaded.item() if loaded.dtype in (np.float64, np.int64) else loaded[()]

    serialize(summary, load if isinstance(serializer, Deserializer) else save)


def _write_text(call: Method, serializer: Any, key: str, value: Any) -> Any:
    # h5py has no equivalent of NumPy's Unicode dtype, so `call` cannot save a log.
    import h5py

    is_text = isinstance(value, str | np.ndarray) and np.asarray(value).dtype.kind == "U"
    call(serializer, key, np.array(value, h5py.string_dtype()) if is_text else value)
    return value


def _read_text(call: Method, deserializer: Any, key: str, value: Any) -> Any:
    # h5py 3 reads strings as bytes, which `call` converts to "b'abc'".
    if isinstance(value, str) and key in (deserializer.group or ()):
        stored = call(deserializer, key, None)
        if stored is not None and isinstance(text := stored.item(), bytes):
            return text.decode()
    return call(deserializer, key, value)


def _save_hdf5(save: Method, filename: Any, obj: Any, compression: int = 4) -> None:
    # `extensions.snapshot` passes a dict, whose text and None values `save` cannot write.
    if isinstance(obj, dict):
        obj = _SerializableDict(obj)
    save(filename, obj, compression)


class _SerializableDict:
    def __init__(self, state: dict[str, Any]) -> None:
        self._state = state

    def serialize(self, serializer: Any) -> None:
        for key, value in self._state.items():
            array = np.asarray(value)
            serializer(key, None if array[()] is None else array)
