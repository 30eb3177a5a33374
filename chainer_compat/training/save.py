"""Writing snapshots, with the state that Chainer's `Trainer.serialize` omits."""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from chainer_compat.core.optional_imports import get_loaded_torch
from chainer_compat.preprocess.transformation import is_using_espnet_steps
from chainer_compat.training.output.atomic_write import write_atomically
from chainer_compat.training.output.directory import OutputDirectory
from chainer_compat.training.output.restore_files import get_best_model_paths
from chainer_compat.training.snapshot import schema
from chainer_compat.training.snapshot.file_formats import encode_torch
from chainer_compat.training.snapshot.schema import PendingIteration, SnapshotMetadata
from chainer_compat.training.state import batch_budget, chainer_state, ctc_scale, unsaved_state
from chainer_compat.training.state.global_rng import get_global_rng_state
from chainer_compat.training.state.initial_state import InitialState
from chainer_compat.training.trainer_protocol import TrainerAdapter

if TYPE_CHECKING:
    from chainer_compat.training.output.best_model_references import BestModelIndex
    from chainer_compat.training.state.torch_state import TorchState

type SaveFunction = Callable[[Any, str], object]
type FileId = tuple[int, int] | None

_NOT_STARTED = InitialState()


@dataclass(frozen=True)
class SaveContext:
    """The point of an iteration at which a snapshot is written. See `SnapshotMetadata`."""

    is_final: bool = False
    pending_extensions: tuple[str, ...] = ()
    pending_iteration: PendingIteration | None = None


@dataclass
class _ProvisionalSnapshot:
    """A snapshot that later extensions follow. `file_id` is None until the file is written."""

    write_file: Callable[[], None]
    path: Path | None
    file_id: FileId = None


class _TorchFileArrays(dict[str, Any]):
    """The "trainer" entry of a torch snapshot, whose other entries hold the torch state."""


