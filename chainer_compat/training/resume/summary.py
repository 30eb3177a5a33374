"""The report of `inspect`: a snapshot's progress, and whether resuming from it is exact."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from chainer_compat.training.resume import migration
from chainer_compat.training.resume.validate import check_is_file
from chainer_compat.training.snapshot import schema
from chainer_compat.training.snapshot.file_formats import FilePath, detect_format
from chainer_compat.training.snapshot.reader import Snapshot
from chainer_compat.training.state.chainer_state import GRADIENTS

_MAX_NESTING_DEPTH = 3


@dataclass(frozen=True)
class SnapshotSummary:
    """The fields are the keys of `inspect --json`. A value that the file lacks is None."""

    format: str
    epoch: int | None
    iteration: int | None
    position: int | None
    epoch_size: int | None
    shuffling: bool | None
    shuffle_from_epoch: int | None
    best_values: dict[str, float]
    exact: bool
    why_not_exact: list[str]


def summarize_snapshot(path: FilePath) -> SnapshotSummary:
    """Summarize `path`: a snapshot, or a training loop's checkpoint with a loader's state."""
    check_is_file(path)
    snapshot = Snapshot.read(path)
    try:
        snapshot = replace(snapshot, state=_flatten_state(snapshot.state))
        return _build_summary(snapshot, detect_format(path))
    except (AttributeError, TypeError, ValueError) as error:
        raise ValueError(f"{path} cannot be read as a snapshot: {error}") from error


def _build_summary(snapshot: Snapshot, file_format: str) -> SnapshotSummary:
    loader, iteration = _find_loader_state(snapshot), snapshot.get(schema.ITERATION_KEY)
    if not loader.state and iteration is None:
        raise ValueError("it holds no trainer and no loader; it may hold only a model's weights")
    position, epoch_size = loader.get("current_position"), loader.get("epoch_size") or None
    is_language_model = "first_sentences" in loader.state
    if is_language_model:
        epoch_size = len(loader.state["first_sentences"])
        position = loader.get("iteration") % max(epoch_size, 1)
    if (shuffle_from := loader.get("shuffle_from")) is not None:
        shuffling = shuffle_from >= 0
    elif getattr(loader.state.get("order"), "ndim", 0):  # One of Chainer's iterators.
        shuffling = True
    else:
        # Without sortagrad, a language model's batches are shuffled from the start.
        shuffling = snapshot.get("extensions/ShufflingEnabler/set", is_language_model or None)
    inexact_reasons = _list_inexact_reasons(snapshot)
    return SnapshotSummary(
        format=file_format,
        epoch=loader.get("epoch"),
        iteration=iteration,
        position=position,
        epoch_size=epoch_size,
        shuffling=shuffling,
        shuffle_from_epoch=shuffle_from if shuffling else None,
        best_values=_find_best_values(snapshot),
        exact=not inexact_reasons,
        why_not_exact=inexact_reasons,
    )


def _flatten_state(state: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Join the keys of nested dicts, in which a training loop may keep its loader's state."""
    flat_state: dict[str, Any] = {}
    for key, value in state.items():
        if isinstance(value, Mapping) and prefix.count("/") < _MAX_NESTING_DEPTH:
            flat_state |= _flatten_state(value, f"{prefix}{key}/")
        else:
            flat_state[f"{prefix}{key}"] = value
    return flat_state


def _find_loader_state(snapshot: Snapshot) -> Snapshot:
    """Return the state of the main iterator, or else of the first loader; empty if none."""
    if state := snapshot.get_group(schema.MAIN_ITERATOR_GROUP):
        return Snapshot(state)
    for key in snapshot.state:
        group, _, name = key.rpartition("/")
        if name == "current_position":
            return Snapshot(snapshot.get_group(group)) if group else snapshot
    return Snapshot({})


def _find_best_values(snapshot: Snapshot) -> dict[str, float]:
    values = {}
    for key in snapshot.state:
        group, _, rest = key.partition("/")
        name, _, field = rest.rpartition("/")
        if (group, field) == ("extension_triggers", "best_value"):
            values[migration.get_monitored_key(snapshot, name) or name] = snapshot.get(key)
        elif field == "_min_loss" and snapshot.get(f"extensions/{name}/_best_model") != -1:
            # A language model's `MakeSymlinkToBestModel`.
            values[snapshot.get(f"extensions/{name}/_key", name)] = snapshot.get(key)
    return {name: float(value) for name, value in values.items() if value is not None}


def _list_inexact_reasons(snapshot: Snapshot) -> list[str]:
    if schema.ITERATION_KEY not in snapshot.state:
        return ["it holds no Trainer, so the training loop must restore all but the loader's state"]
    if not migration.get_format_traits(snapshot).has_step_state:
        return ["it was written without chainer-compat, and holds no random states"]
    metadata, contents = snapshot.metadata, snapshot.contents
    reasons = [*metadata.inexact_reasons, *migration.list_version_1_inexact_reasons(snapshot)]
    if not metadata.is_final:
        reasons.append(schema.NOT_FINAL_REASON)
    if metadata.forward_count and not ("updater" in contents or snapshot.get_group(GRADIENTS)):
        reasons.append("it lacks the accumulated gradients")
    weight_groups = ("updater/model:", "updater/optimizer:")
    if "model" not in contents and not any(key.startswith(weight_groups) for key in snapshot.state):
        reasons.append("it holds no weights, so a trainer with a torch model rejects it")
    return reasons
