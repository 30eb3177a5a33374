"""ESPnet's `Transformation`, and each preprocessing step whose class is unedited.

The step classes are not replaced, since forks subclass them. An unedited one is marked with
`_VERSION_ATTRIBUTE`, and `Transformation` builds this package's step for a marked class.
"""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from chainer_compat import preprocess
from chainer_compat.legacy.importing.recipe_detection import is_old_recipe
from chainer_compat.legacy.replacement.monkeypatch_detection import find_patched_definitions
from chainer_compat.legacy.replacement.spec import Replacement, make_installer
from chainer_compat.preprocess import registry

_VERSION_ATTRIBUTE = "_chainer_compat_upstream_version"
_FUNC_TRANS = "espnet.transform.functional:FuncTrans"
# The versions of `CMVN` that undo its two steps in the wrong order.
_MISORDERED_REVERSE = {"0.6.0.post1"}


class Transformation(preprocess.Transformation):
    """The replacement, which also builds the checkout's own types and edited classes."""

    def make_step(self, type_name: str, options: dict[str, Any]) -> Callable[..., Any]:
        from espnet.transform.transformation import dynamic_import, import_alias

        original = dynamic_import(type_name, import_alias)
        version = _get_upstream_version(original)
        if version is None or (options.get("reverse") and version in _MISORDERED_REVERSE):
            return original(**options)
        replacement = registry.find_builtin_class(_get_import_path(original), options)
        if replacement is None:
            return original(**options)
        if hasattr(replacement, "old_librosa"):
            source = sys.modules[original.__module__].__file__ or ""
            options = {"old_librosa": is_old_recipe(source, until=2021), **options}
        return replacement.from_options(options)


def _get_import_path(step_class: type) -> str:
    return f"{step_class.__module__}:{step_class.__qualname__}"


def _get_upstream_version(step_class: Any) -> str | None:
    """Return None if `step_class` or its base `FuncTrans` is edited or monkeypatched."""
    if not isinstance(step_class, type):
        return None
    bases = [base for base in step_class.__bases__ if _get_import_path(base) == _FUNC_TRANS]
    for cls in (step_class, *bases):
        if _VERSION_ATTRIBUTE not in vars(cls):
            return None
        if find_patched_definitions(sys.modules[cls.__module__], [cls.__name__]):
            return None
    return vars(step_class)[_VERSION_ATTRIBUTE]


def _declare_step(import_path: str) -> Replacement:
    module_name, _, name = import_path.partition(":")

    def install(module: ModuleType, version: str) -> None:
        setattr(getattr(module, name), _VERSION_ATTRIBUTE, version)

    has_generator = module_name.endswith(".perturb") and name != "RIRConvolve"
    cost = "a resume is not exact if you use it" if has_generator else "it runs more slowly"
    return Replacement(module_name, (name,), install, cost)


REPLACEMENTS = [
    Replacement(
        "espnet.transform.transformation",
        ("Transformation",),
        make_installer(Transformation=Transformation),
        cost="preprocessing is slower, and a resume is not exact if it perturbs recordings",
        editable_globals=("import_alias",),
    ),
    *map(_declare_step, [_FUNC_TRANS, *registry.BUILTIN_CLASSES]),
]
