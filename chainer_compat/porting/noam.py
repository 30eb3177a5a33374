"""The learning-rate schedule of ESPnet's transformers, with the state that its snapshots hold."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch

_SCALAR_KEYS = ("_step", "warmup", "factor", "model_size", "_rate")


class NoamOpt:
    """Wrap an optimizer, and set its learning rate before each step.

    The rate rises linearly for `warmup` steps, to `factor / sqrt(model_size * warmup)`, and then
    falls with the square root of the step.

    Args:
        model_size: The transformer's dimension.
        factor: A constant multiplier of the rate.
        warmup: The number of steps until the rate peaks.
        optimizer: The optimizer whose `lr` is set.

    Example:
        >>> adam = torch.optim.Adam(torch.nn.Linear(2, 2).parameters())
        >>> optimizer = NoamOpt(model_size=256, factor=1.0, warmup=4, optimizer=adam)
        >>> [optimizer.rate(step) for step in (1, 4, 16)]
        [0.0078125, 0.03125, 0.015625]
    """

    def __init__(
        self, model_size: int, factor: float, warmup: int, optimizer: torch.optim.Optimizer
    ) -> None:
        if model_size <= 0 or warmup <= 0:
            raise ValueError(f"model_size ({model_size}) and warmup ({warmup}) must be above 0")
        self.model_size = model_size
        self.factor = factor
        self.warmup = warmup
        self.optimizer = optimizer
        self._step = 0
        self._rate = 0.0

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        """The parameter groups of `optimizer`."""
        return self.optimizer.param_groups

    def rate(self, step: int | None = None) -> float:
        """Return the learning rate of `step`, counted from 1; by default, of the last step."""
        step = self._step if step is None else step
        scale = min(step**-0.5, step * self.warmup**-1.5) if step else 0.0
        return self.factor * self.model_size**-0.5 * scale

    def step(self) -> None:
        """Set the next learning rate, and update the parameters."""
        self._step += 1
        self._rate = self.rate()
        for group in self.param_groups:
            group["lr"] = self._rate
        self.optimizer.step()

    def zero_grad(self, set_to_none: bool = False) -> None:
        """Clear the gradients. With `set_to_none=False`, momentum updates a skipped layer too."""
        self.optimizer.zero_grad(set_to_none)

    def state_dict(self) -> dict[str, Any]:
        """Return the state under ESPnet's keys."""
        scalars = {name: getattr(self, name) for name in _SCALAR_KEYS}
        return {**scalars, "optimizer": self.optimizer.state_dict()}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Load this class's or ESPnet's `state_dict`, including its `factor` and `warmup`."""
        for key in (*_SCALAR_KEYS, "optimizer"):
            if key not in state_dict:
                raise ValueError(f"state_dict is not the state of a Noam optimizer: no {key!r}")
        self.optimizer.load_state_dict(state_dict["optimizer"])
        for name in _SCALAR_KEYS:
            setattr(self, name, state_dict[name])


def get_std_opt(
    model_params: torch.nn.Module | Iterable[Any], d_model: int, warmup: int, factor: float
) -> NoamOpt:
    """Return the optimizer of `--opt noam`: Adam under the Noam schedule.

    Args:
        model_params: A model, as ESPnet 0.6 passes, or its parameters.
        d_model: `--adim`.
        warmup: `--transformer-warmup-steps`.
        factor: `--transformer-lr`.

    Example:
        >>> optimizer = get_std_opt(torch.nn.Linear(2, 2), d_model=256, warmup=25000, factor=10.0)
    """
    if isinstance(model_params, torch.nn.Module):
        model_params = model_params.parameters()
    adam = torch.optim.Adam(model_params, lr=0.0, betas=(0.9, 0.98), eps=1e-9)
    return NoamOpt(d_model, factor, warmup, adam)
