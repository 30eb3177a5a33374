"""The import hook behind `enable`.

Every Python process of a recipe imports this module, so it has almost no imports. A patch is
imported only when its target module is.

On each import, `_Finder` gets the spec from the other finders. A recipe's own file gets a
`RecipeLoader`. A module with `SOURCE_EDITS` or callbacks gets a `_PatchingLoader`, which executes
the module and then calls its entries in `registry` and those added by `call_after_import`.
"""

import importlib
import sys

from chainer_compat.legacy.importing import registry
from chainer_compat.legacy.importing.recipe_detection import is_recipe

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

_callbacks: "dict[str, list[Callable[[ModuleType], None]]]" = {}
_pending_library_patches = list(registry.LIBRARY_PATCHES)


def install_import_hook() -> None:
    """Patch the loaded modules now, and the others on import. Later calls do nothing."""
    if _Finder in sys.meta_path:
        return
    _remove_stale_chainer_modules()
    if _intercept_recipe_script() or {"chainer", "espnet"} & sys.modules.keys():
        _register_library_patches()
    sys.meta_path.insert(0, _Finder)
    for name in registry.SOURCE_EDITS:
        if sys.modules.get(name):
            importlib.reload(sys.modules[name])
    register_patches(registry.PATCHES)


def call_after_import(name: str, callback: "Callable[[ModuleType], None]") -> None:
    """Call `callback(module)` after each import of `name`, and now if `name` is loaded."""
    _callbacks.setdefault(name, []).append(callback)
    if module := sys.modules.get(name):
        callback(module)


def _intercept_recipe_script() -> bool:
    """Return whether `__main__` is recipe code. If so and it has not started, have it rewritten."""
    if script_path := getattr(sys.modules["__main__"], "__file__", None):
        return is_recipe(script_path)
    if sys.argv[0] in ("", "-", "-c", "-m") or not is_recipe(sys.argv[0]):
        return False
    from chainer_compat.legacy.importing.main_script import install_script_hook

    install_script_hook()
    return True


def _register_library_patches() -> None:
    # Import `collections` before registering its patch. Otherwise `import functools` would trigger
    # that patch, which needs `functools`, while `functools` is partially initialized.
    import collections  # noqa: F401

    patches = _pending_library_patches.copy()
    _pending_library_patches.clear()
    register_patches(patches)


def register_patches(patches: "Iterable[tuple[str, str]]") -> None:
    """Register `patches`, rows in the format of `registry.PATCHES`."""
    for name, patch in patches:
        call_after_import(name, _make_lazy_callback(patch))


def _remove_stale_chainer_modules() -> None:
    # A failed `import chainer` leaves submodules behind, which would break the next import.
    if "chainer" not in sys.modules:
        for name in [name for name in sys.modules if name.startswith(("chainer.", "chainerx"))]:
            del sys.modules[name]


def _make_lazy_callback(patch: str) -> "Callable[[ModuleType], None]":
    module_name, _, function_name = patch.rpartition(".")
    return lambda module: getattr(
        importlib.import_module(f"chainer_compat.legacy.{module_name}"), function_name
    )(module)


def _install_chainer_hint() -> None:
    """Add an install hint to an uncaught import error, since `find_spec` must not raise."""
    original_hook = sys.excepthook

    def add_hint(error_type: "Any", error: BaseException, traceback: "Any") -> None:
        if isinstance(error, ModuleNotFoundError) and error.name == "chainer":
            error.add_note("Install Chainer with `chainer-compat install-chainer`.")
        original_hook(error_type, error, traceback)

    if getattr(original_hook, "__module__", None) != __name__:
        sys.excepthook = add_hint


class _Finder:
    """Delegates to the other finders, and replaces the loader of each module to be changed."""

    @classmethod
    def find_spec(
        cls, name: str, path: "Sequence[str] | None" = None, target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        finders = sys.meta_path[sys.meta_path.index(cls) + 1 :]
        specs = (f.find_spec(name, path, target) for f in finders if hasattr(f, "find_spec"))
        spec = next(filter(None, specs), None)
        if name in registry.FALLBACKS:
            from chainer_compat.legacy.importing.fallback_loader import make_fallback_spec

            return make_fallback_spec(name, spec)
        if name == "chainer" and spec:
            _register_library_patches()
        elif name == "chainer":
            _install_chainer_hint()
        if spec is None or spec.loader is None:
            return spec
        if spec.has_location and spec.origin and is_recipe(spec.origin):
            from chainer_compat.legacy.importing.source_loader import to_recipe_loader

            _register_library_patches()
            spec.loader = to_recipe_loader(spec.loader)
        if name in _callbacks or name in registry.SOURCE_EDITS:
            spec.loader = _PatchingLoader(spec.loader)  # type: ignore[assignment]
        return spec


class _PatchingLoader:
    """A proxy for a module's original loader, until the module has been executed and patched."""

    def __init__(self, loader: "Any") -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._loader, name)

    def exec_module(self, module: "Any") -> None:
        name = module.__name__
        module.__loader__ = module.__spec__.loader = self._loader
        if name in registry.SOURCE_EDITS:
            source = self._loader.get_source(name)
            for old, new in registry.SOURCE_EDITS[name].items():
                source = source.replace(old, new)
            exec(compile(source, module.__file__, "exec"), vars(module))
        else:
            self._loader.exec_module(module)
        for callback in _callbacks.get(name, ()):
            callback(module)
