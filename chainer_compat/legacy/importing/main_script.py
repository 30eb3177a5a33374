"""Loading a recipe's `__main__` script through the rewriter, like the recipe's modules.

Before running a script, Python asks `sys.path_hooks` whether the path is importable, as a zip file
is. If a hook accepts the path, Python runs the `__main__` that the hook's finder returns.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType

# A script that contains none of these keywords needs no rewrite, and starts faster without one.
_REWRITE_KEYWORDS = b"chainer espnet getiterator kaldiio numpy pkg_resources torch".split()


def install_script_hook() -> None:
    """Intercept the script `sys.argv[0]`. Call this at start-up, before Python opens it."""
    if os.path.isfile(sys.argv[0]):
        with open(sys.argv[0], "rb") as script:
            source = script.read()
        if any(keyword in source for keyword in _REWRITE_KEYWORDS):
            sys.path_hooks.insert(0, _ScriptFinder)


class _ScriptFinder:
    def __init__(self, path: str) -> None:
        if os.path.abspath(path) != os.path.abspath(sys.argv[0]):
            raise ImportError(path)
        sys.path_hooks.remove(_ScriptFinder)
        self._script = path

    def find_spec(self, name: str, target: "ModuleType | None" = None) -> "ModuleSpec | None":
        if name != "__main__":
            return None
        from importlib.util import spec_from_file_location

        from chainer_compat.legacy.importing.source_loader import ScriptLoader

        # Python has put the script itself in `sys.path[0]`, instead of its directory.
        del sys.path_importer_cache[self._script]
        directory = os.path.dirname(os.path.realpath(self._script))
        sys.path[:1] = [] if sys.flags.safe_path else [directory]
        return spec_from_file_location(name, self._script, loader=ScriptLoader(name, self._script))
