"""`observe_lr` and the shift extensions, on the parameter groups of a torch optimizer."""

import contextlib
import json
from functools import partial
from typing import Any

from chainer_compat.core.optional_imports import get_loaded_torch
from chainer_compat.core.protocols import Deserializer
from chainer_compat.legacy.patches.chainer_observers import is_torch_optimizer
from chainer_compat.legacy.patching import Method, replace_names, wrap_method
from chainer_compat.training.state.object_graph import is_tensor

_SHIFTS = ("Exponential", "Inverse", "Linear", "Multistep", "Polynomial", "Step", "Warmup")
# Chainer's names of Adam's hyperparameters, with the key and the index in a parameter group.
_ALIASES = {
    "alpha": ("lr", None),
    "beta1": ("betas", 0),
    "beta2": ("betas", 1),
    "weight_decay_rate": ("weight_decay", None),
}
# The attribute of a shift, and its key in a snapshot. It is a dict with these items:
#   "scales": each group's value, relative to that of the first group with a nonzero value.
#   "start": the initial value, if the shift has read it from the optimizer. After a resume the
#       optimizer has only the shifted value.
_STATE = "_param_groups"


def patch_shifts(chainer: Any) -> None:
    extensions = chainer.training.extensions
    for cls in (getattr(extensions, f"{name}Shift") for name in _SHIFTS):
        wrap_method(cls, "initialize", _initialize_shift)
        wrap_method(cls, "__call__", _call_with_view)
        wrap_method(cls, "serialize", _serialize_shift)
        if hasattr(cls, "_get_optimizer"):  # A subclass's own `__call__` uses it.
            wrap_method(cls, "_get_optimizer", _get_optimizer_or_view)

    def observe_lr(optimizer_name: str = "main", observation_key: str = "lr") -> Any:
        """Return an extension that records the learning rate of a Chainer or torch optimizer."""
        return extensions.observe_value(observation_key, partial(_get_rate, optimizer_name))

    replace_names(extensions.value_observation, observe_lr=observe_lr)


class _HyperparameterView:
    """Presents one hyperparameter of all parameter groups as an attribute, as Chainer expects."""

    def __init__(self, optimizer: Any, name: str, scales: list[float]) -> None:
        key, index = _locate_hyperparameter(optimizer, name)
        vars(self).update(_optimizer=optimizer, _key=key, _index=index, _scales=scales)
        values = [group[key] for group in optimizer.param_groups]
        values = [float(value if index is None else value[index]) for value in values]
        scaled = zip(values, scales or values, strict=False)
        reference = vars(self)[name] = next((value for value, scale in scaled if scale), 0.0)
        scales += [value / reference if reference else 1.0 for value in values[len(scales) :]]

    def __setattr__(self, name: str, value: Any) -> None:
        key, index = self._key, self._index
        vars(self)[name] = float(value)
        for group, scale in zip(self._optimizer.param_groups, self._scales, strict=False):
            items = [group[key]] if index is None else list(group[key])
            if is_tensor(items[index or 0]):  # A captured or compiled step references the tensor.
                items[index or 0].fill_(float(value) * scale)
            else:
                items[index or 0] = float(value) * scale
            group[key] = items[0] if index is None else tuple(items)
        _mirror_attribute(self._optimizer, name, value)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._optimizer, name)


def _mirror_attribute(optimizer: Any, name: str, value: float) -> None:
    """A recipe that adapts its optimizer to Chainer by hand may read the attribute that is set."""
    if _is_unwrapped(optimizer) and vars(optimizer).keys() & {"target", name}:
        setattr(optimizer, name, value)


def _is_unwrapped(optimizer: Any) -> bool:
    return isinstance(optimizer, get_loaded_torch().optim.Optimizer)


def _locate_hyperparameter(optimizer: Any, name: str) -> tuple[str, int | None]:
    is_key = name in optimizer.param_groups[0]
    return (name, None) if is_key else _ALIASES.get(name, (name, None))


def _is_group_hyperparameter(optimizer: Any, name: str) -> bool:
    """Return False also for a property, or for a wrapper's attribute such as Noam's `factor`."""
    if not (is_torch_optimizer(optimizer) and getattr(optimizer, "param_groups", None)):
        return False
    has_attribute = hasattr(type(optimizer) if _is_unwrapped(optimizer) else optimizer, name)
    key, _ = _locate_hyperparameter(optimizer, name)
    return not has_attribute and key in optimizer.param_groups[0]


def _get_rate(optimizer_name: str, trainer: Any) -> Any:
    optimizer = trainer.updater.get_optimizer(optimizer_name)
    is_torch = _is_group_hyperparameter(optimizer, "lr")
    return (_HyperparameterView(optimizer, "lr", []) if is_torch else optimizer).lr


def _get_optimizer_or_view(get_optimizer: Method, shift: Any, trainer: Any) -> Any:
    optimizer = get_optimizer(shift, trainer)
    if not _is_group_hyperparameter(optimizer, shift._attr):
        return optimizer
    if _STATE not in vars(shift):
        # Shifts share the scales, which are lost once an earlier shift has set the value to zero.
        scales = vars(trainer).setdefault("_param_group_scales", {})
        setattr(shift, _STATE, {"scales": scales.setdefault((id(optimizer), shift._attr), [])})
    return _HyperparameterView(optimizer, shift._attr, getattr(shift, _STATE)["scales"])


def _get_configured_optimizer(shift: Any, trainer: Any) -> Any:
    return shift._optimizer or trainer.updater.get_optimizer("main")


def _call_with_view(method: Method, shift: Any, trainer: Any) -> None:
    view = _get_optimizer_or_view(_get_configured_optimizer, shift, trainer)
    original, shift._optimizer = shift._optimizer, view
    try:
        _restore_start(shift)
        method(shift, trainer)
    finally:
        shift._optimizer = original


def _get_start_attribute(shift: Any) -> str:
    return "_warmup_start" if hasattr(shift, "_warmup_start") else "_init"


def _restore_start(shift: Any) -> None:
    if "start" in (state := vars(shift).get(_STATE, {})):
        setattr(shift, _get_start_attribute(shift), state["start"])


def _initialize_shift(initialize: Method, shift: Any, trainer: Any) -> None:
    is_resumed = _STATE in vars(shift) and trainer.updater.iteration > 0
    view = _get_optimizer_or_view(_get_configured_optimizer, shift, trainer)
    if not isinstance(view, _HyperparameterView):
        initialize(shift, trainer)
    elif is_resumed:
        # The groups have their saved values, which `initialize` may reset.
        _restore_start(shift)
        _mirror_attribute(view._optimizer, shift._attr, getattr(view, shift._attr))
    else:
        if getattr(shift, _get_start_attribute(shift), 0) is None:
            getattr(shift, _STATE)["start"] = getattr(view, shift._attr)
        _call_with_view(initialize, shift, trainer)


def _serialize_shift(serialize: Method, shift: Any, serializer: Any) -> None:
    serialize(shift, serializer)
    if isinstance(serializer, Deserializer):
        with contextlib.suppress(KeyError):
            if text := serializer(_STATE, ""):
                setattr(shift, _STATE, json.loads(text))
    elif _STATE in vars(shift):
        serializer(_STATE, json.dumps(getattr(shift, _STATE)))
