"""Finding the torch modules that an updater trains, and naming them as a Reporter's observers."""

from collections.abc import Iterable, Iterator
from types import SimpleNamespace
from typing import Any

from chainer_compat.core.optional_imports import get_loaded_torch
from chainer_compat.training.state.object_graph import iter_reachable

# The attributes under which DataParallel, DDP and `torch.compile` wrap a module.
_WRAPPER_ATTRIBUTES = ("module", "_orig_mod")


def is_torch_module(value: object) -> bool:
    return (torch := get_loaded_torch()) is not None and isinstance(value, torch.nn.Module)


def is_torch_optimizer(value: object) -> bool:
    """Return whether `value` is a torch optimizer or wraps one, as ESPnet's Noam optimizer does."""
    # The class is inspected because chainer-pytorch-migration's `__getattr__` raises a KeyError.
    return hasattr(type(value), "step")


def list_parameters(optimizer: Any) -> list[Any]:
    if not is_torch_optimizer(optimizer):
        return []
    groups = getattr(optimizer, "param_groups", ())
    return [parameter for group in groups for parameter in group["params"]]


def find_modules(updater: Any) -> dict[Any, str]:
    """Map each torch module that `updater` leads to, `loss_func` and `model` first, to its name."""
    variables = {name: getattr(updater, name, None) for name in ("loss_func", "model")}
    variables |= {key: value for key, value in vars(updater).items() if key != "_iterators"}
    # A method may use a global or an enclosing variable.
    variables |= {name: getattr(type(updater), name, None) for name in ("update_core", "update")}
    references = iter_reachable(SimpleNamespace(**variables))
    return {r.value: r.name for _, r in references if is_torch_module(r.value)}


def select_trained_modules(modules: Iterable[Any], parameters: Iterable[Any]) -> list[Any]:
    """Return those of `modules` that have any of `parameters`, except each other's submodules."""
    identities = set(map(id, parameters))
    owners = [m for m in modules if not identities.isdisjoint(map(id, m.parameters()))]
    children = {child for module in owners for child in module.children()}
    descendants = {descendant for child in children for descendant in child.modules()}
    return [module for module in owners if module not in descendants]


def add_updater_observers(updater: Any, reporter: Any, observer: Any) -> None:
    """Register `observer` and the modules of `updater` under the names of their optimizers."""
    modules = find_modules(updater)
    if not is_replica(observer):
        modules.setdefault(observer, type(observer).__name__)
    optimizers = sorted(updater.get_all_optimizers().items(), key=lambda item: item[0] != "main")
    parameters = {name: list_parameters(optimizer) for name, optimizer in optimizers}
    # A module that only one optimizer trains takes that name, even inside a GAN's parent module.
    for is_exclusive in (True, False):
        for name, own in parameters.items():
            others = {id(p) for each in parameters.values() for p in each} - set(map(id, own))
            excluded = others if is_exclusive else set()
            candidates = [m for m in modules if excluded.isdisjoint(map(id, m.parameters()))]
            for index, module in enumerate(select_trained_modules(candidates, own)):
                add_observers(reporter, f"{name}/{modules[module]}" if index else name, module)


def add_observers(reporter: Any, name: str, target: Any) -> None:
    """Register a link or a torch module and its descendants, unless they have a name already."""
    for path, observer in _iter_descendants(target):
        # DataParallel's replicas are shallow copies, which share the original's `_forward_hooks`.
        for key in (observer, getattr(observer, "_forward_hooks", observer)):
            reporter._observer_names.setdefault(id(key), name + path)


def is_replica(module: Any) -> bool:
    return getattr(module, "_is_replica", False)


def _iter_descendants(target: Any) -> Iterator[tuple[str, Any]]:
    yield "", target
    if hasattr(target, "namedlinks"):
        yield from target.namedlinks(skipself=True)
    else:
        for path, module in target.named_modules():
            names = (name for name in path.split(".") if name not in ("", *_WRAPPER_ATTRIBUTES))
            yield "".join(f"/{name}" for name in names), module
