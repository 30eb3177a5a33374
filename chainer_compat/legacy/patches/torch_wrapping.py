"""Wrapping torch's functions so that TorchScript still compiles the originals."""

from typing import Any

import torch

from chainer_compat.legacy.patching import Method, wrap_method


def wrap_functions(owner: Any, names: str, wrapper: Method) -> None:
    """Call `wrap_method(owner, name, wrapper)` for each of the space-separated `names`."""
    for name in names.split():
        original = getattr(owner, name)
        wrap_method(owner, name, wrapper)
        wrapped = getattr(owner, name)
        wrapped.__prepare_scriptable__ = lambda original=original: original
        if operator := torch.jit._builtins._find_builtin(original):
            torch.jit._builtins._register_builtin(wrapped, operator)
