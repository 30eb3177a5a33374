"""Making `Trainer.run` wait for background writes before it calls code that may read them."""

from collections.abc import Callable
from types import FunctionType
from typing import Any

# Prefixes of the qualified names of triggers and extensions that neither read a snapshot nor change
# a model. Their subclasses do not match. training/output/access_guard.py covers their callbacks.
_KNOWN_PREFIXES = (
    "chainer.training.triggers.",
    "chainer.training.util.",
    "chainer.training.extensions.log_report.",
    "chainer.training.extensions.plot_report.",
    "chainer.training.extensions.print_report.",
    "chainer.training.extensions.progress_bar.",
    "chainer_compat.training.extensions.",
    "espnet.asr.asr_utils.CompareValueTrigger.",
    "espnet.lm.lm_utils.MakeSymlinkToBestModel.",
    "espnet.utils.training.tensorboard_logger.TensorboardLogger.",
)


def is_known_component(component: Any) -> bool:
    """Return whether `component`, a trigger or an extension, may run during a background write."""
    return _get_qualified_name(component).startswith(_KNOWN_PREFIXES)


def is_stock_component(component: Any) -> bool:
    """Return whether Chainer, ESPnet or this package defines `component`, or its class."""
    return _get_qualified_name(component).startswith(("chainer.", "chainer_compat.", "espnet."))


def _get_qualified_name(component: Any) -> str:
    owner = component if isinstance(component, FunctionType) else type(component)
    return f"{owner.__module__}.{owner.__qualname__}."


class EntryProxy:
    """Stands for a Trainer's extension `entry`, whose attributes `run` reads just before each call.

    Args:
        callback: Receives `is_known_component` of the trigger or extension that is about to run.
    """

    def __init__(self, entry: Any, callback: Callable[[bool], None]) -> None:
        self._entry, self._callback = entry, callback

    def __getattr__(self, name: str) -> Any:
        return getattr(self._entry, name)

    @property
    def trigger(self) -> Any:
        self._callback(is_known_component(self._entry.trigger))
        return self._entry.trigger

    @property
    def extension(self) -> Any:
        self._callback(is_known_component(self._entry.extension))
        return self._entry.extension
