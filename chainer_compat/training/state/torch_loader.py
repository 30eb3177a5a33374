"""Loading the torch state that `TorchState.capture` has saved."""

import logging
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch.nn import Module
from torch.optim.lr_scheduler import ReduceLROnPlateau

from chainer_compat.training.snapshot.reader import Snapshot
from chainer_compat.training.state import torch_discovery, torch_modules, torch_optimizers
from chainer_compat.training.state.nested_references import list_nested_references
from chainer_compat.training.state.object_graph import Reference, compute_checksum, map_leaves
from chainer_compat.training.state.torch_discovery import UPDATER, ObjectKey
from chainer_compat.training.state.torch_modules import unwrap_module
from chainer_compat.training.state.torch_values import (
    get_state,
    has_state_dict,
    restore_tensor_data,
)
from chainer_compat.training.trainer_protocol import TrainerAdapter

logger = logging.getLogger(__name__)


class TorchLoader:
    """Loads one snapshot. Call the three public methods in the order of their definition.

    Args:
        adapter: The trainer to load into.
        snapshot: A snapshot with `contents`.
        restored_keys: Receives the keys of the loaded objects that training had changed.
    """

    def __init__(
        self, adapter: TrainerAdapter, snapshot: Snapshot, restored_keys: set[ObjectKey]
    ) -> None:
        self._adapter, self._snapshot, self._restored_keys = adapter, snapshot, restored_keys
        self._updater = adapter.updater
        self._objects = torch_discovery.find_objects(adapter)
        self._requested_settings = torch_optimizers.get_settings(self._objects.optimizer)
        self._saved = snapshot.contents.get("updater", {})
        self._deferred_weights: list[tuple[Module, Mapping[str, Any]]] = []
        # Each parameter group with its rate, as of `finish_loading`.
        self._loaded_rates: list[tuple[dict[str, Any], Any]] = []

    def load_reversibly(self, undo: ExitStack) -> None:
        """Load the state that may be rejected, and register its rollback with `undo`."""
        contents, objects = self._snapshot.contents, self._objects
        module = torch_modules.find_matching_module(objects.model, contents["model"])
        self._load_or_defer_weights(module, contents["model"], undo)
        self._check_has_all_weights()
        self._check_frozen_parameters()
        states = self._saved.get("companions", {})
        # A wrapper is loaded last, so that it can share its groups with the wrapped optimizer.
        for name, companion in reversed(objects.companions.items()):
            if name in states and isinstance(companion, Module):
                self._load_or_defer_weights(unwrap_module(companion), states[name], undo)
            elif name in states:
                self._load_optimizer(companion, states[name], undo)
        if objects.optimizer is not None:
            self._load_optimizer(objects.optimizer, contents["optimizer"], undo)

    def finish_loading(self) -> None:
        """Load the deferred weights, the gradients and the updater's tensors, irreversibly."""
        while self._deferred_weights:
            module, weights = self._deferred_weights.pop()
            module.load_state_dict(weights)
            self._snapshot.release()
        objects = self._objects
        for optimizer in (objects.optimizer, *objects.companions.values()):
            self._loaded_rates += [(g, g.get("lr")) for g in getattr(optimizer, "param_groups", ())]
        if self._saved:
            torch_modules.restore_gradients_and_modes(objects.modules, self._snapshot)
            self._load_updater_tensors(self._saved.get("tensors", {}))
        for parameter, state in self._match_unowned_parameters():
            parameter.detach().copy_(state["value"])
            if state["gradient"] is not None:
                parameter.grad = state["gradient"].to(parameter, copy=True)
        initial = self._snapshot.metadata.initial_optimizer_settings
        torch_optimizers.warn_of_overrides(objects.optimizer, self._requested_settings, initial)

    def load_extension_state(self, saved_names: Mapping[str, str], keeps_scores: bool) -> None:
        """Load the objects of the extensions, and those that the updater has gained since.

        Args:
            saved_names: Maps each extension's name to its name in the snapshot.
            keeps_scores: False skips `ReduceLROnPlateau`, whose state depends on past scores.
        """
        companions = self._objects.companions
        late = {k: v for k, v in self._saved.get("companions", {}).items() if k not in companions}
        for (name, target, _), state in _match_references(self._updater, late):
            if not any(target is early for early in (self._objects.model, *companions.values())):
                self._load_late_object(name, target, state)
        saved = self._snapshot.contents.get("extensions", {})
        for entry in self._adapter.list_extensions():
            states = saved.get(saved_names.get(entry.name), {})
            for reference, state in _match_references(entry.extension.target, states):
                name, target, _ = reference
                if "state_dict" not in state:
                    restore_tensor_data(state, reference, self._get_device())
                elif keeps_scores or not isinstance(target, ReduceLROnPlateau):
                    self._load_late_object(name, target, state["state_dict"])
                else:
                    continue
                self._restored_keys.add((entry.name, name))

    def _check_has_all_weights(self) -> None:
        """Raise a ValueError if an optimizer trains a module for which the snapshot has nothing."""
        objects, states = self._objects, self._saved.get("companions", {})
        loaded = [get_state(value) for name, value in objects.companions.items() if name in states]
        loaded += [get_state(objects.model), *(p for p, _ in self._match_unowned_parameters())]
        tensors = self._saved.get("tensors", {})
        loaded += [v for (_, name), v in objects.auxiliary.items() if name in tensors]
        trained = [parameter for group in objects.parameters.values() for parameter in group]
        addresses = torch_discovery.get_addresses(loaded)
        missing = set(map(id, torch_discovery.select_missing_parameters(trained, addresses)))
        for name, module in objects.modules.items():
            if missing.isdisjoint(map(id, module.parameters())) or self._is_in_extension(module):
                continue
            if self._saved:
                raise ValueError(
                    f"it holds no weights for the module `{name}`, which an optimizer trains"
                )
            # ESPnet wrote the snapshot, so the recipe must have saved this module itself.
            logger.warning("%s holds no weights for the module `%s`.", self._snapshot, name)

    def _check_frozen_parameters(self) -> None:
        """Compare names, because an optimizer's state would load into others of the same shapes."""
        current = self._objects.frozen_names
        saved = self._saved.get("frozen_parameters", current)
        if names := sorted({*saved} ^ {*current}):
            sides = "there and trained here" if names[0] in saved else "here and trained there"
            remainder = f" (and {len(names) - 1} more)" if names[1:] else ""
            raise torch_optimizers.make_freezing_error(f"{names[0]} is frozen {sides}{remainder}")

    def _is_in_extension(self, module: Module) -> bool:
        """Return whether the snapshot stores weights like those of `module` for an extension."""
        groups = self._snapshot.contents.get("extensions", {}).values()
        states = (state.get("state_dict") for group in groups for state in group.values())
        return any(s and not torch_modules.describe_weight_mismatch(module, s) for s in states)

    def _match_unowned_parameters(self) -> list[tuple[torch.Tensor, Any]]:
        """Pair each parameter that was saved by its index in an optimizer with its state."""
        pairs = []
        for name, parameters in self._objects.parameters.items():
            for index, state in self._saved.get("parameters", {}).get(name, {}).items():
                shape = tuple(state["value"].shape)
                if index >= len(parameters) or parameters[index].shape != shape:
                    raise ValueError(f"`{name}` has no parameter of shape {shape} at index {index}")
                pairs.append((parameters[index], state))
        return pairs

    def _load_or_defer_weights(self, module: Module, weights: Any, undo: ExitStack) -> None:
        """Defer `weights` if their shapes match, since they then need no backup."""
        weights = torch_modules.adapt_weights(module, weights)
        if not (mismatch := torch_modules.describe_weight_mismatch(module, weights)):
            self._deferred_weights.append((module, weights))
            return
        # A module's hooks may rename the weights of an earlier release, as ESPnet's do.
        backup = map_leaves(torch_modules.copy_to_cpu, module.state_dict())
        undo.callback(module.load_state_dict, backup)
        try:
            module.load_state_dict(weights)
        except RuntimeError:
            raise ValueError(mismatch) from None

    def _load_optimizer(self, optimizer: Any, state: Any, undo: ExitStack) -> None:
        """`optimizer` may also be a scheduler, a scaler or any other non-module companion."""
        torch_optimizers.check_optimizer_type(optimizer, state)
        torch_optimizers.check_trained_parameters(optimizer, state)
        # Loading replaces an optimizer's tensors, so the backup needs no copies of them.
        undo.callback(optimizer.load_state_dict, optimizer.state_dict())
        optimizer.load_state_dict(map_leaves(self._copy_from_file, state))

    def _load_updater_tensors(self, states: Mapping[str, Any]) -> None:
        for reference, state in _match_references(self._updater, states):
            if not state["is_constant"]:
                self._restored_keys.add((UPDATER, reference.name))
            elif compute_checksum(reference.value) != compute_checksum(state["value"]):
                logger.warning("The updater's `%s` is set to the snapshot's value.", reference.name)
            restore_tensor_data(state, reference, self._get_device())
            self._snapshot.release()

    def _load_late_object(self, name: str, target: Any, state: Any) -> None:
        """Warn of a mismatch instead of raising, because the snapshot is already half applied."""
        if not any(target is early for early in self._objects.auxiliary.values()):
            torch_optimizers.undo_initial_step(target, self._loaded_rates)
        state = map_leaves(self._copy_from_file, state)
        if not has_state_dict(target):
            logger.warning("The trainer has no `%s` yet, so its saved state is not used.", name)
        elif not isinstance(target, Module):
            target.load_state_dict(state)
        elif mismatch := torch_modules.describe_weight_mismatch(unwrap_module(target), state):
            logger.warning("`%s` is not restored, since %s.", name, mismatch)
        else:
            torch_modules.load_weights(target, state)

    def _copy_from_file(self, value: Any) -> Any:
        """Clone a tensor, because the snapshot's file may be deleted while the tensor is in use."""
        if torch.is_tensor(value):
            value = value.clone()
            self._snapshot.release()
        return value

    def _get_device(self) -> torch.device:
        return next(self._objects.model.parameters(), torch.empty(0)).device


def _match_references(owner: Any, states: Mapping[str, Any]) -> list[tuple[Reference, Any]]:
    """Pair each of `states` with the member of `owner` that has its name."""
    if not states:
        return []
    # The recipe may create an attribute only in its first step.
    references = {
        name: Reference(name, None, partial(setattr, owner, name) if name.isidentifier() else None)
        for name in states
    }
    members = [*list_nested_references(owner), *torch_discovery.list_members(owner)]
    references |= {member.name: member for member in members}
    return [(references[name], state) for name, state in states.items()]
