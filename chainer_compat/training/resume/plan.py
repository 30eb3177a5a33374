"""The decisions of a resume. Nothing here changes the trainer or a file."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from chainer_compat.training.output.restore_files import is_original_output_directory
from chainer_compat.training.resume import migration
from chainer_compat.training.shuffling import ShufflingEnabler
from chainer_compat.training.snapshot import schema
from chainer_compat.training.snapshot.reader import Snapshot
from chainer_compat.training.state.dataset_identity import is_same_data
from chainer_compat.training.state.initial_state import InitialState
from chainer_compat.training.state.pending_iteration import is_extension_pending
from chainer_compat.training.trainer_protocol import (
    ComponentAdapter,
    ExtensionEntry,
    TrainerAdapter,
)


@dataclass(frozen=True)
class StateMapping:
    """A trigger or an extension, and the `path` of its state in the snapshot, if it has any."""

    component: ComponentAdapter
    path: str | None
    # Whether its trigger had not been called yet when the snapshot was written.
    was_pending: bool = False
    # The progress at that trigger's last call, if the resume completes the snapshot's iteration.
    previous_progress: schema.UpdaterProgress | None = None


@dataclass(frozen=True)
class ScorePolicy:
    """Whether best values and early stopping's count carry over. All ranks have the same."""

    # Why all scores are reset, or None if they are kept.
    reset_reason: str | None
    resets_patience: bool


@dataclass(frozen=True)
class ResumePlan:
    """What to load from `snapshot`.

    A recipe registers extensions after it resumes, so the decisions about extensions are methods,
    which each phase calls with the trainer as it is then.
    """

    snapshot: Snapshot
    traits: migration.FormatTraits
    warnings: tuple[str, ...]

    def map_components(self, adapter: TrainerAdapter) -> Iterator[StateMapping]:
        """Yield a mapping for the stop trigger, each extension and each extension's trigger."""
        metadata, stop_trigger = self.snapshot.metadata, adapter.get_stop_trigger()
        # An interval needs no state: counting from zero, it fires if its limit has been reached.
        if not stop_trigger.is_interval:
            if migration.matches_stop_trigger(self.snapshot, stop_trigger.monitored_key):
                yield StateMapping(stop_trigger, "stop_trigger")
            elif stop_trigger.monitored_key:
                yield StateMapping(stop_trigger, None)
        saved_names = migration.match_extension_names(adapter, self.snapshot)
        iteration = metadata.pending_iteration
        is_order_unknown = not (metadata.is_final or metadata.pending_extensions)
        for entry in adapter.list_extensions():
            name, previous_progress = saved_names.get(entry.name), None
            was_pending = is_order_unknown or name in metadata.pending_extensions
            if iteration and is_extension_pending(iteration, entry, name):
                previous_progress = iteration.previous_progress
            for path, component in entry.get_component_paths(name or ""):
                saved_path = path if name else None
                yield StateMapping(component, saved_path, was_pending, previous_progress)

    def list_pending_extensions(self, adapter: TrainerAdapter) -> list[tuple[ExtensionEntry, bool]]:
        """Return the extensions left in the snapshot's iteration, and whether each has fired."""
        if (iteration := self.snapshot.metadata.pending_iteration) is None:
            return []
        saved_names = migration.match_extension_names(adapter, self.snapshot)
        return [
            (entry, saved_names.get(entry.name) == iteration.triggered_extension)
            for entry in adapter.list_extensions_in_call_order()
            if is_extension_pending(iteration, entry, saved_names.get(entry.name))
        ]

    def iter_overdue_enablers(self, adapter: TrainerAdapter) -> Iterator[ShufflingEnabler]:
        """Yield each `ShufflingEnabler` that an uninterrupted run would have called by now."""
        pending_names = {entry.name for entry, _ in self.list_pending_extensions(adapter)}
        for entry in _list_enablers(adapter):
            if entry.name in pending_names or entry.extension.target.set:
                continue
            if entry.trigger.has_trigger_point_passed(adapter.updater):
                yield entry.extension.target

    def decide_score_policy(self, adapter: TrainerAdapter, current: InitialState) -> ScorePolicy:
        """Return rank 0's decision: ranks may have different shards, but must stop together."""
        saved = self.snapshot.metadata
        is_same_training_data = is_same_data(saved.training_data, current.training_data)
        if saved.validation_data and current.validation_data:
            kind = "validation"
            is_same = is_same_data(saved.validation_data, current.validation_data)
        else:  # Without an evaluator, the scores come from the training data.
            kind = "training"
            has_same_batches = migration.matches_version_1_batches(adapter, self.snapshot)
            is_same = has_same_batches or is_same_training_data
        reason = None
        if is_same is False:
            reason = f"The {kind} data is not the snapshot's"
        elif is_same is None and not is_original_output_directory(adapter, self.snapshot):
            reason = "The snapshot is from another directory, and does not identify its data"
        decision = [reason, is_same_training_data is False]
        return ScorePolicy(*adapter.ranks.broadcast_values(decision))


def build_plan(adapter: TrainerAdapter, snapshot: Snapshot) -> ResumePlan:
    """Return the plan for resuming `adapter` from a migrated `snapshot`."""
    metadata, traits = snapshot.metadata, migration.get_format_traits(snapshot)
    reasons = list(metadata.inexact_reasons)
    if metadata.pending_extensions and not metadata.is_final:
        reasons.append(schema.NOT_FINAL_REASON)
    warnings = [traits.warning] if traits.warning else []
    warnings += map(
        "This resume may not repeat an uninterrupted run bit for bit: {}.".format, reasons
    )
    return ResumePlan(_extend_sortagrad(adapter, snapshot), traits, tuple(warnings))


def _list_enablers(adapter: TrainerAdapter) -> list[ExtensionEntry]:
    entries = adapter.list_extensions()
    return [entry for entry in entries if isinstance(entry.extension.target, ShufflingEnabler)]


def _extend_sortagrad(adapter: TrainerAdapter, snapshot: Snapshot) -> Snapshot:
    """Remove the shuffling from an end-of-epoch `snapshot` if the next epoch is now sorted."""
    group = schema.MAIN_ITERATOR_GROUP
    # A language model's iterator has `first_sentences` and `iteration` instead of a position.
    batch_count = len(snapshot.state.get(f"{group}/first_sentences", ()))
    if snapshot.get(f"{group}/current_position") or (
        batch_count and snapshot.state[f"{group}/iteration"] % batch_count
    ):
        return snapshot
    saved_names = migration.match_extension_names(adapter, snapshot)
    for entry in _list_enablers(adapter):
        enabled_key = f"extensions/{saved_names.get(entry.name)}/set"
        if (
            snapshot.get(enabled_key)
            and entry.trigger.is_interval
            and entry.trigger.target.unit == "epoch"
            and entry.trigger.target.period > snapshot.get(f"{group}/epoch", 0)
            and adapter.get_iterators().get("main") in entry.extension.target.iterators
        ):
            state = {**snapshot.state, enabled_key: np.asarray(False)}
            state.pop(f"{group}/order", None)  # The order of Chainer's iterators.
            state.pop(f"{group}/first_sentences", None)
            unshuffled = {f"{group}/shuffle_from": -1, f"{group}/shuffled": 0}
            state |= {key: np.asarray(value) for key, value in unshuffled.items() if key in state}
            return replace(snapshot, state=state)
    return snapshot
