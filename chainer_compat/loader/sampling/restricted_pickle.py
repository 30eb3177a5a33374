"""Pickles of plain data, arrays and random generators, which load without running arbitrary code.

torch's weights-only loader does not support generators, and takes a second for a long list.
"""

import io
import pickle
import random
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from typing import Any

import numpy as np
import torch

from chainer_compat.core.rng import get_generator_state, set_generator_state

GENERATOR_TYPES = (torch.Generator, random.Random, np.random.RandomState, np.random.Generator)
_BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")


# Saved states contain the names of the next three functions, so they cannot be renamed.
def _generator(type_index: int, state: Any) -> Any:
    generator_type: Any = GENERATOR_TYPES[type_index]
    if isinstance(state, dict):
        bit_generators = {name: getattr(np.random, name) for name in _BIT_GENERATORS}
        generator = generator_type(bit_generators[state["bit_generator"]]())
    else:
        generator = generator_type()
    set_generator_state(generator, state)
    return generator


def _array(dtype: str, shape: tuple[int, ...], data: bytes, is_scalar: bool) -> Any:
    array = np.frombuffer(data, dtype).reshape(shape).copy()
    return array[()] if is_scalar else array


def _tensor(array: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(array)


# A pickle contains each function's module name, which `pickle` requires to be in `sys.modules`.
_STORED_MODULE_NAME = "chainer_compat.loader.order.plain_pickle"
sys.modules[_STORED_MODULE_NAME] = sys.modules[__name__]
_array.__module__ = _generator.__module__ = _tensor.__module__ = _STORED_MODULE_NAME

_CONTAINERS = (dict, list, set, Counter, OrderedDict, defaultdict, deque)
_ALLOWED: tuple[Any, ...] = (_array, _generator, _tensor, int, *_CONTAINERS)
_CONSTRUCTORS: dict[str, Any] = {each.__name__: each for each in _ALLOWED}


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if any(value is allowed or type(value) is allowed for allowed in _ALLOWED):
            return NotImplemented
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufcSU":
            is_scalar = isinstance(value, np.generic)
            return _array, (value.dtype.str, value.shape, value.tobytes(), is_scalar)
        if isinstance(value, torch.Tensor):
            return _tensor, (value.numpy(force=True),)
        if type(value) in GENERATOR_TYPES:
            return _generator, (GENERATOR_TYPES.index(type(value)), get_generator_state(value))
        raise TypeError(f"a {type(value).__name__} is not plain data")


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in _CONSTRUCTORS:
            raise pickle.UnpicklingError(f"{module}.{name} is not plain data")
        return _CONSTRUCTORS[name]


def dumps(value: Any) -> bytes:
    """Pickle `value` deterministically. Raise TypeError for other types, ValueError for a cycle."""
    file = io.BytesIO()
    pickler = _Pickler(file, protocol=4)
    pickler.fast = True
    pickler.dump(value)
    return file.getvalue()


def loads(data: bytes) -> Any:
    return _Unpickler(io.BytesIO(data)).load()
