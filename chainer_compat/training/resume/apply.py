"""Applying a `ResumePlan` to a trainer.

Recipes resume first and register most extensions afterwards, so there are two phases:

1. `load_trainer` loads the model, the updater and the components that are registered already.
2. When `Trainer.run` starts, `load_late_components` loads the others before their initializers run,
   and `finish` restores the scores and the random states afterwards.

Neither phase writes a file: `finish` returns the function that does.
"""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from chainer_compat.preprocess.transformation import switch_to_espnet_steps
from chainer_compat.training.output.backups import FileBackups
from chainer_compat.training.output.restore_files import restore_output_files
from chainer_compat.training.resume.migration import match_extension_names
from chainer_compat.training.resume.plan import ResumePlan, ScorePolicy, StateMapping
from chainer_compat.training.snapshot.schema import RANDOM_STATE_GROUP, STATE_GROUP, WEIGHT_PREFIXES
from chainer_compat.training.state import chainer_state, ctc_scale
from chainer_compat.training.state.global_rng import get_global_rng_state, set_global_rng_state
from chainer_compat.training.state.initial_state import InitialState
from chainer_compat.training.trainer_protocol import ComponentAdapter, TrainerAdapter

if TYPE_CHECKING:
    from chainer_compat.training.state.torch_state import TorchState

logger = logging.getLogger(__name__)


