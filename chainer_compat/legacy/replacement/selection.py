"""Deciding which of an ESPnet module's definitions are replaced, and which are kept."""

from collections.abc import Collection, Iterator, Set
from dataclasses import dataclass
from typing import Literal

from chainer_compat.legacy import options
from chainer_compat.legacy.known_versions import load_version_tables
from chainer_compat.legacy.replacement.ast_digest import Definitions
from chainer_compat.legacy.replacement.spec import Replacement, load_replacements


@dataclass(frozen=True)
class Decision:
    """Whether one `replacement` of a `part` is installed.

    Attributes:
        version: The upstream version of the definitions, or None if their source is edited.
        kept_because: Why the checkout's code is kept, or None if it is replaced. `doctor --json`
            prints these values.
    """

    part: str
    replacement: Replacement
    version: str | None
    kept_because: Literal["edited", "patched", "subclassed", "unlike ours", "--keep"] | None

    @property
    def title(self) -> str:
        return self.replacement.title

    def describe_kept(self) -> str:
        """Return what is kept, the reason and the cost."""
        if self.kept_because == "--keep":
            return f"{self.part} (--keep)"
        name = f"{self.replacement.module.rpartition('.')[2]}.{self.title}"
        return f"{name} ({self.kept_because}), so {self.replacement.cost}"


def summarize_decisions(decisions: Collection[Decision]) -> tuple[list[str], list[str]]:
    """Return the names of the parts that `decisions` replace, and descriptions of what is kept."""
    kept = [decision for decision in decisions if decision.kept_because]
    kept_parts = {decision.part for decision in kept}
    parts = sorted({decision.part for decision in decisions if not decision.kept_because})
    replaced = [f"some of {part}" if part in kept_parts else part for part in parts]
    return replaced, list(dict.fromkeys(decision.describe_kept() for decision in kept))


def select_replacements(
    module_name: str,
    definitions: Definitions,
    patched: Set[str] = frozenset(),
    assigned: Set[str] = frozenset(),
) -> Iterator[Decision]:
    """Yield a decision for each replacement in a module, and for the fallback of each kept one.

    Args:
        module_name: The name of the ESPnet module.
        definitions: The module's parsed source.
        patched: The definitions that a fork monkeypatched before they could be replaced.
        assigned: The names that the fork assigned afterwards. Only a helper that the original
            would look up counts: a fork may wrap or overwrite the replacement itself.
    """
    kept_parts = options.KEEP.get()
    for part, table in load_version_tables().items():
        for first in load_replacements(part) if module_name in table else ():
            for replacement in first.iter_with_fallbacks() if first.module == module_name else ():
                if (digest := replacement.compute_digest(definitions)) is None:
                    break
                version = table[module_name][replacement.title].get(digest)
                if part in kept_parts:
                    yield Decision(part, replacement, version, "--keep")
                    break
                helpers = replacement.find_helpers(definitions)
                if version is None:
                    yield Decision(part, replacement, version, "edited")
                elif version in replacement.unsupported_versions:
                    yield Decision(part, replacement, version, "unlike ours")
                elif patched & {*replacement.definitions, *helpers} or assigned & helpers:
                    yield Decision(part, replacement, version, "patched")
                else:
                    yield Decision(part, replacement, version, None)
                    break
