"""Traversal of samplers that wrap other samplers under conventional attribute names."""

from typing import Any

from chainer_compat.core.protocols import EpochSampler

CHILD_ATTRIBUTES = ("sampler", "batch_sampler", "samplers")


def get_attributes(sampler: Any) -> dict[str, Any]:
    return getattr(sampler, "__dict__", {})


def list_nested_samplers(sampler: Any) -> list[Any]:
    """Return `sampler` and every sampler that it wraps, outermost first."""
    samplers = [] if sampler is None else [sampler]
    for parent in samplers:
        inner, batch_sampler, group = map(get_attributes(parent).get, CHILD_ATTRIBUTES)
        children = (inner, batch_sampler, *(group if isinstance(group, list | tuple) else ()))
        samplers += [c for c in children if c is not None and id(c) not in map(id, samplers)]
    return samplers


def set_sampler_epoch(sampler: Any, epoch: int) -> None:
    """Call `set_epoch(epoch)` on nested samplers. A wrapper that defines it must forward it."""
    updated_ids: set[int] = set()
    for nested in list_nested_samplers(sampler):
        if isinstance(nested, EpochSampler) and id(nested) not in updated_ids:
            nested.set_epoch(epoch)
            updated_ids.update(map(id, list_nested_samplers(nested)))
