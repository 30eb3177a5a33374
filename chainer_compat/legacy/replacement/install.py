"""Applying the decisions in this process, and revising them when a fork monkeypatches a module."""

import dataclasses
import logging
from collections.abc import Callable, Collection
from types import ModuleType
from typing import Any

from chainer_compat.legacy.replacement import monkeypatch_detection
from chainer_compat.legacy.replacement.ast_digest import Definitions
from chainer_compat.legacy.replacement.selection import Decision, select_replacements
from chainer_compat.legacy.replacement.spec import Replacement

logger = logging.getLogger(__name__)


class _ModuleReplacements:
    """The decisions for one ESPnet module, and the means to revert those that were applied."""

    def __init__(self, module: ModuleType, warn: bool) -> None:
        self.decisions: list[Decision] = []
        self._module = module
        self._warn = warn
        loader: Any = module.__loader__
        self._definitions = Definitions(loader.get_source(module.__name__) or "")
        self._patched = monkeypatch_detection.find_patched_definitions(
            module, self._definitions.find_undecorated_names()
        )
        self._assigned: set[str] = set()
        self._revert_functions: dict[str, Callable[[], None]] = {}

    def update_decisions(self) -> None:
        """Decide again; install the newly selected replacements and revert the newly kept ones."""
        name, previous = self._module.__name__, self.decisions
        if _modules[name] is not self:  # The module has been reloaded.
            return
        self._assigned |= monkeypatch_detection.find_patched_readers()
        self.decisions = [
            *select_replacements(name, self._definitions, self._patched, self._assigned)
        ]
        for decision in self.decisions:
            if decision in previous:
                continue
            if decision.kept_because is None and decision.version:
                self._revert_functions[decision.title] = monkeypatch_detection.apply_reversibly(
                    decision.replacement.install, self._module, decision.version
                )
            else:
                self._revert_functions.pop(decision.title, lambda: None)()
                self.log_kept(decision)

    def record_assignment(self, name: str) -> None:
        """Update the decisions after a fork has assigned the module's global `name`."""
        self._assigned.add(name)
        self.update_decisions()

    def log_kept(self, decision: Decision) -> None:
        """Warn that `decision` keeps the checkout's code, unless the user asked for that."""
        if self._warn and decision.kept_because != "--keep":
            logger.warning("chainer-compat keeps your %s.", decision.describe_kept())


_modules: dict[str, _ModuleReplacements] = {}
_subclassed: dict[str, Decision] = {}


def replace_definitions(module: ModuleType, warn: bool) -> None:
    """Replace the unedited definitions of the ESPnet `module`; if `warn`, log each kept one."""
    _modules[module.__name__] = replacements = _ModuleReplacements(module, warn)
    replacements.update_decisions()
    monkeypatch_detection.watch_assignments(module, replacements.record_assignment)
    for reader in monkeypatch_detection.list_reader_packages(module):
        monkeypatch_detection.watch_assignments(reader, lambda _: replacements.update_decisions())


def list_decisions() -> list[Decision]:
    """Return the current decisions for the ESPnet modules that this process has imported."""
    return [
        _subclassed.get(decision.title, decision)
        for replacements in _modules.values()
        for decision in replacements.decisions
    ]


def list_kept_decisions() -> list[Decision]:
    """Return those of `list_decisions()` that keep the checkout's code."""
    return [decision for decision in list_decisions() if decision.kept_because]


def record_subclass(replacement: Replacement) -> None:
    """Record that a fork's subclass derives from the original class, not from `replacement`."""
    for decision in list_decisions():
        if decision.replacement is replacement and not decision.kept_because:
            _subclassed[decision.title] = dataclasses.replace(decision, kept_because="subclassed")
            _modules[replacement.module].log_kept(_subclassed[decision.title])


def check_not_replaced(parts: Collection[str]) -> None:
    """Raise a RuntimeError if a replacement of one of `parts` is already installed."""
    for decision in list_decisions():
        if decision.part in parts and not decision.kept_because:
            raise RuntimeError(
                f"it is too late to keep {decision.part}: call enable() before importing "
                f"{decision.replacement.module}"
            )
