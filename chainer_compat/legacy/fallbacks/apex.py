"""Makes `from apex import amp` work where apex is not installed, or no longer has `amp`."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType


def register_finder(_: ModuleType) -> None:
    """Provide `apex.amp` in this process. An installed `apex.amp` is found first."""
    sys.meta_path.append(_ApexImporter())


class _ApexImporter:
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name in ("apex", "apex.amp"):
            return ModuleSpec(name, self, is_package=name == "apex")  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        if module.__name__ == "apex.amp":
            sys.modules["apex.amp"] = importlib.import_module(f"{__package__}.apex_amp")
