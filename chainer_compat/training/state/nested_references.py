"""Searching the helper objects, closures and globals of a recipe for torch state.

Snapshots store the paths that this traversal produces, so its order must not change.
"""

import contextlib
import dis
import sys
import sysconfig
from collections import deque
from collections.abc import Callable, Iterator
from functools import cache, partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch.nn import Module

from chainer_compat.training.state.object_graph import (
    MAX_DEPTH,
    MAX_MEMBER_ITEMS,
    Reference,
    iter_closure_variables,
    iter_items,
    iter_references,
)
from chainer_compat.training.state.torch_values import has_state_dict, is_tensor_data

# Instances of these packages' classes hold no objects of a recipe, or lead to the entire program.
_OPAQUE_PACKAGES = sys.stdlib_module_names | {
    *("chainer", "chainer_compat", "h5py", "matplotlib", "numpy", "tensorboardX", "torch")
}
_LIBRARY_DIRECTORIES = (*map(sysconfig.get_path, ("stdlib", "purelib", "platlib")), "<frozen")
_MODULE_INTERNALS = frozenset(vars(Module()))
# A longer container is data, unless its first item has a state dict.
_MAX_MIXED_ITEMS = 32


def list_nested_references(
    root: Any, is_preferred: Callable[[str], bool] = lambda path: True
) -> list[Reference]:
    """Return the references that `root` leads to, breadth first, named by their paths.

    Each object is entered once, through a path that satisfies `is_preferred` if it has one. The
    tensors of an object with a state dict are omitted, except for non-persistent buffers.
    """
    references: list[Reference] = []
    visited: dict[int, Any] = {}
    # An item is a path, its object, its depth, and whether an object with a state dict leads to it.
    preferred, others = deque([("", root, 0, False)]), deque[tuple[str, Any, int, bool]]()
    while preferred or others:
        path, owner, depth, is_inside_state = (preferred or others).popleft()
        if id(owner) in visited:
            continue
        visited[id(owner)] = owner
        is_inside_state |= owner is not root and has_state_dict(owner)
        if isinstance(owner, Module):
            references += [_prefix_name(path, buffer) for buffer in _iter_extra_buffers(owner)]
        for child in _iter_children(owner, visited):
            if is_inside_state and is_tensor_data(child.value):
                continue
            references.append(reference := _prefix_name(path, child))
            if depth < MAX_DEPTH and _is_searchable(child.value):
                queue = preferred if is_preferred(reference.name) else others
                queue.append((reference.name, child.value, depth + 1, is_inside_state))
    return references


def _prefix_name(path: str, reference: Reference) -> Reference:
    separator = "." if path and not reference.name.startswith("[") else ""
    return Reference(path + separator + reference.name, reference.value, reference.assign)


def _is_searchable(value: Any) -> bool:
    cls = type(value)
    if issubclass(cls, dict | list | tuple):
        if not 0 < len(value) <= MAX_MEMBER_ITEMS or is_tensor_data(value):
            return False
        return len(value) <= _MAX_MIXED_ITEMS or has_state_dict(next(iter_items(value)).value)
    if issubclass(cls, FunctionType | MethodType | partial | Module):
        return True
    if cls.__name__ in ("Namespace", "SimpleNamespace"):
        return True
    if issubclass(cls, _get_boundary_types()):
        return False
    return not (_is_opaque(cls) or hasattr(cls, "__next__"))


@cache
def _get_boundary_types() -> tuple[type, ...]:
    """Return the types whose subclasses are data, or are saved by Chainer's serializers."""
    from chainer import Link, Optimizer
    from chainer.training import Trainer, Updater

    return type, Link, Optimizer, Trainer, Updater, torch.Tensor, torch.utils.data.Dataset


def _is_opaque(cls: type) -> bool:
    return str(cls.__module__).partition(".")[0] in _OPAQUE_PACKAGES


