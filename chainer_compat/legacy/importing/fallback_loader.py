"""Loading a module of `legacy/fallbacks` if the original package is missing or broken."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from types import ModuleType


def make_fallback_spec(name: str, original: ModuleSpec | None) -> ModuleSpec:
    """Return a spec that loads `original` or, if that fails, the fallback module `name`."""
    return ModuleSpec(name, _FallbackLoader(original))  # type: ignore[arg-type]


class _FallbackLoader:
    def __init__(self, original: ModuleSpec | None) -> None:
        self._original = original

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        if not self._load_original(name):
            sys.modules[name] = importlib.import_module(f"chainer_compat.legacy.fallbacks.{name}")

    def _load_original(self, name: str) -> bool:
        # A spec with no origin is a plain directory, such as a clone that was never built.
        if not (self._original and self._original.origin and self._original.loader):
            return False
        try:
            sys.modules[name] = module_from_spec(self._original)
            self._original.loader.exec_module(sys.modules[name])
        except (ImportError, OSError):  # The original was built for another torch or Python.
            return False
        return True
