"""Capturing a trainer's torch objects, which Chainer's serializers do not reach.

`torch_discovery.py` finds the objects, and `torch_loader.py` loads what this module captures.
"""

import logging
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch.nn.parameter import is_lazy

from chainer_compat.training.snapshot.reader import Snapshot
from chainer_compat.training.state import torch_discovery, torch_modules, torch_values
from chainer_compat.training.state.chainer_state import get_weight_shapes
from chainer_compat.training.state.object_graph import compute_checksum, iter_leaves
from chainer_compat.training.state.torch_discovery import UPDATER, ObjectKey, TorchObjects
from chainer_compat.training.state.torch_loader import TorchLoader
from chainer_compat.training.state.torch_optimizers import get_settings
from chainer_compat.training.state.torch_values import (
    capture_tensor_data,
    get_state,
    is_tensor_data,
)
from chainer_compat.training.trainer_protocol import TrainerAdapter

logger = logging.getLogger(__name__)

# A larger tensor that training has not changed is input data, which the recipe will recreate.
_MAX_CONSTANT_BYTES = 2**24


class TorchState:
    """The model, the optimizers, and the objects that the updater and the extensions reference."""

    def __init__(self, adapter: TrainerAdapter) -> None:
        self._adapter = adapter
        self._initial_keys: set[ObjectKey] = set()
        self._initial_checksums: dict[ObjectKey, int] = {}
        self._restored_keys: set[ObjectKey] = set()

    def find_objects(self) -> TorchObjects:
        # A resumed process lacks the aliases that training has created.
        return torch_discovery.find_objects(self._adapter, self._initial_keys)

    def get_optimizer_settings(self) -> dict[str, float]:
        return get_settings(self.find_objects().optimizer)

    def make_loader(self, snapshot: Snapshot) -> TorchLoader:
        return TorchLoader(self._adapter, snapshot, self._restored_keys)

    def record_initial_state(self) -> None:
        """Record the values before training, so that `capture` can detect which have changed."""
        objects = self.find_objects().auxiliary
        self._initial_keys = torch_discovery.list_keys(self._adapter)
        self._initial_checksums = {
            (owner, name): compute_checksum(get_state(value))
            for (owner, name), value in objects.items()
            if owner != UPDATER or is_tensor_data(value)
        }

    def check_modules_found(self) -> None:
        """Raise a ValueError if an optimizer's model is not found; warn if only a part is not."""
        for description, is_complete_model in _describe_missing_modules(self.find_objects()):
            message = (
                f"Snapshots cannot save a model completely: {description}. Store that module as an "
                "attribute of the updater, as in `updater.net = net`."
            )
            if is_complete_model:
                raise ValueError(message)
            logger.warning(message)

    def needs_saved_weights(self) -> bool:
        """Return whether training changes weights that the updater's `serialize` does not store.

        It stores them if the recipe has overridden it, or if a Chainer link shares their memory.
        """
        from chainer.serializers import DictionarySerializer

        objects, updater = self.find_objects(), self._adapter.updater
        groups = list(objects.parameters.values())
        if objects.optimizer is None and not get_weight_shapes(updater):
            groups = [list(module.parameters()) for module in objects.modules.values()]
        updater.serialize(serializer := DictionarySerializer())
        return not all(_contains_weights(serializer.target.values(), group) for group in groups)

    def get_inexact_reasons(self) -> list[str]:
        objects = self.find_objects()
        return [description for description, _ in _describe_missing_modules(objects)] + [
            f"the state_dict() of `{name}` holds more than plain values, and is not saved"
            for (owner, name), value in objects.auxiliary.items()
            if not _is_serializable(owner, value)
        ]

    def capture(self) -> dict[str, Any]:
        """Return the entries "model" and "optimizer" of ESPnet's format, and all other state."""
        objects = self.find_objects()
        modules = objects.modules
        updater: dict[str, Any] = {"companions": {}, "tensors": {}}
        extensions: dict[str, dict[str, Any]] = {}
        for (owner, name), value in objects.auxiliary.items():
            if not _is_serializable(owner, value):
                continue
            if owner != UPDATER:
                # A constant may be validation data, which a resume must not overwrite.
                if not self._is_constant((owner, name), value):
                    extensions.setdefault(owner, {})[name] = _capture_value(value)
            elif torch_values.has_state_dict(value):
                updater["companions"][name] = get_state(value)
            elif not self._is_constant((owner, name), value):
                updater["tensors"][name] = {**_capture_value(value), "is_constant": False}
            elif (owner, name) not in objects.nested_keys and (
                sum(leaf.nbytes for leaf in iter_leaves(value)) <= _MAX_CONSTANT_BYTES
            ):
                updater["tensors"][name] = {**_capture_value(value), "is_constant": True}
        updater["frozen_parameters"] = objects.frozen_names
        updater["parameters"] = _capture_unowned_parameters(objects)
        return {
            "model": torch_modules.get_weights(modules["model"]),
            "optimizer": {} if objects.optimizer is None else objects.optimizer.state_dict(),
            "updater": updater | torch_modules.capture_gradients_and_modes(modules),
            "extensions": extensions,
        }

    def _is_constant(self, key: ObjectKey, value: Any) -> bool:
        """Return whether neither this run nor the run that it resumed has changed `value`."""
        if key in self._restored_keys:
            return False
        return self._initial_checksums.get(key) == compute_checksum(get_state(value))