def _iter_children(owner: Any, visited: dict[int, Any]) -> Iterator[Reference]:
    if isinstance(owner, dict | list | tuple):
        yield from (item._replace(name=f"[{item.name}]") for item in iter_items(owner))
    elif isinstance(owner, MethodType):
        yield from (Reference("self", owner.__self__), Reference("function", owner.__func__))
    elif isinstance(owner, FunctionType):
        yield from iter_closure_variables(owner)
        yield from _iter_globals(owner)
        defaults = [*enumerate(owner.__defaults__ or ()), *(owner.__kwdefaults__ or {}).items()]
        yield from (Reference(f"default {key}", value) for key, value in defaults)
    elif isinstance(owner, Module):
        for path, module in owner.named_modules():
            if not _is_opaque(type(module)):
                for member in _iter_attributes(module, visited):
                    if member.name not in _MODULE_INTERNALS:
                        yield _prefix_name(path, member)
    else:
        yield from _iter_attributes(owner, visited)


def _iter_attributes(owner: Any, visited: dict[int, Any]) -> Iterator[Reference]:
    """Yield the attributes and slots of `owner`, and the members of its unvisited classes."""
    yield from iter_references(owner)
    for cls in type(owner).__mro__:
        if _is_opaque(cls):
            continue
        for name in vars(cls).get("__slots__", ()):
            if hasattr(owner, name) and not name.startswith("__"):
                yield Reference(name, getattr(owner, name), partial(setattr, owner, name))
        if id(cls) not in visited:
            visited[id(cls)] = cls
            for name, member in list(vars(cls).items()):
                # A constructor has run before training, so its variables need not be in use.
                if name == "__call__" or not name.startswith("__"):
                    yield Reference(f"{cls.__name__}.{name}", _unwrap_descriptor(member))


def _unwrap_descriptor(member: Any) -> Any:
    if isinstance(member, staticmethod | classmethod):
        return member.__func__
    return member.fget if isinstance(member, property) else member


def _iter_globals(function: FunctionType) -> Iterator[Reference]:
    """Yield the globals that a recipe's `function` reads, such as `model` or `shared.model`."""
    if function.__code__.co_filename.startswith(_LIBRARY_DIRECTORIES):
        return
    if str(function.__globals__.get("__name__")).startswith("chainer_compat."):
        return
    for names in _list_global_paths(function.__code__):
        namespace = function.__globals__
        for index, name in enumerate(names):
            if name not in namespace:
                break
            value = namespace[name]
            if not issubclass(type(value), ModuleType):
                path = ".".join(names[: index + 1])
                yield Reference(path, value, partial(namespace.__setitem__, name))
                break
            namespace = object.__getattribute__(value, "__dict__")  # `vars` runs a lazy module.


@cache
def _list_global_paths(code: CodeType) -> list[tuple[str, ...]]:
    """Return each global name that `code` loads, followed by the attributes that it then loads."""
    paths: list[tuple[str, ...]] = []
    is_in_path = False
    for instruction in dis.get_instructions(code):
        if instruction.opname == "LOAD_GLOBAL":
            paths.append((instruction.argval,))
            is_in_path = True
        elif instruction.opname == "LOAD_ATTR" and is_in_path:
            paths[-1] += (instruction.argval,)
        elif instruction.opname != "EXTENDED_ARG":
            is_in_path = False
    for constant in code.co_consts:
        paths += _list_global_paths(constant) if isinstance(constant, CodeType) else ()
    return list(dict.fromkeys(paths))


def _iter_extra_buffers(model: Module) -> Iterator[Reference]:
    """Yield the buffers that `model.state_dict()` omits."""
    for path, module in model.named_modules():
        for name in sorted(getattr(module, "_non_persistent_buffers_set", ())):
            with contextlib.suppress(AttributeError):
                buffer = Reference(name, getattr(module, name), partial(setattr, module, name))
                yield _prefix_name(path, buffer)
