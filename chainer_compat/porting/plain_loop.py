"""Saving and resuming a plain training loop, in the format of a Trainer's torch snapshot."""

import copy
import logging
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch.nn import Module

from chainer_compat.loader import ChainerDataLoader
from chainer_compat.porting.run_files import LOG_FILENAME, RunFiles
from chainer_compat.porting.training_log import (
    BEST_MODEL_FILENAMES,
    TrainingLog,
    capture_log,
    restore_log,
)
from chainer_compat.preprocess.transformation import is_using_espnet_steps, switch_to_espnet_steps
from chainer_compat.training.output.atomic_write import MODEL_CONFIG, read_stored_bytes
from chainer_compat.training.output.best_models import collect_best_models
from chainer_compat.training.resume import migration, validate
from chainer_compat.training.snapshot import schema
from chainer_compat.training.snapshot.file_formats import FilePath
from chainer_compat.training.snapshot.reader import Snapshot
from chainer_compat.training.snapshot.schema import SnapshotMetadata
from chainer_compat.training.state import ctc_scale, torch_modules, torch_optimizers, unsaved_state
from chainer_compat.training.state.global_rng import get_global_rng_state, set_global_rng_state
from chainer_compat.training.state.object_graph import map_leaves
from chainer_compat.training.state.torch_values import is_weights_only

logger = logging.getLogger(__name__)


class Progress(NamedTuple):
    """The updater's counters. The epoch is in the loader's state."""

    iteration: int
    """The number of optimizer steps taken."""
    forward_count: int
    """The number of batches whose gradients are accumulated, under `--accum-grad`."""


@dataclass
class _Run:
    """What `resume_loop` passes on to `save_loop`."""

    files: RunFiles = field(default_factory=lambda: RunFiles({}, None))
    legacy_budget: bool | None = None


# By unwrapped model, which unlike a loader or an optimizer lasts for the whole run.
_runs = WeakKeyDictionary[Module, _Run]()


def save_loop(
    path: FilePath,
    model: Module,
    optimizer: Any,
    loader: ChainerDataLoader,
    iteration: int,
    forward_count: int = 0,
    *,
    objects: Mapping[str, Any] | None = None,
    log: TrainingLog | None = None,
) -> None:
    """Save a plain training loop for `resume_loop`, atomically and without Chainer.

    The file also holds the global random generators. A file that this run has not written is
    backed up in `replaced.N` before it is replaced. With several processes, call this on rank 0.

    Args:
        path: The file. ESPnet decodes it if its name contains "snapshot", and averages the files
            named "snapshot.ep.N".
        model: Its weights, accumulated gradients and eval modes are saved.
        optimizer: Any object with `state_dict` and `load_state_dict`.
        loader: The training loader.
        iteration: The number of optimizer steps taken.
        forward_count: The number of batches whose gradients are accumulated.
        objects: Further objects with a `state_dict` by name: schedulers, scalers, modules and
            optimizers.
        log: Is saved too, and written beside `path` as `log`, `model.acc.best` and
            `model.loss.best`.

    Raises:
        ValueError: An optimizer has a parameter that no saved module has, or a state holds more
            than tensors and plain values. No file has then changed.
        OSError: A write failed. The file's earlier version is intact.

    Example:
        save_loop(f"results/snapshot.ep.{loader.epoch}", model, optimizer, loader, iteration)
    """
    path, objects = Path(path).absolute(), _validate_objects(objects)
    if log and path.name in (LOG_FILENAME, *BEST_MODEL_FILENAMES.values()):
        raise ValueError(f"path must not be named {path.name!r}, since `log` writes that file")
    modules = _select_modules(model, objects)
    run = _runs.setdefault(modules["model"], _Run())
    _check_parameters_are_saved({"optimizer": optimizer, **objects}, modules)
    metadata = SnapshotMetadata(
        legacy_budget=run.legacy_budget,
        forward_count=int(forward_count),
        is_final=True,
        uses_espnet_transforms=is_using_espnet_steps(),
        keeps_builtin_ctc=ctc_scale.get_keeps_builtin_ctc(),
        inexact_reasons=unsaved_state.find_random_inexact_reasons([loader]),
    )
    companions = {name: _capture_state(name, value) for name, value in objects.items()}
    contents = {
        "model": _capture_state("model", model),
        "optimizer": _capture_state("optimizer", optimizer),
        "updater": {"companions": companions, **torch_modules.capture_gradients_and_modes(modules)},
        "trainer": _capture_flat_state(loader, int(iteration), metadata, log),
    }
    best_paths = run.files.write_log(path.parent, log) if log else {}
    contents["best_models"], release = collect_best_models(best_paths, contents["model"])
    contents["loop"] = {"files": run.files.stamps, "log": capture_log(log) if log else None}
    run.files.write_snapshot(path, contents, release)


