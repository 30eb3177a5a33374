"""What a module in `parts` declares."""

import importlib
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from types import ModuleType

from chainer_compat.legacy.patching import replace_names
from chainer_compat.legacy.replacement.ast_digest import Definitions


@dataclass(frozen=True)
class Replacement:
    """A change to some of ESPnet's definitions, made only if they match an upstream version.

    Attributes:
        module: The name of their module, such as "espnet.utils.dataset".
        definitions: Their names; "Class.method" names one method. The globals that they use must
            be unedited too. An old release may lack some; if it lacks all, nothing is replaced.
        install: Makes the change, given the module and the name of its version: the oldest
            release that has this version, or else the oldest commit.
        cost: The effect of keeping the checkout's code, as in "a resume is not exact".
        unsupported_versions: The upstream versions that behave differently, and so are kept.
        editable_globals: Globals that the replacement reads at run time, so a fork may edit them.
        fallback: A smaller replacement in the same module, tried if `definitions` are kept.
    """

    module: str
    definitions: tuple[str, ...]
    install: Callable[[ModuleType, str], None]
    cost: str
    unsupported_versions: Collection[str] = ()
    editable_globals: Collection[str] = ()
    fallback: "Replacement | None" = None

    @property
    def title(self) -> str:
        """The name in version tables and logs: the first definition."""
        return self.definitions[0]

    def compute_digest(self, source: Definitions) -> str | None:
        """Return the digest of `definitions` in `source`, or None if `source` has none of them."""
        return source.compute_digest(self.definitions, self.editable_globals)

    def find_helpers(self, source: Definitions) -> set[str]:
        """Return the globals of `source` that the original looks up and the replacement ignores."""
        return source.find_used_globals(self.definitions, self.editable_globals)

    def iter_with_fallbacks(self) -> Iterator["Replacement"]:
        """Yield this replacement, and then each smaller one."""
        yield self
        if self.fallback:
            yield from self.fallback.iter_with_fallbacks()


def make_installer(**replacements: object) -> Callable[[ModuleType, str], None]:
    """Return an `install` function that replaces the module's globals named in `replacements`."""
    return lambda module, version: replace_names(module, **replacements)


def load_replacements(part: str) -> list[Replacement]:
    """Import the module of `part`, such as "loader", and return its replacements."""
    return importlib.import_module(f"chainer_compat.legacy.parts.{part}").REPLACEMENTS
