"""Detecting a fork's monkeypatches of an ESPnet module, and reverting a replacement.

After `batchfy.batchfy_by_seq = custom`, ESPnet's `make_batchset` would call `custom`, but its
replacement would not.
"""

import contextlib
import sys
from collections.abc import Callable, Iterable
from types import FunctionType, ModuleType
from typing import Any

from chainer_compat.legacy.patching import (
    PACKAGE_NAME,
    Method,
    is_internal_module,
    list_external_modules,
)

# The functions of other packages that ESPnet reads files with, and that the replacements bypass.
_READERS = {"kaldiio": ("load_ark", "load_mat", "load_scp"), "soundfile": ("read",)}
_callbacks: dict[ModuleType, list[Callable[[str], None]]] = {}


def find_patched_definitions(module: ModuleType, names: Iterable[str]) -> set[str]:
    """Return those of `names`, and their "Class.method"s, that were defined outside `module`."""

    def is_patched(value: Any) -> bool:
        if isinstance(value, type):
            return value.__module__ != module.__name__ and not is_internal_module(value.__module__)
        function = getattr(value, "__func__", value)
        if not isinstance(function, FunctionType):
            return True
        namespace = function.__globals__
        return not (namespace is vars(module) or is_internal_module(namespace.get("__name__", "")))

    patched = set()
    for name in names:
        if is_patched(value := vars(module).get(name)):
            patched.add(name)
        for member_name, member in vars(value).items() if isinstance(value, type) else ():
            is_method = callable(member) and not isinstance(member, type)
            if is_method and is_patched(member):
                patched |= {name, f"{name}.{member_name}"}
    return patched


def find_patched_readers() -> set[str]:
    """Return the packages among `_READERS` in which a fork has replaced a function."""
    return {
        package
        for package, names in _READERS.items()
        if package in sys.modules
        for name in names
        if _get_defining_package(getattr(sys.modules[package], name)) not in (package, PACKAGE_NAME)
    }


def _get_defining_package(function: Any) -> str:
    return getattr(function, "__globals__", {}).get("__name__", "").partition(".")[0]


def list_reader_packages(module: ModuleType) -> list[ModuleType]:
    """Return the packages among `_READERS` that `module` has imported."""
    return [value for name in _READERS if isinstance(value := vars(module).get(name), ModuleType)]


def watch_assignments(module: ModuleType, callback: Callable[[str], None]) -> None:
    """Call `callback(name)` whenever code outside this package rebinds a global of `module`."""
    _callbacks.setdefault(module, []).append(callback)
    module.__class__ = _WatchedModule


class _WatchedModule(ModuleType):
    def __setattr__(self, name: str, value: Any) -> None:
        is_change = name in vars(self) and vars(self)[name] is not value
        super().__setattr__(name, value)
        if is_change and not is_internal_module(sys._getframe(1).f_globals.get("__name__", "")):
            for callback in _callbacks[self]:
                callback(name)


def apply_reversibly(install: Method, module: ModuleType, version: str) -> Callable[[], None]:
    """Call `install`; return a function that reverts its changes to `module` and its classes."""
    classes = [
        value
        for value in vars(module).values()
        if isinstance(value, type) and value.__module__ == module.__name__
    ]
    saved_attributes = [(owner, dict(vars(owner))) for owner in (module, *classes)]
    install(module, version)
    changes = [
        (owner, name, attributes.get(name), replacement)
        for owner, attributes in saved_attributes
        for name, replacement in vars(owner).items()
        if attributes.get(name) is not replacement
    ]

    def revert_changes() -> None:
        for owner, name, original, replacement in changes:
            if isinstance(replacement, type) and isinstance(original, type):
                _rebase_subclasses(replacement, original)
            # Other modules may have imported the replacement by now, under any name.
            for target in list_external_modules() if owner is module and original else [owner]:
                for alias in [key for key, value in vars(target).items() if value is replacement]:
                    if original is not None:
                        setattr(target, alias, original)
                    elif alias == name:
                        delattr(target, alias)

    return revert_changes


def _rebase_subclasses(old_base: type, new_base: type) -> None:
    subclasses: list[type] = old_base.__subclasses__()
    for cls in subclasses:
        if not is_internal_module(cls.__module__):
            with contextlib.suppress(TypeError):  # Python rejects a base with another layout.
                cls.__bases__ = tuple(new_base if b is old_base else b for b in cls.__bases__)
