"""ESPnet's `ChainerDataLoader`, and the dataset that it is given."""

import dis
import inspect
import sys
from types import ModuleType
from typing import Any

from chainer_compat import loader
from chainer_compat.legacy.patching import replace_names
from chainer_compat.legacy.replacement.install import record_subclass
from chainer_compat.legacy.replacement.spec import Replacement, make_installer

_MODULE = "espnet.utils.dataset"
# A method that sets one of these attributes tracks the position itself, as ESPnet's methods do.
_POSITION_ATTRIBUTES = {"iter", "len", "current_position", "epoch"}
_original_classes: dict[str, type] = {}


class _LayoutBase[Batch]:
    """Gives ESPnet's class the replacement's memory layout, so `__bases__` can swap the two."""


class ChainerDataLoader(loader.ChainerDataLoader):
    """The replacement. A subclass or monkeypatch that tracks the position gets ESPnet's class."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        subclasses = [base for base in cls.__mro__ if base not in loader.ChainerDataLoader.__mro__]
        if any(map(_manages_position, subclasses)):
            is_patched = _manages_position(ChainerDataLoader)
            old_base = loader.ChainerDataLoader if is_patched else ChainerDataLoader
            for base in subclasses:
                if old_base in base.__bases__:
                    new_base = _original_classes["ChainerDataLoader"]
                    base.__bases__ = tuple(new_base if b is old_base else b for b in base.__bases__)
            record_subclass(_LOADER)
        self = object.__new__(cls)
        # Only ESPnet's trainers prefetch by default. User code gets the workers that it requests.
        if sys._getframe(1).f_globals.get("__name__", "").startswith("espnet."):
            vars(self)["_prefetches_without_workers"] = True
        return self

    def _is_setting(self, name: str, value: Any) -> bool:
        # ESPnet's class has no DataLoader attributes, so a fork's subclass may use their names for
        # its own data, and a recipe may store the dataset that it passed.
        is_subclass = type(self) is not ChainerDataLoader
        is_unchanged = vars(self).get(name, self) is value
        return not (is_subclass or is_unchanged) and super()._is_setting(name, value)


def _manages_position(cls: type) -> bool:
    """Return whether a method of `cls` sets one of `_POSITION_ATTRIBUTES`, or reads `iter`."""
    members = (m.fget if isinstance(m, property) else m for m in vars(cls).values())
    return any(
        (instruction.opname == "STORE_ATTR" and instruction.argval in _POSITION_ATTRIBUTES)
        or (instruction.opname == "LOAD_ATTR" and instruction.argval == "iter")
        for function in filter(inspect.isfunction, members)
        for instruction in dis.get_instructions(function)
    )


def _install_loader(module: ModuleType, version: str) -> None:
    bases = (_LayoutBase, module.ChainerDataLoader)
    _original_classes["ChainerDataLoader"] = type("ChainerDataLoader", bases, {})
    replace_names(module, ChainerDataLoader=ChainerDataLoader)


def _declare_class(name: str, cost: str) -> Replacement:
    return Replacement(_MODULE, (name,), make_installer(**{name: getattr(loader, name)}), cost)


_LOADER = Replacement(
    _MODULE,
    ("ChainerDataLoader",),
    _install_loader,
    cost="workers are slower, and a resume is not exact",
)
REPLACEMENTS = [
    _LOADER,
    _declare_class("Transform", "each batch is copied once more"),
    _declare_class("TransformDataset", "a resume may not notice that the data has changed"),
]
