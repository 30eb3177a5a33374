"""The hyperparameters of torch optimizers, which loading a snapshot overwrites."""

import logging
from collections.abc import Mapping
from typing import Any

import torch
from torch.nn.parameter import is_lazy
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from chainer_compat.training.state.weight_shapes import FINE_TUNING_ADVICE

logger = logging.getLogger(__name__)

# The settings that distinguish Adam, Adadelta, SGD, RMSprop and Adagrad in every release of torch.
_DISTINGUISHING_KEYS = {"betas", "rho", "dampening", "centered", "lr_decay"}
# Only a schedule changes these keys; "factor" is the learning rate of ESPnet's Noam optimizer.
_RATE_KEYS = ("lr", "factor", "warmup")
# The state of Adam, Adadelta and SGD that has its parameter's shape.
_MOMENT_KEYS = {"exp_avg", "square_avg", "momentum_buffer"}


def get_settings(optimizer: Any) -> dict[str, float]:
    """Return the numeric settings of the first group, and of a wrapper such as ESPnet's Noam."""
    group = dict(next(iter(getattr(optimizer, "param_groups", ())), {}))
    if "initial_lr" in group:  # A scheduler has scaled "lr" already.
        group["lr"] = group.pop("initial_lr")
    if not isinstance(optimizer, torch.optim.Optimizer):
        noam = {key: getattr(optimizer, key) for key in _RATE_KEYS[1:] if hasattr(optimizer, key)}
        group = {key: value for key, value in group.items() if not (noam and key == "lr")} | noam
    return {name: float(value) for name, value in group.items() if type(value) in (int, float)}


def warn_of_overrides(
    optimizer: Any, requested: Mapping[str, float], initial: Mapping[str, float]
) -> None:
    """Warn of each setting that the user has changed and that the snapshot has overwritten.

    Args:
        optimizer: An optimizer whose state has been loaded.
        requested: Its settings before loading.
        initial: The settings that the snapshot's run started with; empty if unknown.
    """
    loaded = get_settings(optimizer)
    # Without `initial`, a user's change of eps cannot be distinguished from eps decay.
    initial = initial or {name: loaded[name] for name in _RATE_KEYS if name in loaded}
    for name, value in requested.items():
        if value not in (initial.get(name, value), loaded.get(name, value)):
            logger.warning(
                "The optimizer's %s is set to %g, but training goes on with the snapshot's %g.",
                *(name, value, loaded[name]),
            )


def check_optimizer_type(optimizer: Any, state: Mapping[str, Any]) -> None:
    """Raise a ValueError if `state` is another type's, which torch would load and then fail on."""
    if not hasattr(optimizer, "param_groups"):
        return
    if _infer_type(optimizer.state_dict()) != _infer_type(state):
        raise ValueError(
            f"it was trained with another optimizer than {type(optimizer).__name__}; "
            "use the one that it was trained with"
        )


def check_trained_parameters(optimizer: Any, state: Mapping[str, Any]) -> None:
    """Raise a ValueError if `state` has other parameters in number or in shape than `optimizer`."""
    state = state.get("optimizer", state) if hasattr(optimizer, "param_groups") else {}
    if "param_groups" not in state:
        return
    saved = [key for group in state["param_groups"] for key in group["params"]]
    current = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    if len(saved) != len(current):
        raise make_freezing_error(f"it trains {len(saved)} parameters, and this run {len(current)}")
    for key, parameter in zip(saved, current, strict=True):
        for name in _MOMENT_KEYS & state.get("state", {}).get(key, {}).keys():
            shape = getattr(state["state"][key][name], "shape", None)
            if shape and not is_lazy(parameter) and shape != parameter.shape:
                raise make_freezing_error(
                    f"it trains a parameter of shape {tuple(shape)} where this run has "
                    f"{tuple(parameter.shape)}"
                )


def make_freezing_error(difference: str) -> ValueError:
    return ValueError(
        f"it was trained with other frozen parameters: {difference}. Use the --freeze-mods that it "
        f"was trained with, or {FINE_TUNING_ADVICE}"
    )


def _infer_type(state: Mapping[str, Any]) -> object:
    if "param_groups" in state:
        return [_DISTINGUISHING_KEYS & group.keys() for group in state["param_groups"][:1]]
    return {"wraps": _infer_type(state["optimizer"])} if "optimizer" in state else None


def undo_initial_step(scheduler: object, loaded_rates: list[tuple[dict[str, Any], Any]]) -> None:
    """Restore each group's rate in `loaded_rates`, if creating `scheduler` has reset it."""
    if isinstance(scheduler, LRScheduler) and not isinstance(scheduler, ReduceLROnPlateau):
        groups = scheduler.optimizer.param_groups
        for group, initial_rate in zip(groups, scheduler.get_last_lr(), strict=False):
            if group["lr"] == initial_rate:
                group["lr"] = next((lr for g, lr in loaded_rates if g is group), initial_rate)
