"""The reasons why a resume may be inexact: state that training changes and no snapshot stores."""

import random
import sys
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from chainer_compat.core.optional_imports import get_loaded_torch
from chainer_compat.training.state import chainer_state
from chainer_compat.training.state.dataset_identity import get_dataset
from chainer_compat.training.state.object_graph import iter_reachable
from chainer_compat.training.trainer_protocol import TrainerAdapter

# Plain numbers, such as a model's step count, under names by which the user can find them.
Counters = Mapping[str, Any]


def find_inexact_reasons(
    adapter: TrainerAdapter, initial_counters: Counters, iterators: Iterable[Any]
) -> list[str]:
    """Return why a resume from the current iteration may differ from an uninterrupted run.

    Args:
        adapter: The trainer to examine.
        initial_counters: The result of `get_counters` when training started.
        iterators: The training and validation iterators.
    """
    reasons = find_random_inexact_reasons(iterators)
    reasons += [
        f"{name} has changed, and is not saved"
        for name, value in get_counters(adapter).items()
        if initial_counters.get(name, value) != value
    ]
    if "cupy" in sys.modules and chainer_state.get_weight_shapes(adapter.updater):
        reasons.append("CuPy's random state is not saved")
    return reasons


def find_random_inexact_reasons(iterators: Iterable[Any]) -> list[str]:
    """Return the sources of randomness, in CUDA or in `iterators`, that no snapshot controls."""
    reasons = [
        f"the dataset has a random generator of its own, {name}, which is not saved"
        for name in dict.fromkeys(map(_find_unseeded_generator, iterators))
        if name
    ]
    return [*reasons, *_describe_cuda_nondeterminism()]


def _find_unseeded_generator(iterator: Any) -> str | None:
    """Return the name of a non-global random generator that the iterator's dataset references."""
    types: tuple[type, ...] = (random.Random, np.random.RandomState, np.random.Generator)
    seeded = [method.__self__ for method in (random.random, np.random.rand)]  # type: ignore
    if torch := get_loaded_torch():
        types, seeded = (*types, torch.Generator), [*seeded, torch.default_generator]
    for owner, (name, value, _) in iter_reachable(get_dataset(iterator)):
        if isinstance(value, types) and not any(value is generator for generator in seeded):
            return f"{getattr(owner, '__name__', type(owner).__name__)}.{name}"
    return None


def _describe_cuda_nondeterminism() -> Iterator[str]:
    if not ((torch := get_loaded_torch()) and torch.cuda.is_initialized()):
        return
    if not torch.are_deterministic_algorithms_enabled():
        yield "CUDA was used without --deterministic (torch.use_deterministic_algorithms)"
    elif torch.is_deterministic_algorithms_warn_only_enabled():
        yield "CUDA was used with deterministic algorithms in warn-only mode"
    if torch.backends.cudnn.benchmark:
        yield "CUDA was used with torch.backends.cudnn.benchmark (--debugmode 0)"


def get_counters(adapter: TrainerAdapter) -> Counters:
    """Return the unsaved numbers of the updater, its models, the extensions and the triggers."""
    updater = adapter.updater
    counters = {f"the updater's `{name}`": value for name, value in _iter_updater_counters(updater)}
    components = {"the stop trigger": adapter.get_stop_trigger()}
    for entry in adapter.list_extensions():
        components |= {entry.name: entry.extension, f"{entry.name}'s trigger": entry.trigger}
    for owner_name, component in components.items():
        for name, value in component.get_unsaved_variables().items():
            if value is None or _is_number(value):  # A best value is often initialized to None.
                counters[f"{owner_name}'s `{name}`"] = value
    return counters


def _iter_updater_counters(updater: Any) -> Iterator[tuple[str, Any]]:
    from chainer.training import StandardUpdater

    if getattr(type(updater), "serialize", None) is not StandardUpdater.serialize:
        return
    yield from _iter_numbers(updater, "", exclude=("iteration", "forward_count"))
    if torch := get_loaded_torch():
        models = {name: m for name, m in vars(updater).items() if isinstance(m, torch.nn.Module)}
        for name, model in models.items():
            yield f"{name}: requires_grad", [p.requires_grad for p in model.parameters()]
            for path, module in model.named_modules(prefix=name):
                if type(module).get_extra_state is torch.nn.Module.get_extra_state:
                    yield from _iter_numbers(module, f"{path}.")


def _iter_numbers(
    owner: Any, prefix: str, exclude: Container[str] = ()
) -> Iterator[tuple[str, Any]]:
    for name, value in vars(owner).items():
        if _is_number(value) and name not in exclude:
            yield prefix + name, value


def _is_number(value: object) -> bool:
    return type(value) in (int, float) or isinstance(value, np.number)