class SnapshotWriter:
    """Writes one Trainer's snapshots.

    Every write calls `Trainer.serialize`, whose hook calls `serialize_extra_state`. Chainer passes
    no extra argument along, so the writer holds a `SaveContext` for the duration of the write.

    Attributes:
        initial_optimizer_settings: As the first run's recipe set them. A resume carries them over.
        run_identity: The settings and datasets that `--auto-resume` compares.
        save_callbacks: Called whenever the trainer is serialized.
        allows_references: Whether a numbered snapshot may refer to an earlier one for a best model.
    """

    def __init__(self, adapter: TrainerAdapter) -> None:
        self.adapter = adapter
        self.output = OutputDirectory(adapter.trainer)
        self.initial_state = _NOT_STARTED
        self.initial_optimizer_settings: dict[str, float] | None = None
        self.run_identity: schema.RunIdentity | None = None
        self.save_callbacks: list[Callable[[], None]] = []
        self.allows_references = False
        self._has_torch_model = False
        self._context = SaveContext()
        self._last_timestamp = 0.0
        # The snapshots of this iteration: the last one, and those that are not final.
        self._iteration_path: Path | None = None
        self._provisional: list[_ProvisionalSnapshot] = []

    @cached_property
    def torch_state(self) -> "TorchState":
        from chainer_compat.training.state.torch_state import TorchState

        return TorchState(self.adapter)

    @cached_property
    def _best_model_index(self) -> "BestModelIndex":
        from chainer_compat.training.output.best_model_references import BestModelIndex

        return BestModelIndex()

    def find_torch_model(self) -> Any:
        """Return the main torch module, or None if the updater has no torch state."""
        objects = get_loaded_torch() and self.torch_state.find_objects()
        return objects.model if objects and not objects.is_empty else None

    def has_torch_model(self) -> bool:
        self._has_torch_model = self._has_torch_model or self.find_torch_model() is not None
        return self._has_torch_model

    def record_initial_state(self) -> None:
        """Record the state that snapshots are compared with, at the first `Trainer.run` only."""
        if self.initial_state is not _NOT_STARTED:
            return
        self.initial_state = InitialState.from_trainer(self.adapter)
        if self.has_torch_model():
            self.torch_state.record_initial_state()
            if self.initial_optimizer_settings is None:
                self.initial_optimizer_settings = self.torch_state.get_optimizer_settings()

    def check_can_save(self) -> None:
        """Raise now, not an epoch later, if a snapshot extension would miss a torch model."""
        extensions = [entry.extension for entry in self.adapter.list_extensions()]
        # A fork's own `torch_snapshot` has no `filename`, and finds its models itself.
        is_saving = any(e.is_snapshot and (e.filename or not e.saves_torch) for e in extensions)
        if is_saving and self.has_torch_model():
            self.torch_state.check_modules_found()

    def advance_timestamp(self, timestamp: float) -> None:
        """Date later snapshots after `timestamp`, even if this machine's clock is behind."""
        self._last_timestamp = max(self._last_timestamp, timestamp)

    def write(self, path: Path, pending: PendingIteration | None = None) -> None:
        """Write a final snapshot at `path`, in the format of the trainer's snapshot extensions.

        `pending` describes the rest of the current iteration, and is None between two iterations.
        """
        from chainer.serializers import save_npz

        if any(entry.extension.saves_torch for entry in self.adapter.list_extensions()):
            write_file = partial(self.write_torch_file, path, get_loaded_torch().save)
        else:
            trainer = self.adapter.trainer
            write_file = partial(write_atomically, path, lambda p: save_npz(str(p), trainer, False))
        self.output.prepare_write(path)
        self._write_in_context(write_file, SaveContext(is_final=True, pending_iteration=pending))

    def write_for_extension(
        self, extension: Any, write_file: Callable[[], None], path: Path | None
    ) -> None:
        """Write or queue the snapshot of `extension`, so that later extensions find it at `path`.

        They may copy the file and then change the state. The snapshot is therefore not marked as
        final until `finalize_snapshots` has called `write_file` again. If none of them has waited
        for the file, that call replaces the queued write, and the file is written once.
        """
        entries = self.adapter.list_extensions_in_call_order()
        index = next((i for i, e in enumerate(entries) if e.extension.target is extension), None)
        if index is None:  # Another extension called it, at an unknown point of the iteration.
            write_file()
            return
        later, previous_id = entries[index + 1 :], _get_file_id(path)
        is_final = all(entry.extension.only_saves and entry.trigger.is_interval for entry in later)
        self._write_in_context(write_file, SaveContext(is_final, tuple(e.name for e in later)))
        self._iteration_path = path
        if is_final:
            return
        self._provisional.append(snapshot := _ProvisionalSnapshot(write_file, path))

        def record_file_id() -> None:
            # One of Chainer's asynchronous writers may not have finished.
            if (file_id := _get_file_id(path)) != previous_id:
                snapshot.file_id = file_id

        if path:
            self.output.queue.run_after_queued(path, record_file_id)

    def finalize_snapshots(self) -> Path | None:
        """Rewrite this iteration's provisional snapshots, and return its last snapshot's path.

        A file that an extension has moved or edited is not rewritten, and the result is then None.
        """
        last_path, self._iteration_path = self._iteration_path, None
        while self._provisional:
            snapshot = self._provisional.pop(0)
            if snapshot.file_id is None or snapshot.file_id == _get_file_id(snapshot.path):
                self._write_in_context(snapshot.write_file, SaveContext(is_final=True))
            else:
                last_path = None
        return last_path

    def end_run(self) -> None:
        """Drop the state that belongs to one call of `Trainer.run`."""
        self._iteration_path = None
        self._provisional.clear()
        self.save_callbacks.clear()
        self.output.end_run()

    def _write_in_context(self, write_file: Callable[[], None], context: SaveContext) -> None:
        self._context = context
        try:
            write_file()
        finally:
            self._context = SaveContext()

    def write_torch_file(
        self, path: Path, savefun: SaveFunction, is_numbered: bool = False
    ) -> None:
        """Collect the dict of a torch snapshot, and save it at `path` with `savefun`.

        `is_numbered` means that the run's later snapshots have other paths.
        """
        from chainer.serializers import DictionarySerializer

        from chainer_compat.training.output import best_models

        DictionarySerializer(state := _TorchFileArrays()).save(self.adapter.trainer)
        arrays = {key: _to_weights_only(value) for key, value in state.items()}
        if savefun is not get_loaded_torch().save:
            snapshot = self._capture_torch_state() | {"trainer": arrays}
            write_atomically(path, lambda temporary: savefun(snapshot, str(temporary)))
            return
        save_file: Callable[..., None] = best_models.save_atomically
        if is_numbered and self.allows_references:
            save_file = self._best_model_index.save_snapshot
        path = path.absolute()
        inputs = {name: p.absolute() for name, p in get_best_model_paths(self.adapter).items()}

        def write_file(contents: dict[str, Any]) -> None:
            files, release = best_models.collect_best_models(inputs, contents["model"])
            save_file(contents | {"best_models": files}, path, release)

        contents = self.torch_state.capture() | {"trainer": arrays}
        self.output.queue.save(path, contents, write_file, inputs.values())

    def _capture_torch_state(self) -> dict[str, Any]:
        """Wait for the best models, and return all entries of a torch snapshot but "trainer"."""
        from chainer_compat.training.output.best_models import collect_best_models

        self.output.queue.wait()
        snapshot, paths = self.torch_state.capture(), get_best_model_paths(self.adapter)
        snapshot["best_models"], _ = collect_best_models(paths, snapshot["model"])
        return snapshot

    def _embeds_torch_state(self, serializer: Any, is_file: bool, saves_weights: bool) -> bool:
        """Return False if `serializer` fills the "trainer" entry of a torch snapshot."""
        if isinstance(getattr(serializer, "target", None), _TorchFileArrays):
            return False
        # A fork's own `torch_snapshot` fills that entry through a plain `DictionarySerializer`.
        saves_weights |= any(e.extension.saves_torch for e in self.adapter.list_extensions())
        return (is_file or not saves_weights) and self.has_torch_model()

    def serialize_extra_state(self, serializer: Any, is_file: bool, saves_weights: bool) -> None:
        """Add the metadata and the omitted state to the `serializer` of `Trainer.serialize`.

        `is_file` means that `serializer` is known to fill a complete NPZ or HDF5 file, and
        `saves_weights` that the recipe stores the torch state beside the result itself.
        """
        if self._embeds_torch_state(serializer, is_file, saves_weights):
            contents = self._capture_torch_state()
            if not contents["best_models"]:  # Files that torch did not write are then copied.
                del contents["best_models"]
            serializer(schema.TORCH_STATE_KEY, encode_torch(contents))
        metadata, updater = self._build_metadata(), self.adapter.updater
        serializer(schema.FORMAT_VERSION_KEY, schema.FORMAT_VERSION)
        serializer(schema.METADATA_KEY, metadata.to_json())
        if metadata.forward_count:
            chainer_state.save_gradients(updater, serializer)
        chainer_state.save_recurrent_state(updater, serializer)
        for name, value in get_global_rng_state().items():
            serializer[schema.RANDOM_STATE_GROUP](name, value)
        group = serializer[schema.STATE_GROUP]
        self.adapter.get_stop_trigger().serialize_extra_state(group["stop_trigger"])
        for entry in self.adapter.list_extensions():
            for path, component in entry.get_component_paths(entry.name):
                component.serialize_extra_state(group[path])
        for callback in self.save_callbacks:
            callback()
        self._last_timestamp = max(time.time(), self._last_timestamp + 1e-3)
        serializer(schema.WRITTEN_AT_KEY, self._last_timestamp)

    def _build_metadata(self) -> SnapshotMetadata:
        adapter, context, initial = self.adapter, self._context, self.initial_state
        trainer, updater = adapter.trainer, adapter.updater
        has_stopped = adapter.is_done and not context.is_final
        iterators = [
            *adapter.get_iterators().values(),
            *adapter.get_validation_iterators().values(),
        ]
        changes = chainer_state.get_hyperparameter_changes(initial.hyperparameters, updater)
        return SnapshotMetadata(
            labels={entry.name: entry.label for entry in adapter.list_extensions()},
            stop_trigger_key=adapter.get_stop_trigger().monitored_key,
            observation={} if has_stopped else _get_scalars(trainer.observation),
            forward_count=int(vars(updater).get("forward_count") or 0),
            accum_grad=int(vars(updater).get("accum_grad") or 0),
            hyperparameters=changes,
            is_final=context.is_final or adapter.is_done,
            pending_extensions=list(context.pending_extensions),
            pending_iteration=context.pending_iteration,
            validation_data=initial.validation_data,
            training_data=initial.training_data,
            initial_optimizer_settings=self.initial_optimizer_settings or {},
            batch_size=adapter.get_batch_size(),
            gradient_order=adapter.gradient_order.indices,
            run=self.run_identity,
            uses_espnet_transforms=is_using_espnet_steps(),
            legacy_budget=batch_budget.get_legacy_budget(),
            keeps_builtin_ctc=ctc_scale.get_keeps_builtin_ctc(),
            token_lists=initial.token_lists,
            inexact_reasons=[
                *adapter.list_inexact_reasons(),
                *unsaved_state.find_inexact_reasons(adapter, initial.counters, iterators),
                *(self.torch_state.get_inexact_reasons() if self.has_torch_model() else ()),
            ],
        )


def _get_file_id(path: Path | None) -> FileId:
    if path is None or not os.path.lexists(path):
        return None
    status = path.lstat()
    return status.st_ino, status.st_size


def _to_weights_only(value: Any) -> Any:
    """Convert an array to a type that `torch.load(weights_only=True)` accepts."""
    array = np.asarray(value)
    is_python_scalar = array.ndim == 0 and array.dtype in (bool, np.int64, np.float64)
    if is_python_scalar or array.dtype.kind not in "biufc":
        return array.tolist()
    return get_loaded_torch().from_numpy(array.copy())


def _get_scalars(observation: dict[str, Any]) -> dict[str, float]:
    scalars = {}
    for name, reported in observation.items():
        value: Any = reported[0] if isinstance(reported, tuple) else reported  # (value, weight)
        value = getattr(value, "array", value)  # A chainer.Variable.
        if getattr(value, "ndim", None) == 0:
            value = value.item()
        if isinstance(value, int | float):
            scalars[name] = float(value)
    return scalars
