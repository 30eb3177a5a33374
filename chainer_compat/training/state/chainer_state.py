"""State that Chainer's serializers omit: hyperparameters, gradients, recurrent state."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from chainer_compat.training.snapshot.reader import Snapshot
from chainer_compat.training.snapshot.schema import STATE_GROUP

GRADIENTS = f"{STATE_GROUP}/gradients"
_RECURRENT_GROUP = f"{STATE_GROUP}/recurrent"

# The initial and the current value of each hyperparameter that has changed.
_Changes = dict[str, tuple[float, float]]


def get_hyperparameters(updater: Any) -> dict[str, float]:
    """Return the optimizers' numeric hyperparameters, under keys such as "main/eps"."""
    return {key: float(getattr(owner, name)) for key, owner, name in _iter_hyperparameters(updater)}


def get_hyperparameter_changes(initial: Mapping[str, float], updater: Any) -> _Changes:
    """Return the hyperparameters that differ from `initial`, as after eps decay."""
    items = get_hyperparameters(updater).items()
    return {key: (initial[key], value) for key, value in items if initial.get(key, value) != value}


def apply_hyperparameter_changes(
    changes: _Changes, initial: Mapping[str, float], updater: Any
) -> None:
    """Apply `changes`, except where `initial` differs from the saved run's initial value."""
    for key, owner, name in _iter_hyperparameters(updater):
        if key in changes and changes[key][0] == initial.get(key):
            setattr(owner, name, changes[key][1])


def save_gradients(updater: Any, serializer: Any) -> None:
    for key, parameter in _iter_parameters(updater):
        if parameter.grad is not None:
            serializer(key, parameter.grad)


def load_gradients(updater: Any, snapshot: Snapshot) -> None:
    for key, parameter in _iter_parameters(updater):
        if key in snapshot.state:
            parameter.grad = parameter.device.send(snapshot.state[key].copy())
    if snapshot.get_group(GRADIENTS) and getattr(updater, "start", None) is True:
        updater.start = False  # Else ESPnet's updaters clear the gradients before the next batch.


def save_recurrent_state(updater: Any, serializer: Any) -> None:
    """Save `h` and `c`, which stateful links such as `L.LSTM` carry into the next batch."""
    for key, link, name in _iter_recurrent_state(updater):
        if (variable := getattr(link, name)) is not None:
            serializer(key, variable.array)


def load_recurrent_state(updater: Any, snapshot: Snapshot) -> None:
    from chainer import Variable

    for key, link, name in _iter_recurrent_state(updater):
        if key in snapshot.state:
            setattr(link, name, Variable(link.device.send(snapshot.state[key].copy())))


def get_weight_shapes(updater: Any) -> dict[str, tuple[int, ...] | None]:
    """Return each parameter's shape, or None if uninitialized, under its key in a snapshot."""
    return {
        f"updater/model:{name}{path}": parameter.shape if parameter.is_initialized else None
        for name, model in _iter_models(updater)
        for path, parameter in model.namedparams()
    }


def _iter_hyperparameters(updater: Any) -> Iterator[tuple[str, Any, str]]:
    from chainer.optimizer import Hyperparameter

    for optimizer_name, optimizer in updater.get_all_optimizers().items():
        # A wrapper, such as ChainerMN's, forwards the attributes of the wrapped optimizer.
        if isinstance(getattr(optimizer, "hyperparam", None), Hyperparameter):
            for name, value in optimizer.hyperparam.get_dict().items():
                if np.ndim(value) == 0 and np.asarray(value).dtype.kind in "fi":
                    yield f"{optimizer_name}/{name}", optimizer.hyperparam, name


def _iter_models(updater: Any) -> Iterator[tuple[str, Any]]:
    from chainer import Link

    for name, optimizer in updater.get_all_optimizers().items():
        if isinstance(getattr(optimizer, "target", None), Link):
            yield name, optimizer.target


def _iter_parameters(updater: Any) -> Iterator[tuple[str, Any]]:
    for name, model in _iter_models(updater):
        for path, parameter in model.namedparams():
            yield f"{GRADIENTS}/{name}{path}", parameter


def _iter_recurrent_state(updater: Any) -> Iterator[tuple[str, Any, str]]:
    from chainer import Variable

    for model_name, model in _iter_models(updater):
        for path, link in model.namedlinks():
            for name in ("h", "c") if hasattr(link, "reset_state") else ():
                if type(vars(link).get(name, ())) in (Variable, type(None)):
                    yield f"{_RECURRENT_GROUP}/{model_name}{path.rstrip('/')}/{name}", link, name
