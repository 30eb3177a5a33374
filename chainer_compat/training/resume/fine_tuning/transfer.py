"""Fitting a file's weights to a model, whose vocabularies may differ. Nothing here changes it."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from chainer_compat.training.state.global_rng import get_global_rng_state, set_global_rng_state
from chainer_compat.training.state.object_graph import is_tensor
from chainer_compat.training.state.weight_shapes import find_shape_mismatch
from chainer_compat.training.trainer_protocol import ModelDescription, Vocabulary

# Tensors or NumPy arrays, by name.
type Weights = dict[str, Any]


class Backend(Protocol):
    """A trainer's main `model`, and the file's weights under that model's names.

    Attributes:
        other_models: The names of the trainer's other models, which the file does not describe.
    """

    model: Any
    saved_weights: Weights
    other_models: Sequence[str]

    def get_weights(self, model: Any) -> Weights:
        """Return the weights of `self.model`, or of another instance of its class."""

    def list_tied_names(self) -> list[list[str]]:
        """Return the names of the parameters, grouped by the memory that they share."""

    def load_weights(self, weights: Weights) -> None: ...


@dataclass(frozen=True)
class Remapping:
    """The tensors in which `row_count` rows have followed their tokens. See `WeightTransfer`."""

    vocabulary_name: str
    tensor_names: list[str]
    row_count: int
    new_tokens: list[str]


@dataclass
class WeightTransfer:
    """A value for each of a model's `weights`. Those in `kept_names` are the model's own."""

    weights: Weights
    kept_names: list[str]
    remappings: list[Remapping] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def plan_transfer(backend: Backend, model: ModelDescription, path: Path | None) -> WeightTransfer:
    """Fit the weights of the file at `path`, or raise a ValueError that names a tensor."""
    current = backend.get_weights(backend.model)
    kept = {name: value for name, value in current.items() if model.is_configured(name)}
    saved = {k: v for k, v in backend.saved_weights.items() if not model.is_configured(k)}
    transfer = WeightTransfer(saved | kept, list(kept))
    # Shapes may differ until the rows are remapped.
    _check_shapes(dict.fromkeys(transfer.weights), current)
    pairs = list(zip(model.read_vocabularies(path), model.vocabularies, strict=True))
    row_maps = [map_rows(old.tokens, new.tokens) for old, new in pairs]
    if any(row_map is not None for row_map in row_maps):
        token_axes = _find_token_axes(backend, model, current)
        for name, axes in token_axes.items():
            changed = {axis: index for axis, index in axes.items() if row_maps[index] is not None}
            for axis, index in changed.items():
                _check_rows(name, axis, saved[name], current[name], *pairs[index])
            if changed:
                rows = {axis: row_maps[index] or {} for axis, index in changed.items()}
                transfer.weights[name] = _copy_rows(name, saved[name], current[name], rows)
        for index, ((_, new), row_map) in enumerate(zip(pairs, row_maps, strict=True)):
            names = [name for name, axes in token_axes.items() if index in axes.values()]
            if names and row_map is not None:
                tokens = [t or f"#{i}" for i, t in enumerate(new.tokens) if i not in row_map]
                transfer.remappings.append(Remapping(new.name, names, len(row_map), tokens))
    transfer.warnings = [
        f"The {new.name} has its old size and is loaded by id, although {old.missing_reason}."
        for (old, new), row_map in zip(pairs, row_maps, strict=True)
        if row_map is None and old.missing_reason
    ]
    _check_shapes(transfer.weights, current)
    _check_tied_weights(backend, transfer.weights)
    return transfer


def map_rows(old: Sequence[str], new: Sequence[str]) -> dict[int, int] | None:
    """Return the old id of each new id whose token is in `old`, or None if the ids are the same.

    An unknown token is "". Of two ids for one token the last counts, as in Kaldi's sym2int.pl.
    """
    old_ids = {token: token_id for token_id, token in enumerate(old) if token}
    row_map = {i: old_ids[token] for i, token in enumerate(new) if token in old_ids}
    if len(old) == len(new) and all(
        a == b or not (b in old_ids or (a and b)) for a, b in zip(old, new, strict=True)
    ):
        return None
    # The blank keeps its role even if the dictionary lists the same symbol.
    return row_map | {0: 0}


def _get_shape(value: Any) -> tuple[int, ...] | None:
    """Return None for an uninitialized parameter, and for a value that is not an array."""
    if is_tensor(value):
        from torch.nn.parameter import is_lazy

        return None if is_lazy(value) else tuple(value.shape)
    return value.shape if isinstance(value, np.ndarray) and value.dtype != object else None


def _check_shapes(saved: Mapping[str, Any], current: Mapping[str, Any]) -> None:
    shapes = ({name: _get_shape(v) for name, v in side.items()} for side in (saved, current))
    if mismatch := find_shape_mismatch(*shapes):
        raise ValueError(f"{mismatch}; use the model settings that it was trained with")


def _find_token_axes(
    backend: Backend, model: ModelDescription, current: Weights
) -> dict[str, dict[int, int]]:
    """Return, by tensor name and axis, the index of the vocabulary that indexes the axis.

    Those are the axes that grow when the model is built with larger vocabularies. A size proves
    nothing, since a hidden layer may have as many units as there are tokens.
    """
    sizes = {len(vocabulary.tokens) for vocabulary in model.vocabularies}
    rng_state, disabled_level = get_global_rng_state(False), logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        larger = backend.get_weights(model.build_larger_model())
    except Exception as error:  # A recipe's constructor may raise anything.
        names = [name for name, value in current.items() if sizes & set(_get_shape(value) or ())]
        raise ValueError(
            f"cannot determine whether tokens index {_format_names(names or list(current))}: "
            f"building {type(backend.model).__name__} for another vocabulary raised {error!r}"
        ) from error
    finally:
        logging.disable(disabled_level)
        set_global_rng_state(rng_state)
    token_axes: dict[str, dict[int, int]] = {}
    for name, value in current.items():
        if model.is_configured(name):
            continue
        shape, larger_shape = _get_shape(value), _get_shape(larger.get(name))
        if shape is None or larger_shape is None:
            if sizes & set(_get_shape(backend.saved_weights[name]) or ()):
                raise ValueError(f"cannot determine whether tokens index {name}, which is lazy")
            continue
        for axis, (size, larger_size) in enumerate(zip(shape, larger_shape, strict=True)):
            if size != larger_size:
                index = model.identify_vocabulary(name, larger_size - size)
                token_axes.setdefault(name, {})[axis] = index
    return token_axes


def _format_names(names: Sequence[str]) -> str:
    return ", ".join(names[:5]) + (f" (and {len(names) - 5} more)" if names[5:] else "")


def _check_rows(
    name: str, axis: int, saved: Any, current: Any, old: Vocabulary, new: Vocabulary
) -> None:
    problem = old.missing_reason
    for side, value, vocabulary in (("there", saved, old), ("here", current, new)):
        shape, token_count = _get_shape(value) or (), len(vocabulary.tokens)
        if not problem and shape[axis : axis + 1] != (token_count,):
            problem = f"it has shape {shape} {side}, for {token_count} tokens in the {new.name}"
    if problem:
        raise ValueError(f"cannot determine which token each row of {name} belongs to: {problem}")


def _copy_rows(name: str, saved: Any, current: Any, row_maps: dict[int, dict[int, int]]) -> Any:
    """Return a copy of `current` with the rows of `saved` that `row_maps` has for each axis."""
    other_sizes = (
        [size for axis, size in enumerate(value.shape) if axis not in row_maps]
        for value in (saved, current)
    )
    if next(other_sizes) != next(other_sizes):
        _check_shapes({name: saved}, {name: current})
    maps = [row_maps.get(axis) or {i: i for i in range(n)} for axis, n in enumerate(current.shape)]
    rows = saved[np.ix_(*(list(row_map.values()) for row_map in maps))]
    if is_tensor(current):
        result, rows = current.to("cpu", copy=True), rows.to(current.dtype)
    else:
        result = current.copy()
    result[np.ix_(*map(list, maps))] = rows
    return result


def _check_tied_weights(backend: Backend, weights: Weights) -> None:
    for first, *others in backend.list_tied_names():
        for name in others:
            if {first, name} <= weights.keys() and (weights[first] != weights[name]).any():
                raise ValueError(
                    f"{first} and {name} are tied in this model, but have different values there; "
                    "use the model settings that it was trained with"
                )
