"""Functions that change another package: wrap a method, replace a name, or restore one."""

import functools
import sys
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

from chainer_compat.legacy.importing.recipe_detection import is_library

Method = Callable[..., Any]

PACKAGE_NAME = __name__.partition(".")[0]


def wrap_method(owner: type | ModuleType, name: str, wrapper: Method) -> None:
    """Replace the method or function `owner.name` with a call of `wrapper(original, *args)`."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def call_wrapper(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    set_import_path(call_wrapper, owner, name)
    setattr(owner, name, call_wrapper)
    # An original that was imported by name would miss the patch, and no longer be picklable.
    if isinstance(owner, ModuleType) and is_library(getattr(owner, "__file__", None) or ""):
        _rebind_imports(name, original, call_wrapper, package=None)


def set_import_path(function: Any, owner: type | ModuleType, name: str) -> None:
    """Rename `function` to `owner.name`, the path by which pickle looks it up."""
    function.__name__ = name
    if isinstance(owner, type):
        function.__module__ = owner.__module__
        function.__qualname__ = f"{owner.__qualname__}.{name}"
    else:
        function.__module__, function.__qualname__ = owner.__name__, name


def _make_picklable(value: Any, module: ModuleType, name: str) -> Any:
    """Return `value`, or for a partial or a local function, one that pickles as `module.name`."""
    if isinstance(value, functools.partial):
        partial = value

        @functools.wraps(partial, assigned=("__doc__",), updated=())
        def value(*args: Any, **kwargs: Any) -> Any:
            return partial(*args, **kwargs)

    is_local = isinstance(value, FunctionType) and "<" in value.__qualname__
    if is_local and is_internal_module(value.__globals__["__name__"]):
        set_import_path(value, module, name)
    return value


def replace_names(module: ModuleType, **replacements: Any) -> None:
    """Set `replacements` in `module`, and wherever its package or user code has imported them.

    A name that was imported under an alias is not replaced, which is the way to keep the original.
    """
    package = module.__name__.partition(".")[0]
    for name, replacement in replacements.items():
        original = getattr(module, name, None)
        replacement = _make_picklable(replacement, module, name)
        setattr(module, name, replacement)
        if original is not None:
            _rebind_imports(name, original, replacement, package)


def _rebind_imports(name: str, original: Any, replacement: Any, package: str | None) -> None:
    """Set `name` to `replacement` where `package` or the user's code has imported `original`."""
    for module in list_external_modules():
        names = object.__getattribute__(module, "__dict__")  # `vars` would run a lazy module.
        if names.get(name) is original and _is_package_or_user_code(names, package):
            setattr(module, name, replacement)


def _is_package_or_user_code(names: dict[str, Any], package: str | None) -> bool:
    top_package = names.get("__name__", "").partition(".")[0]
    return top_package == package or not is_library(names.get("__file__") or "")


def list_external_modules() -> list[ModuleType]:
    """Return the loaded modules, other than this package's."""
    modules = (value for name, value in sys.modules.copy().items() if not is_internal_module(name))
    return [module for module in modules if issubclass(type(module), ModuleType)]


def is_internal_module(module_name: str) -> bool:
    return module_name.partition(".")[0] == PACKAGE_NAME


def restore_names(module: ModuleType, removed: dict[str, Any]) -> None:
    """Make `module` provide the attributes in `removed`, unless it defines them itself."""
    original_getattr = vars(module).get("__getattr__")
    removed = {name: _make_picklable(value, module, name) for name, value in removed.items()}

    def __getattr__(name: str) -> Any:
        if name in removed and name not in vars(module).get("__all__", ()):
            return removed[name]
        if original_getattr:
            return original_getattr(name)
        raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}", name=name)

    vars(module)["__getattr__"] = _make_picklable(__getattr__, module, "__getattr__")
