"""Finding a trainer's torch model, and the other objects with state that the trainer references."""

from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from types import FunctionType, MethodType, NoneType
from typing import Any

import torch
from torch.nn import Module
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from chainer_compat.training.state.nested_references import list_nested_references
from chainer_compat.training.state.object_graph import Reference, iter_leaves, iter_members
from chainer_compat.training.state.torch_modules import unwrap_module
from chainer_compat.training.state.torch_values import TORCH_TYPES, has_state_dict, is_tensor_data
from chainer_compat.training.trainer_protocol import TrainerAdapter

# The updater's name as an owner. Chainer reserves this name, so no extension has it.
UPDATER = "training"

# Most references have one of these types, which hold no state and need no further checks.
_PLAIN_TYPES = frozenset((NoneType, bool, int, float, str, FunctionType))

# The owner, which is UPDATER or an extension's name, and the object's path in that owner.
ObjectKey = tuple[str, str]


@dataclass(frozen=True)
class TorchObjects:
    """The torch objects of one trainer.

    Attributes:
        model: The module that is stored under "model". It is empty if the updater has none.
        optimizer: The optimizer that is stored under "optimizer", or None.
        auxiliary: All other tensor data and objects with a state dict.
        nested_keys: The keys of `auxiliary` that only `list_nested_references` has found.
    """

    model: Module
    optimizer: Any
    auxiliary: dict[ObjectKey, Any]
    nested_keys: set[ObjectKey]

    @property
    def is_empty(self) -> bool:
        """Whether the updater has no torch weights and no torch optimizer."""
        return self.optimizer is None and not any(m.state_dict() for m in self.modules.values())

    @property
    def companions(self) -> dict[str, Any]:
        """The updater's additional modules, optimizers and schedulers, such as a GAN's."""
        return {
            name: value
            for (owner, name), value in self.auxiliary.items()
            if owner == UPDATER and has_state_dict(value)
        }

    @property
    def modules(self) -> dict[str, Module]:
        """The updater's modules, unwrapped, with `model` under "model"."""
        candidates = {**self.companions, "model": self.model}
        return {name: unwrap_module(m) for name, m in candidates.items() if isinstance(m, Module)}

    @property
    def parameters(self) -> dict[str, list[torch.Tensor]]:
        """The parameters of each optimizer of the updater, with `optimizer` under "optimizer"."""
        optimizers = {k: v for k, v in self.companions.items() if isinstance(v, Optimizer)}
        optimizers = {"optimizer": self.optimizer, **optimizers}
        return {name: _list_parameters(optimizer) for name, optimizer in optimizers.items()}

    @property
    def frozen_names(self) -> list[str]:
        """The names of the parameters of `model` that `optimizer` does not hold."""
        trained = set(map(id, _list_parameters(self.optimizer)))
        named = self.modules["model"].named_parameters()
        return [name.replace("_orig_mod.", "") for name, p in named if id(p) not in trained]


def find_objects(
    adapter: TrainerAdapter, preferred_keys: Container[ObjectKey] = ()
) -> TorchObjects:
    """Search the updater and the extensions of `adapter`.

    An object with several paths gets one of `preferred_keys`, or else the first path found.
    """
    updater = adapter.updater
    candidates = [c for c in _iter_references(adapter, preferred_keys) if _is_state(*c[1:])]
    candidates.sort(key=lambda candidate: candidate[0] not in preferred_keys)
    owned = [value for (owner, _), value, _ in candidates if owner == UPDATER]
    optimizer = _select_optimizer(updater, owned)
    model = _select_model(updater, optimizer, owned)
    wrapped_optimizer = getattr(optimizer, "optimizer", None)  # Of ESPnet's Noam optimizer.
    visited = set(map(id, (*model.modules(), *model.parameters(), optimizer, wrapped_optimizer)))
    addresses = get_addresses([*model.parameters(), model.state_dict()])
    objects = TorchObjects(model, optimizer, {}, set())
    for key, value, is_nested in candidates:
        if id(value) not in visited and (has_state_dict(value) or not _is_alias(value, addresses)):
            visited.add(id(value))
            objects.auxiliary.setdefault(key, value)
            if is_nested:
                objects.nested_keys.add(key)
    return objects