def resume_loop(
    path: FilePath,
    model: Module,
    optimizer: Any,
    loader: ChainerDataLoader,
    *,
    objects: Mapping[str, Any] | None = None,
    log: TrainingLog | None = None,
) -> Progress:
    """Load a snapshot into a plain training loop, without Chainer. No file is changed.

    This also restores the global random generators, so call it last.

    Args:
        path: A file from `save_loop`, or from this package's or ESPnet's `torch_snapshot`.
        model: Receives the weights and accumulated gradients. It must already be on its device.
        optimizer: Receives its saved state. It must have the type of the saved optimizer.
        loader: Receives the position and the seed.
        objects: Receive the states saved under their names, which for a Trainer are the names of
            its updater's attributes. An object without a saved state is left as is, with a warning.
        log: Receives the log's entries, the validation scores and the best models.

    Raises:
        ValueError: `path` is no such snapshot, or does not fit `model`, `optimizer`, `loader` or
            `objects`.

    Example:
        iteration, forward_count = resume_loop("results/snapshot.ep.20", model, optimizer, loader)
    """
    validate.check_is_file(path)
    path, objects = Path(path), _validate_objects(objects)
    snapshot = migration.migrate_snapshot(Snapshot.read(path))
    contents, loader_state = snapshot.contents, snapshot.get_group(schema.MAIN_ITERATOR_GROUP)
    if not ({"model", "optimizer"} <= contents.keys() and "epoch" in loader_state):
        raise ValueError(f"{path} is not a snapshot of save_loop or of a Trainer's torch model")
    if "format_version" not in loader_state:
        loader_state = {key: loader_state[key] for key in ("epoch", "current_position")}
        logger.warning("%s holds no loader's seed, so the batches come in a new order.", path)
    try:
        pairs = [(model, contents["model"]), (optimizer, contents["optimizer"])]
        pairs += _match_objects(objects, snapshot)
        for target, state in pairs:
            torch_optimizers.check_optimizer_type(target, state)
        loader.check_state(loader_state)
        for target, state in pairs:
            _load_state(target, state)
    except (RuntimeError, ValueError) as error:
        raise ValueError(f"cannot resume from {path}: {error}") from error
    loader.load_state_dict(loader_state)
    if log:
        restore_log(log, snapshot, path.parent)
    modules = _select_modules(model, objects)
    _runs[modules["model"]] = _restore_run(snapshot, path)
    ctc_scale.set_keeps_builtin_ctc(snapshot.metadata.keeps_builtin_ctc)
    if snapshot.metadata.uses_espnet_transforms:
        switch_to_espnet_steps()
    if migration.get_format_traits(snapshot).has_step_state:
        torch_modules.restore_gradients_and_modes(modules, snapshot)
        set_global_rng_state(snapshot.get_group(schema.RANDOM_STATE_GROUP))
    return Progress(snapshot.get(schema.ITERATION_KEY), snapshot.metadata.forward_count)


def _validate_objects(objects: Mapping[str, Any] | None) -> dict[str, Any]:
    for name, value in (objects or {}).items():
        if name in ("model", "optimizer"):
            raise ValueError(f"the name {name!r} in objects is reserved for that argument")
        if not (hasattr(value, "state_dict") and hasattr(value, "load_state_dict")):
            raise TypeError(
                f"objects[{name!r}] needs state_dict and load_state_dict, "
                f"got {type(value).__name__}"
            )
    return dict(objects or {})


