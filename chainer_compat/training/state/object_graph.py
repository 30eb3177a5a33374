"""Traversing a recipe's objects, and computing checksums of their values.

`iter_references` and `iter_items` define the edges of the graph. Snapshots store the names and the
digests that the traversals produce, so their order and their limits must not change.
"""

import contextlib
import copy
import operator
import zlib
from collections.abc import Callable, Iterator, Mapping, Sized
from functools import partial, reduce
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from chainer_compat.core.optional_imports import get_loaded_torch

MAX_DEPTH = 8
# Longer containers are not entered: they are the data, rather than the steps of a pipeline.
MAX_MEMBER_ITEMS = 1000
_MAX_REACHABLE_ITEMS = 32
_CONTAINERS = (dict, list, tuple)


class Reference(NamedTuple):
    """A variable, an attribute or an item. `assign` rebinds it, where that is possible."""

    name: str
    value: Any
    assign: Callable[[Any], None] | None = None


def iter_references(owner: Any) -> Iterator[Reference]:
    """Yield the attributes of `owner`, and a function's outer variables and bound arguments."""
    if isinstance(owner, MethodType):
        yield Reference("self", owner.__self__)
        owner = owner.__self__
    if isinstance(owner, partial):
        arguments = [("function", owner.func), *enumerate(owner.args), *owner.keywords.items()]
        yield from (Reference(str(name), value) for name, value in dict(arguments).items())
    if isinstance(owner, FunctionType):
        yield from _iter_outer_variables(owner)
    if not isinstance(owner, type | ModuleType):
        for name, value in list(getattr(owner, "__dict__", {}).items()):
            yield Reference(name, value, partial(setattr, owner, name))


def iter_closure_variables(function: FunctionType) -> Iterator[Reference]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The cell is still empty.
            yield Reference(name, cell.cell_contents, partial(setattr, cell, "cell_contents"))


def _iter_outer_variables(function: FunctionType) -> Iterator[Reference]:
    code, namespace = function.__code__, function.__globals__
    yield from iter_closure_variables(function)
    for name in code.co_names:
        if name in namespace:
            yield Reference(name, namespace[name], partial(namespace.__setitem__, name))
    for index, value in enumerate(function.__defaults__ or ()):
        yield Reference(f"default {index}", value)


def iter_items(container: Any) -> Iterator[Reference]:
    for key, item in container.items() if isinstance(container, dict) else enumerate(container):
        assign = None if type(container) is tuple else partial(operator.setitem, container, key)
        yield Reference(f"{key}", item, assign)


def iter_members(owner: Any, is_leaf: Callable[[Any], bool], depth: int = 0) -> Iterator[Reference]:
    """Yield the references of `owner` and of its helper functions, and their containers' items.

    The names are paths such as "step.schedulers[0]". Values that satisfy `is_leaf` are not entered.
    """
    for reference in iter_references(owner):
        yield reference
        name, value, _ = reference
        is_small_container = isinstance(value, _CONTAINERS) and len(value) <= MAX_MEMBER_ITEMS
        if is_small_container and not is_leaf(value):
            for item in iter_items(value):
                yield item._replace(name=f"{name}[{item.name}]")
        elif depth < 2 and _is_helper_function(value, owner) and not is_leaf(value):
            for member in iter_members(value, is_leaf, depth + 1):
                yield member._replace(name=f"{name}.{member.name}")


def _is_helper_function(value: Any, owner: Any) -> bool:
    """Return whether `value` is a function that is part of `owner`, rather than of a library."""
    if isinstance(value, FunctionType):
        return bool(value.__closure__) or value.__module__ == getattr(owner, "__module__", None)
    return isinstance(value, MethodType | partial)


def iter_reachable(root: Any) -> Iterator[tuple[Any, Reference]]:
    """Yield one reference to each object that `root` leads to, with its owner, breadth first."""
    visited, level = {}, [root]
    for _ in range(MAX_DEPTH):
        owners, level = level, []
        for owner in owners:
            is_container = isinstance(owner, _CONTAINERS)
            if is_container and len(owner) > _MAX_REACHABLE_ITEMS:
                continue
            for reference in iter_items(owner) if is_container else iter_references(owner):
                if id(reference.value) not in visited and not _is_external(reference.value, owner):
                    yield owner, reference
                    visited[id(reference.value)] = reference.value
                    level.append(reference.value)


def _is_external(value: Any, owner: Any) -> bool:
    """A logger or an imported function, as a function's variable, leads to the entire program."""
    if not isinstance(owner, FunctionType):
        return False
    if isinstance(value, FunctionType):
        return value.__module__ != owner.__module__ or value.__module__ == "logging"
    return type(value).__module__ == "logging"


def get_data_attributes(value: Any, depth: int) -> list[Any]:
    """Return the attribute values of a dataset (`depth` 0), or of a collection nested in it."""
    if depth == 0 or (depth < MAX_DEPTH and isinstance(value, Sized) and not callable(value)):
        return [reference.value for reference in iter_references(value)]
    return []


def iter_leaves(value: Any) -> Iterator[Any]:
    """Yield the values in nested dicts, lists and tuples."""
    if isinstance(value, _CONTAINERS):
        for item in value.values() if isinstance(value, dict) else value:
            yield from iter_leaves(item)
    else:
        yield value


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Return a copy of the nested containers in `value`, with `function` applied to each leaf."""
    if isinstance(value, dict):
        mapped = copy.copy(value)
        for key, item in value.items():
            mapped[key] = map_leaves(function, item)
        return mapped
    if type(value) in (list, tuple):
        return type(value)(map_leaves(function, item) for item in value)
    return function(value)


def is_tensor(value: object) -> bool:
    """Return `torch.is_tensor(value)`, without importing torch."""
    return (torch := get_loaded_torch()) is not None and isinstance(value, torch.Tensor)


def compute_checksum(value: Any, crc: int = 0) -> int:
    """Return the CRC-32 of a tensor, an array, a scalar or a container of those, from `crc` on."""
    if is_tensor(value):
        torch = get_loaded_torch()
        if torch.nn.parameter.is_lazy(value) or value.is_meta:
            return crc
        value = value.detach().to_dense().cpu().reshape(-1).contiguous().view(torch.uint8).numpy()
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return zlib.crc32(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data, crc)
    if isinstance(value, Mapping):
        value = list(value.items())
    if isinstance(value, list | tuple):
        return reduce(lambda previous, item: compute_checksum(item, previous), value, crc)
    return zlib.crc32(repr(value).encode(errors="surrogatepass"), crc)
