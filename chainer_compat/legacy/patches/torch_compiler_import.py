"""Keeping torch's optimizers from importing `torch._dynamo`, which costs as much as `import torch`.

They import it only to exclude themselves from compilation. So the exclusions are removed until
other code imports `torch._dynamo`, as `torch.compile` does, and are then restored.
"""

import sys
from types import FunctionType, ModuleType
from typing import Any

from chainer_compat.legacy.importing.finder import call_after_import
from chainer_compat.legacy.options import KEEP

_COMPILER = "torch._dynamo"
# The attribute in which `torch._disable_dynamo` caches a function's excluded version.
_CACHE_ATTRIBUTE = "__dynamo_disable"
# All the names in torch's wrapper of `step`. A wrapper with other names is left unchanged.
_STEP_WRAPPER_NAMES = {
    *(_COMPILER, "_dynamo", "graph_break", "cast", "Optimizer"),
    *("is_grad_enabled", "set_grad_enabled", "defaults"),
}


def defer_compiler_import(torch: ModuleType) -> None:
    """Patch the optimizers of `torch`, unless the part "startup" is kept."""
    if _COMPILER in sys.modules or "startup" in KEEP.get():
        return
    classes = [value for value in vars(torch.optim).values() if isinstance(value, type)]
    methods = [m for cls in classes for m in vars(cls).values() if isinstance(m, FunctionType)]
    excluded = [m.__wrapped__ for m in methods if _CACHE_ATTRIBUTE in m.__code__.co_consts]  # type: ignore[attr-defined]
    step_codes = {m: m.__code__ for m in methods if {*m.__code__.co_names} == _STEP_WRAPPER_NAMES}
    for function in excluded:
        setattr(function, _CACHE_ATTRIBUTE, function)
    for step in step_codes:
        step.__code__ = _make_step_wrapper(None).__code__

    def restore_exclusions(compiler: ModuleType) -> None:
        for function in excluded:
            setattr(function, _CACHE_ATTRIBUTE, None)
        for step, code in step_codes.items():
            step.__code__ = code

    call_after_import(_COMPILER, restore_exclusions)


def _make_step_wrapper(step: Any) -> Any:
    """Return a wrapper whose code, like torch's, has `step` as its only free variable."""

    def call_step(*args: Any, **kwargs: Any) -> Any:
        import torch

        with torch.set_grad_enabled(args[0].defaults["differentiable"]):
            return step(*args, **kwargs)

    return call_step
