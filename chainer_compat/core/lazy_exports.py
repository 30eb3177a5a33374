"""Package exports that are imported on first use."""

from importlib import import_module

# Importing `typing` would slow every Python process under `chainer-compat run`.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any


def make_lazy_getattr(package: str, submodules: dict[str, str]) -> "Callable[[str], Any]":
    """Return a `__getattr__` for `package` that imports each name from `submodules[name]`."""

    def import_export(name: str) -> "Any":
        if name not in submodules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        try:
            return getattr(import_module(f"{package}.{submodules[name]}"), name)
        except ModuleNotFoundError as error:
            if error.name != "torch":
                raise
            message = f"{package}.{name} needs torch; get it with `pip install torch`"
            raise ModuleNotFoundError(message, name="torch") from None

    return import_export
