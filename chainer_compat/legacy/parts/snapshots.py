"""ESPnet's snapshots and best-model files."""

import functools
import logging
import os
from types import ModuleType
from typing import Any

from chainer_compat import training
from chainer_compat.legacy.patching import Method, replace_names, wrap_method
from chainer_compat.legacy.replacement.spec import Replacement, make_installer
from chainer_compat.legacy.trainer.hooks import skip_unreported_value

logger = logging.getLogger(__name__)

_MODULE = "espnet.asr.asr_utils"


def _install_snapshot_object(module: ModuleType, version: str) -> None:
    replace_names(module, snapshot_object=training.snapshot_object)
    for name in ("torch_load", "torch_save"):
        if hasattr(module, name):
            replace_names(module, **{name: _wrap_model_argument(getattr(module, name))})


def _wrap_model_argument(function: Method) -> Method:
    """Make `torch_load` or `torch_save` unwrap its `model` as `snapshot_object` does."""

    @functools.wraps(function)
    def call_unwrapped(path: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        import torch

        is_wrapped = isinstance(model, torch.nn.Module) and (
            hasattr(model, "module") or any(hasattr(m, "_orig_mod") for m in model.modules())
        )
        return function(path, _UnwrappedModel(model) if is_wrapped else model, *args, **kwargs)

    return call_unwrapped


class _UnwrappedModel:
    """A proxy for a model, with no attribute `module` and no wrapper's prefix in its weights."""

    def __init__(self, model: Any) -> None:
        from chainer_compat.training.state import torch_modules

        self._model = model
        self.state_dict = functools.partial(torch_modules.get_model_weights, model)
        self.load_state_dict = functools.partial(torch_modules.load_weights, model)

    def __getattr__(self, name: str) -> Any:
        if name == "module":
            raise AttributeError(name)
        return getattr(self._model, name)


def _install_restore(module: ModuleType, version: str) -> None:
    restore = functools.partial(_restore_if_present, module._restore_snapshot)
    replace_names(module, _restore_snapshot=restore)


def _install_comparison(module: ModuleType, version: str) -> None:
    wrap_method(module.CompareValueTrigger, "__call__", skip_unreported_value)


def _restore_if_present(
    restore: Method, model: Any, snapshot: str, *args: Any, **kwargs: Any
) -> None:
    """Skip a missing best model `snapshot`: an old run may have been moved without that file."""
    if os.path.exists(snapshot):
        restore(model, snapshot, *args, **kwargs)
    else:
        logger.warning("%s is missing, so training continues with the current weights.", snapshot)


REPLACEMENTS = [
    # Replaced together, since ESPnet's `torch_resume` cannot read this package's snapshots.
    Replacement(
        _MODULE,
        ("torch_snapshot", "torch_resume"),
        make_installer(torch_resume=training.torch_resume, torch_snapshot=training.torch_snapshot),
        cost="a resume may not be exact, and does not restore the best models",
    ),
    Replacement(
        _MODULE,
        ("snapshot_object",),
        _install_snapshot_object,
        cost="a kill can leave a best model partly written",
    ),
    Replacement(
        _MODULE,
        ("_restore_snapshot",),
        _install_restore,
        cost="a missing best model ends the run",
    ),
    Replacement(
        _MODULE,
        ("CompareValueTrigger.__call__",),
        _install_comparison,
        cost="an epoch without validation ends the run",
    ),
]
