"""Eager replacements for the TorchScript functions that torch 2.16 removed.

A scripted or traced object is the Python object itself. It computes the same values, has the same
`state_dict` keys, and gets the recipe's old arithmetic.
"""

import contextlib
import sys
from typing import Any, NoReturn

import torch

from chainer_compat.legacy.importing.recipe_detection import is_library
from chainer_compat.legacy.patching import Method, restore_names


def restore_torchscript() -> None:
    """Install the replacements, unless this torch still has TorchScript."""
    if "script" in vars(torch.jit):
        return
    compilers = ("script", "trace", "trace_module", "freeze", "optimize_for_inference")
    replacements: dict[str, Any] = dict.fromkeys(compilers, _compile_eagerly)
    replacements |= dict.fromkeys(("script_method", "interface"), _return_unchanged)
    replacements |= {"fork": _run_as_future, "wait": torch.futures.Future.wait}
    replacements |= {"save": _reject_saving, "load": torch.jit._serialization.load}
    restore_names(torch.jit, replacements)
    type(torch.jit.ScriptModule).__new__ = staticmethod(_create_script_class)  # type: ignore[method-assign,assignment]


def _compile_eagerly(*args: Any, **kwargs: Any) -> Any:
    """Return the first argument, a function, class or module, uncompiled."""
    target = args[0] if args else next(kwargs[k] for k in ("obj", "func", "mod") if k in kwargs)
    for module in target.modules() if isinstance(target, torch.nn.Module) else ():
        attributes = vars(module)
        attributes.update({name: _unwrap_attribute(value) for name, value in attributes.items()})
    if not isinstance(target, type) and not hasattr(target, "save"):
        with contextlib.suppress(AttributeError):  # A bound method takes no attributes.
            target.save = _reject_saving
    return target


def _unwrap_attribute(value: Any) -> Any:
    return value.value if isinstance(value, torch.jit.Attribute) else value


def _return_unchanged(definition: Any) -> Any:
    return definition


def _run_as_future(function: Method, /, *args: Any, **kwargs: Any) -> Any:
    future: torch.futures.Future[Any] = torch.futures.Future()
    future.set_result(function(*args, **kwargs))
    return future


def _reject_saving(*args: Any, **kwargs: Any) -> NoReturn:
    raise NotImplementedError(
        f"cannot save TorchScript: torch {torch.__version__} has removed torch.jit.script and "
        "torch.jit.trace, so this object runs as plain Python. Save its weights with "
        "torch.save(model.state_dict(), path), or export it with torch.export."
    )


class _EagerScriptModule(torch.nn.Module):
    """The base class that a recipe's subclass of `torch.jit.ScriptModule` gets instead."""

    save = _reject_saving

    def __init__(self, optimize: bool | None = None) -> None:
        super().__init__()

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, _unwrap_attribute(value))


def _create_script_class(
    metaclass: type, name: str, bases: tuple[type, ...], namespace: dict[str, Any], **options: Any
) -> type:
    """Create a subclass of `ScriptModule`, which torch would compile on construction."""
    if torch.jit.ScriptModule in bases and not is_library(sys._getframe(1).f_code.co_filename):
        bases = tuple(_EagerScriptModule if b is torch.jit.ScriptModule else b for b in bases)
        return type(name, bases, namespace, **options)
    return type.__new__(metaclass, name, bases, namespace, **options)