def _select_modules(model: Module, objects: Mapping[str, Any]) -> dict[str, Module]:
    candidates = {**objects, "model": model}.items()
    return {name: torch_modules.unwrap_module(m) for name, m in candidates if isinstance(m, Module)}


def _check_parameters_are_saved(objects: Mapping[str, Any], modules: Mapping[str, Module]) -> None:
    saved_ids = {id(parameter) for module in modules.values() for parameter in module.parameters()}
    for name, value in objects.items():
        for group in getattr(value, "param_groups", ()):
            if not saved_ids.issuperset(map(id, group["params"])):
                raise ValueError(
                    f"{name} has parameters that are not in model; pass their module in objects"
                )


def _capture_state(name: str, value: Any) -> Any:
    if isinstance(value, Module):
        return torch_modules.get_weights(torch_modules.unwrap_module(value))
    # A schedule that uses NumPy leaves a NumPy scalar as the learning rate.
    is_python_scalar = (np.float64, np.int64, np.bool_)
    state = map_leaves(lambda x: x.item() if type(x) in is_python_scalar else x, value.state_dict())
    if not is_weights_only(map_leaves(lambda x: 0 if _is_numeric_array(x) else x, state)):
        raise ValueError(
            f"the state_dict() of {name} holds more than tensors, arrays and plain values, "
            "so it could not be loaded without running code"
        )
    return state


def _is_numeric_array(value: Any) -> bool:
    return isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf"


def _load_state(target: Any, state: Any) -> None:
    if isinstance(target, Module):
        torch_modules.load_weights(target, state)
    else:  # An optimizer keeps the tensors that it receives, and these are memory-mapped.
        target.load_state_dict(copy.deepcopy(state))


def _capture_flat_state(
    loader: ChainerDataLoader, iteration: int, metadata: SnapshotMetadata, log: TrainingLog | None
) -> dict[str, Any]:
    """Return the keys that a Trainer would write for these values, which `inspect` reads too."""
    state: dict[str, Any] = {
        schema.FORMAT_VERSION_KEY: schema.FORMAT_VERSION,
        schema.METADATA_KEY: metadata.to_json(),
        schema.WRITTEN_AT_KEY: time.time(),
        schema.ITERATION_KEY: iteration,
    }
    loader.serialize(lambda k, value: state.setdefault(f"{schema.MAIN_ITERATOR_GROUP}/{k}", value))
    for name, value in get_global_rng_state().items():
        state[f"{schema.RANDOM_STATE_GROUP}/{name}"] = value
    for key in BEST_MODEL_FILENAMES:
        if log and (index := log.get_best_index(key)) is not None:
            state[f"extension_triggers/{key}/best_value"] = log.scores[key][index]
    return map_leaves(lambda x: torch.tensor(x) if isinstance(x, np.ndarray) else x, state)


def _match_objects(objects: Mapping[str, Any], snapshot: Snapshot) -> list[tuple[Any, Any]]:
    """Pair `objects` with their saved states, or raise a ValueError if a state would be lost."""
    states = {
        name: saved["state_dict"]
        for extension in snapshot.contents.get("extensions", {}).values()
        for name, saved in extension.items()
        if "state_dict" in saved
    }
    states |= snapshot.contents.get("updater", {}).get("companions", {})
    unused, unsaved = sorted(states.keys() - objects.keys()), sorted(objects.keys() - states.keys())
    # A loop may drop a Trainer's objects on purpose. With `unsaved`, a name is probably wrong.
    if unused and (unsaved or "loop" in snapshot.contents):
        raise ValueError(f"it has the states of {unused}; pass them in objects under these names")
    if unused:
        logger.warning("%s has the states of %s, which are not in `objects`.", snapshot, unused)
    if unsaved:
        logger.warning("%s has no state for %s in `objects`.", snapshot, unsaved)
    return [(value, states[name]) for name, value in objects.items() if name in states]


def _restore_run(snapshot: Snapshot, path: Path) -> _Run:
    stamps = snapshot.contents.get("loop", {}).get("files", {})
    files = RunFiles(stamps, read_stored_bytes(path.with_name(MODEL_CONFIG)))
    if "loop" in snapshot.contents:  # A file cannot hold its own stamp.
        files.record_file(path)
    return _Run(files, migration.get_recorded_budget(snapshot))