def list_keys(adapter: TrainerAdapter) -> set[ObjectKey]:
    """Return the keys of all references that `find_objects` examines."""
    return {key for key, _, _ in _iter_references(adapter, ())}


def list_members(owner: Any) -> list[Reference]:
    """Return the direct references of an updater or an extension, which versions 1 and 2 stored."""
    return list(iter_members(owner, _is_leaf))


def get_addresses(value: Any) -> set[int]:
    """Return the start address of each dense tensor in the nested containers of `value`."""
    tensors = filter(torch.is_tensor, iter_leaves(value))
    return {t.data_ptr() for t in tensors if t.layout == torch.strided and not is_lazy(t)}


def select_missing_parameters(parameters: Iterable[torch.Tensor], saved: set[int]) -> list[Any]:
    """Return the trainable `parameters` whose addresses are not in `saved`."""
    return [p for p in parameters if p.requires_grad and get_addresses(p) - saved - {0}]


def _select_optimizer(updater: Any, values: list[Any]) -> Any:
    optimizers = updater.get_all_optimizers()
    registered = (o for o in (optimizers.get("main"), *optimizers.values()) if _has_state(o))
    return next(registered, None) or next((v for v in values if isinstance(v, Optimizer)), None)


def _has_state(optimizer: Any) -> bool:
    return hasattr(optimizer, "state_dict")  # A wrapper may forward it through `__getattr__`.


def _select_model(updater: Any, optimizer: Any, values: list[Any]) -> Module:
    """Prefer `updater.model`, the main target, and then the most parameters of `optimizer`."""
    target = getattr(updater.get_all_optimizers().get("main"), "target", None)
    for declared in (getattr(updater, "model", None), target):
        if isinstance(declared, Module):
            return declared
    trained = set(map(id, _list_parameters(optimizer)))
    return max(
        (value for value in values if isinstance(value, Module) and value.state_dict()),
        key=lambda module: sum(id(parameter) in trained for parameter in module.parameters()),
        default=Module(),
    )


def _list_parameters(optimizer: Any) -> list[torch.Tensor]:
    owner = optimizer if hasattr(optimizer, "param_groups") else getattr(optimizer, "optimizer", 0)
    return [p for group in getattr(owner, "param_groups", ()) for p in group["params"]]


def _is_leaf(value: Any) -> bool:
    if isinstance(value, MethodType):
        return isinstance(value.__self__, TORCH_TYPES)
    return is_tensor_data(value)


def _is_state(value: Any, is_nested: bool) -> bool:
    if type(value) in _PLAIN_TYPES:
        return False
    if has_state_dict(value):
        return True
    # A nested NumPy array is data, rather than the state of a torch model.
    return is_tensor_data(value) and (not is_nested or bool(get_addresses(value)))


def _iter_references(
    adapter: TrainerAdapter, preferred_keys: Container[ObjectKey]
) -> Iterator[tuple[ObjectKey, Any, bool]]:
    """Yield the key and the value of each reference, and whether it is a nested one."""
    updater = adapter.updater
    members = [m for m in list_members(updater) if not m.name.startswith("_optimizers")]
    for name, optimizer in updater.get_all_optimizers().items():
        members.append(Reference(f"optimizer:{name}", optimizer))
        members.append(Reference(f"model:{name}", getattr(optimizer, "target", None)))
    owners = [(UPDATER, updater, members)]
    for entry in adapter.list_extensions():
        owners.append((entry.name, entry.extension.target, list_members(entry.extension.target)))
    for owner_name, owner, members in owners:
        nested = list_nested_references(owner, partial(_has_key, preferred_keys, owner_name))
        yield from (((owner_name, name), value, False) for name, value, _ in members)
        yield from (((owner_name, name), value, True) for name, value, _ in nested)


def _has_key(keys: Container[ObjectKey], owner_name: str, path: str) -> bool:
    return (owner_name, path) in keys


def _is_alias(value: Any, addresses: set[int]) -> bool:
    """Return whether `value` has dense tensors, and all of them start at one of `addresses`."""
    starts = get_addresses(value)
    return bool(starts) and starts <= addresses
