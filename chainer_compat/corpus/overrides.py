"""Detects overridden methods, which the fast paths must not bypass."""

from collections.abc import Callable
from typing import Any

_builtin_methods: set[object] = set()


def register_builtin[Method: Callable[..., Any]](method: Method) -> Method:
    """Declare that the fast paths preserve the behaviour of `method`. Usable as a decorator."""
    _builtin_methods.add(method)
    return method


def is_overridden(instance: object, name: str) -> bool:
    """Return whether a subclass or monkeypatch has replaced the method `name` of `instance`."""
    return getattr(getattr(instance, name), "__func__", None) not in _builtin_methods
