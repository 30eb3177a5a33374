"""`apex.amp` on `torch.amp`, for `--train-dtype O0` and `O1`.

The loss scale is part of each optimizer's `state_dict()`, so every kind of snapshot includes it.
"""

import contextlib
import functools
import logging
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

logger = logging.getLogger(__name__)

_SCALER_KEY = "loss_scaler"

_scaler = torch.amp.GradScaler(enabled=False)
# The autocast contexts of the forward passes that are running, by thread id.
_active_contexts: dict[int, list[torch.autocast]] = {}


def initialize(
    models: Any,
    optimizers: Any = None,
    enabled: bool = True,
    opt_level: str = "O1",
    verbosity: int = 1,
) -> Any:
    """Enable mixed precision, and return `models` and `optimizers` as they were passed.

    Args:
        models: A module or a list of modules, on the device that trains them.
        optimizers: An optimizer, a list of optimizers, or None.
        enabled: If False, nothing changes.
        opt_level: "O0" for float32, or "O1" for float16 autocasting with dynamic loss scaling.
        verbosity: Ignored.

    Raises:
        ValueError: `opt_level` is "O2" or "O3", which convert the weights to float16.
    """
    global _scaler
    if enabled and opt_level not in ("O0", "O1"):
        raise ValueError(
            f"opt_level {opt_level!r} needs apex.amp, which apex has removed; chainer-compat "
            "provides O0 and O1. Use --train-dtype O1 for mixed precision"
        )
    _scaler = torch.amp.GradScaler(enabled=False)
    if enabled and opt_level == "O1":
        device_type = next(_to_list(models)[0].parameters()).device.type
        _scaler = torch.amp.GradScaler(device_type)
        for model in _to_list(models):
            model.register_forward_pre_hook(functools.partial(_enter_autocast, device_type))
            model.register_forward_hook(_exit_autocast, always_call=True)
        for optimizer in _to_list(optimizers or []):
            optimizer.register_step_pre_hook(_drop_overflowed_gradients)
            optimizer.register_state_dict_post_hook(_save_scaler)
            optimizer.register_load_state_dict_pre_hook(_load_scaler)
    return models if optimizers is None else (models, optimizers)


@contextlib.contextmanager
def scale_loss(loss: Tensor, optimizers: Any) -> Iterator[Tensor]:
    """Yield the scaled `loss`. On exit, the gradients are unscaled and added to pending ones.

    After an overflow the gradients of `optimizers` are NaN, so that the next `step()` is skipped
    even if the run is resumed before that step.
    """
    if not _scaler.is_enabled():
        yield loss
        return
    optimizers = _to_list(optimizers)
    pending = {p: p.grad for optimizer in optimizers for p in master_params(optimizer)}
    for parameter in pending:
        parameter.grad = None
    yield _scaler.scale(loss.float())
    previous_scale = _scaler.get_scale()
    for optimizer in optimizers:
        _scaler.unscale_(optimizer)
    _scaler.update()
    has_overflowed = _scaler.get_scale() < previous_scale
    if has_overflowed:
        logger.warning(
            "The gradients overflowed, so this update is skipped. The loss scale is now %g.",
            _scaler.get_scale(),
        )
    for parameter, gradient in pending.items():
        if parameter.grad is None:
            parameter.grad = gradient
        elif has_overflowed:
            parameter.grad.fill_(torch.nan)
        elif gradient is not None:
            parameter.grad.add_(gradient)


def master_params(optimizer: Optimizer) -> Iterator[Tensor]:
    """Yield the parameters of `optimizer`, which are float32 under both supported levels."""
    for group in optimizer.param_groups:
        yield from group["params"]


def register_float_function(owner: Any, name: str) -> None:
    """Make `owner.name` run in float32, with its float16 tensor arguments converted."""
    function = getattr(owner, name)

    def to_float(value: Any) -> Any:
        return value.float() if torch.is_tensor(value) and value.dtype is torch.float16 else value

    @functools.wraps(function)
    def call_in_float(*args: Any, **kwargs: Any) -> Any:
        with torch.autocast("cuda", enabled=False), torch.autocast("cpu", enabled=False):
            return function(*map(to_float, args), **{k: to_float(v) for k, v in kwargs.items()})

    setattr(owner, name, call_in_float)


def init() -> None:
    """Do nothing: apex applied its registrations here, and this module applies them at once."""


def _to_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _enter_autocast(device_type: str, model: Module, args: object) -> None:
    context = torch.autocast(device_type, torch.float16)
    _active_contexts.setdefault(threading.get_ident(), []).append(context.__enter__())


def _exit_autocast(model: Module, args: object, output: object) -> None:
    _active_contexts[threading.get_ident()].pop().__exit__(None, None, None)


def _drop_overflowed_gradients(optimizer: Optimizer, args: object, kwargs: object) -> None:
    # An optimizer changes neither the value nor the state of a parameter without a gradient.
    gradients = [p.grad for p in master_params(optimizer) if p.grad is not None]
    if torch.nn.utils.get_total_norm(gradients).isnan():
        for parameter in master_params(optimizer):
            parameter.grad = None


def _save_scaler(optimizer: Optimizer, state: dict[str, Any]) -> None:
    state[_SCALER_KEY] = _scaler.state_dict()


def _load_scaler(optimizer: Optimizer, state: dict[str, Any]) -> None:
    if _SCALER_KEY in state:
        _scaler.load_state_dict(state[_SCALER_KEY])