def _capture_unowned_parameters(objects: TorchObjects) -> dict[str, Any]:
    """Return the value and the gradient of each parameter in no module, by optimizer and index."""
    owned = {id(p) for module in objects.modules.values() for p in module.parameters()}
    saved: dict[str, Any] = {}
    for name, parameters in objects.parameters.items():
        for index, parameter in enumerate(parameters):
            if id(parameter) not in owned and not is_lazy(parameter):
                gradient = torch_modules.get_gradient(parameter)
                state = {"value": parameter.detach(), "gradient": gradient}
                saved.setdefault(name, {})[index] = state
    return saved


def _describe_missing_modules(objects: TorchObjects) -> Iterator[tuple[str, bool]]:
    """Describe each optimizer with parameters that nothing else holds, and whether all are such."""
    states = [get_state(value) for value in (objects.model, *objects.auxiliary.values())]
    addresses = torch_discovery.get_addresses(states)
    for name, parameters in objects.parameters.items():
        if missing := torch_discovery.select_missing_parameters(parameters, addresses):
            yield (
                f"`{name}` trains {len(missing)} parameters, the first of shape "
                f"{tuple(missing[0].shape)}, whose module cannot be found",
                len(missing) == sum(parameter.requires_grad for parameter in parameters),
            )


def _contains_weights(arrays: Iterable[Any], parameters: list[torch.Tensor]) -> bool:
    """Return whether one of `arrays` has the bytes of the largest trainable parameter."""
    trainable = [parameter for parameter in parameters if parameter.requires_grad]
    if not trainable or any(map(is_lazy, trainable)):
        return not trainable
    largest = max(trainable, key=torch.numel).detach().cpu().reshape(-1)
    patterns = {t.view(torch.uint8).numpy().tobytes() for t in (largest, largest.float())}
    return any(pattern in np.asarray(array).tobytes() for array in arrays for pattern in patterns)


def _capture_value(value: Any) -> dict[str, Any]:
    if is_tensor_data(value):
        return capture_tensor_data(value)
    return {"state_dict": get_state(value)}


def _is_serializable(owner: str, value: Any) -> bool:
    """An optional object must not make a weights-only load of the snapshot fail."""
    is_required = owner == UPDATER and isinstance(value, torch_values.TORCH_TYPES)
    return is_required or is_tensor_data(value) or torch_values.is_weights_only(get_state(value))