class PendingResume:
    """A resume that has not reached its first training step. See `resume_trainer`."""

    def __init__(
        self, adapter: TrainerAdapter, plan: ResumePlan, torch_state: "TorchState | None"
    ) -> None:
        self.plan = plan
        self._adapter, self._updater = adapter, adapter.updater
        self._snapshot, self._deserializer = plan.snapshot, plan.snapshot.make_deserializer()
        self._torch_loader = torch_state.make_loader(plan.snapshot) if torch_state else None
        self._loaded_targets: list[Any] = []
        # The components that monitor a value and have no saved state, or a stale one.
        self._components_to_replay: list[ComponentAdapter] = []
        self._score_policy: ScorePolicy | None = None

    def load_trainer(self) -> None:
        """Apply phase 1. If the trainer rejects the snapshot, it is left unchanged."""
        snapshot, metadata = self._snapshot, self._snapshot.metadata
        self._load_all_but_weights()
        if any(key.startswith(WEIGHT_PREFIXES) for key in snapshot.state):
            self._updater.serialize(self._deserializer["updater"])
        if self._torch_loader:
            self._torch_loader.finish_loading()
        if self.plan.traits.has_step_state and "forward_count" in vars(self._updater):
            self._load_accumulation_state()
        if metadata.batch_size == self._adapter.get_batch_size():
            chainer_state.load_recurrent_state(self._updater, snapshot)
        self._restore_random_state()
        if metadata.uses_espnet_transforms:
            switch_to_espnet_steps()
        ctc_scale.set_keeps_builtin_ctc(metadata.keeps_builtin_ctc)
        for warning in self.plan.warnings:
            logger.warning(warning)

    def load_late_components(self, initial_state: InitialState) -> ScorePolicy:
        """Load the extensions and the stop trigger that were added after `load_trainer`."""
        mappings = list(self.plan.map_components(self._adapter))
        for mapping in mappings:
            if not mapping.component.monitored_key:  # `decide_score_policy` reads the log.
                self._load_component(mapping)
        policy = self._score_policy or self.plan.decide_score_policy(self._adapter, initial_state)
        self._score_policy = policy
        for mapping in mappings:
            self._load_component(replace(mapping, path=None) if policy.reset_reason else mapping)
        return policy

    def finish(self, initial_state: InitialState) -> Callable[[], FileBackups]:
        """Load the remaining state, and return the function that restores the output files."""
        adapter, snapshot, metadata = self._adapter, self._snapshot, self._snapshot.metadata
        # With `autoload`, the resume begins in an initializer, so this call may be the first.
        policy = self.load_late_components(initial_state)
        keeps_scores = not policy.reset_reason
        if policy.reset_reason:
            self._reset_scores(policy.reset_reason)
        else:
            self._restore_scores(policy.resets_patience)
        if self._torch_loader:
            saved_names = match_extension_names(adapter, snapshot)
            self._torch_loader.load_extension_state(saved_names, keeps_scores)
        chainer_state.apply_hyperparameter_changes(
            metadata.hyperparameters, initial_state.hyperparameters, self._updater
        )
        adapter.gradient_order.rebuild_buckets(metadata.gradient_order)
        self._restore_random_state()
        self._end_sortagrad()  # This may draw random numbers, as in an uninterrupted run.
        return partial(restore_output_files, adapter, snapshot, keeps_scores)

    def _load_all_but_weights(self) -> None:
        """Load the small state, and undo that on failure.

        Only a call shows whether a recipe's `serialize` accepts the state, and the weights are too
        large to back up.
        """
        snapshot = self._snapshot
        deserializer = snapshot.make_deserializer(
            lambda key: key.removeprefix(snapshot.root).startswith(WEIGHT_PREFIXES)
        )
        mappings = list(self.plan.map_components(self._adapter))
        with ExitStack() as undo:
            undo.callback(set_global_rng_state, get_global_rng_state(include_cuda=False))
            if self._torch_loader:
                self._torch_loader.load_reversibly(undo)
            undo.callback(back_up_state(self._updater.serialize, "updater/"))
            self._updater.serialize(deserializer["updater"])
            for mapping in mappings:
                if hasattr(mapping.component.target, "serialize"):
                    undo.callback(back_up_state(mapping.component.target.serialize))
                undo.callback(back_up_state(mapping.component.serialize_extra_state))
                self._load_component(mapping)
            self._adapter.load_trainer_state(self._deserializer)
            undo.pop_all()

    def _load_component(self, mapping: StateMapping) -> None:
        component = mapping.component
        if any(component.target is target for target in self._loaded_targets):
            return
        self._loaded_targets.append(component.target)
        # An interval without saved state would fire immediately.
        component.skip_elapsed_intervals(mapping.previous_progress or self._updater)
        has_state = mapping.path is not None and self._try_load_state(component, mapping.path)
        if mapping.was_pending:
            component.skip_elapsed_intervals(self._updater)
        if component.fires_at_best:
            # A trigger without saved state has no file yet, so it must fire at its first value.
            needs_replay = has_state and self.plan.traits.has_stale_best_values
        else:
            needs_replay = bool(component.monitored_key) and not has_state
        if needs_replay:
            self._components_to_replay.append(component)

    def _try_load_state(self, component: ComponentAdapter, path: str) -> bool:
        """Return whether the snapshot has complete state at `path`."""
        has_state = hasattr(component.target, "serialize") and bool(self._snapshot.get_group(path))
        has_extra_state = bool(self._snapshot.get_group(f"{STATE_GROUP}/{path}"))
        try:
            if has_state:
                component.target.serialize(self._deserializer[path])
            if has_extra_state:
                component.serialize_extra_state(self._deserializer[STATE_GROUP][path])
        except KeyError as error:
            logger.warning("The snapshot lacks %s, so that state is reset.", error)
            return False
        return has_state or has_extra_state

    def _load_accumulation_state(self) -> None:
        updater, saved = self._updater, self._snapshot.metadata
        updater.forward_count = saved.forward_count
        if (accum_grad := getattr(updater, "accum_grad", None)) and accum_grad < saved.accum_grad:
            # ESPnet's updaters step only when `forward_count` equals `accum_grad`.
            updater.forward_count = min(saved.forward_count, accum_grad - 1)
        chainer_state.load_gradients(updater, self._snapshot)

    def _restore_random_state(self) -> None:
        if state := self._snapshot.get_group(RANDOM_STATE_GROUP):
            set_global_rng_state(state)

    def _list_components(self) -> list[ComponentAdapter]:
        components = [self._adapter.get_stop_trigger()]
        for entry in self._adapter.list_extensions():
            components += [entry.extension, entry.trigger]
        return components

    def _reset_scores(self, reason: str) -> None:
        components = self._list_components()
        for component in components:
            component.reset_scores()
        if any(component.monitored_key for component in components):
            logger.warning("%s, so best values, patience and best models are reset.", reason)

    def _restore_scores(self, resets_patience: bool) -> None:
        for component in self._components_to_replay:
            component.replay_values(self._get_past_values(component.monitored_key))
        observation = dict(self._snapshot.metadata.observation)
        stop_trigger = self._adapter.get_stop_trigger()
        if resets_patience and stop_trigger.monitored_key:
            if stop_trigger.monitored_key in observation:
                stop_trigger.replay_values([observation.pop(stop_trigger.monitored_key)])
            stop_trigger.skip_elapsed_intervals(self._updater)
            stop_trigger.reset_patience()
            logger.warning("The training data is not the snapshot's, so patience is reset.")
        self._adapter.trainer.observation = observation

    def _get_past_values(self, key: str) -> list[float]:
        """Return the plotted values of `key`, or else the best value that a trigger has."""
        values = [c.get_best_value() for c in self._list_components() if c.monitored_key == key]
        return self._snapshot.history.get(key) or [v for v in values if v is not None][:1]

    def _end_sortagrad(self) -> None:
        for enabler in self.plan.iter_overdue_enablers(self._adapter):
            if self.plan.traits.has_step_state:
                enabler(self._adapter.trainer)
            else:
                enabler.shuffle_remaining_batches()


def back_up_state(serialize: Callable[[Any], None], path: str = "") -> Callable[[], None]:
    """Return a function that restores what `serialize` saves now under `path`, except weights."""
    from chainer.serializers import DictionarySerializer, NpzDeserializer

    try:
        serialize(serializer := DictionarySerializer(path=path))
        items = serializer.target.items()
        state = {k: np.array(v) for k, v in items if not k.startswith(WEIGHT_PREFIXES)}
    except (AttributeError, TypeError, ValueError):  # Some objects have no state until they run.
        return lambda: None
    return lambda: serialize(NpzDeserializer(state, path, strict=False))
