"""Tracking the state that a user's sampler carries from one epoch to the next.

Most samplers have no `state_dict()`, yet own a generator, count epochs or shuffle a list in place.
For those, the state is the attributes that are observed to change during iteration.
"""

import contextlib
import warnings
import zlib
from collections import deque
from collections.abc import Iterable, Iterator
from types import ModuleType
from typing import Any

import msgspec
import numpy as np
import torch

from chainer_compat.core.protocols import Resumable
from chainer_compat.core.rng import get_generator_state, set_generator_state
from chainer_compat.loader.digests import compute_unordered_digest
from chainer_compat.loader.sampling import nested_samplers
from chainer_compat.loader.sampling.nested_samplers import CHILD_ATTRIBUTES, get_attributes
from chainer_compat.loader.sampling.restricted_pickle import GENERATOR_TYPES, dumps, loads

# An index into the nested samplers, and an attribute path such as "rng" or "helper.rng".
AttributeKey = tuple[int, str]
SamplerState = dict[AttributeKey, bytes]

_STATE_DICT = "state_dict()"
_ABSENT = b""
# Containers may hold indices, which are valid only for one dataset and one batching.
_CONTAINER_TYPES = (list, tuple, dict, set, deque, np.ndarray, torch.Tensor)
_TEXT_TYPES = (str, bytes)
_STATE_TYPES = (type(None), int, float, np.generic, *_TEXT_TYPES, *_CONTAINER_TYPES)


class SamplerStates(msgspec.Struct, rename={"before_epoch": "at_opening", "current": "now"}):
    """The state before sampling the training epoch, now, and before sampling the open loop."""

    before_epoch: SamplerState
    current: SamplerState
    definitions: dict[int, int] = {}  # A digest of each nested sampler's arguments, by index.
    before_loop: SamplerState = {}


def _resolve_path(sampler: Any, path: str) -> tuple[Any, str]:
    helper_name, _, name = path.rpartition(".")
    return get_attributes(sampler).get(helper_name) if helper_name else sampler, name


def _read_attribute(sampler: Any, path: str) -> bytes:
    owner, name = _resolve_path(sampler, path)
    if name != _STATE_DICT:
        attributes = get_attributes(owner)
        return dumps(attributes[name]) if name in attributes else _ABSENT
    try:
        return dumps(owner.state_dict())
    except TypeError as error:
        raise ValueError(f"{type(owner).__name__}.state_dict() cannot be saved: {error}") from None


def _write_attribute(sampler: Any, path: str, pickled: bytes) -> None:
    owner, name = _resolve_path(sampler, path)
    if pickled == _ABSENT:
        get_attributes(owner).pop(name, None)
        return
    value, saved = get_attributes(owner).get(name), loads(pickled)
    # A generator or a list is updated in place, since the dataset may share it.
    if name == _STATE_DICT:
        owner.load_state_dict(saved)
    elif isinstance(value, GENERATOR_TYPES) and type(value) is type(saved):
        set_generator_state(value, get_generator_state(saved))
    elif isinstance(value, list) and isinstance(saved, list):
        value[:] = saved
    else:
        get_attributes(owner)[name] = saved


class SamplerStateTracker:
    """Gets and sets the persistent state of a sampler and of the samplers that it wraps."""

    def __init__(self, sampler: Any, dataset: Any, tracks_epoch: bool) -> None:
        self._samplers = nested_samplers.list_nested_samplers(sampler)
        self._dataset = dataset
        self._tracked_keys = {
            (i, _STATE_DICT) for i, s in enumerate(self._samplers) if isinstance(s, Resumable)
        }
        for key, value in self._iter_attributes():
            if type(value) in GENERATOR_TYPES or (tracks_epoch and key[1] == "epoch"):
                self._tracked_keys.add(key)
        # The values before their first change, of the attributes that are tracked later.
        self._initial_values: SamplerState = {}
        self._definitions: dict[int, int] = {}

    def _iter_attributes(self) -> Iterator[tuple[AttributeKey, Any]]:
        for index, sampler in enumerate(self._samplers):
            for name, value in get_attributes(sampler).items():
                is_dataset = name in ("dataset", "data_source") or value is self._dataset
                if is_dataset or name in CHILD_ATTRIBUTES or isinstance(sampler, Resumable):
                    continue
                if isinstance(value, _STATE_TYPES + GENERATOR_TYPES):
                    yield (index, name), value
                elif not isinstance(value, ModuleType):  # `random` holds the global generator.
                    for inner_name, inner_value in get_attributes(value).items():
                        if type(inner_value) in GENERATOR_TYPES:
                            yield (index, f"{name}.{inner_name}"), inner_value

    def get_state(self, extra_keys: Iterable[AttributeKey] = ()) -> SamplerState:
        keys = sorted(self._tracked_keys.union(extra_keys))
        return {(index, path): _read_attribute(self._samplers[index], path) for index, path in keys}

    def set_state(self, state: SamplerState) -> None:
        for (index, path), pickled in state.items():
            if (index, path) not in self._tracked_keys:
                self._track_attribute((index, path), _read_attribute(self._samplers[index], path))
            _write_attribute(self._samplers[index], path, pickled)

    @contextlib.contextmanager
    def use_state(self, state: SamplerState) -> Iterator[None]:
        """Apply `state` within the block, and restore the entire previous state on exit."""
        previous_state = self.get_state(state)
        try:
            self.set_state(state)
            yield
        finally:
            self.set_state(self._initial_values | previous_state)

    def _track_attribute(self, key: AttributeKey, initial_value: bytes) -> None:
        self._tracked_keys.add(key)
        self._initial_values[key] = initial_value

    def _read_untracked(self) -> dict[AttributeKey, Any]:
        """Return each untracked attribute's pickle, or its item ids if it cannot be pickled."""
        values: dict[AttributeKey, Any] = {}
        for key, value in self._iter_attributes():
            if key not in self._tracked_keys:
                try:
                    values[key] = dumps(value)
                except (TypeError, ValueError, RecursionError):
                    values[key] = list(map(id, value)) if isinstance(value, list | deque) else []
        return values

    @contextlib.contextmanager
    def track_changes(self) -> Iterator[SamplerState]:
        """Track what the block changes. On exit, the yielded dict is the state before the block."""
        previous_state, untracked = self.get_state(), self._read_untracked()
        yield previous_state
        for key, new_value in self._read_untracked().items():
            if new_value == (old_value := untracked.get(key, _ABSENT)):
                continue
            if isinstance(new_value, bytes) and isinstance(old_value, bytes):
                self._track_attribute(key, old_value)
                previous_state[key] = old_value
            elif old_value and isinstance(old_value, list):
                warnings.warn(
                    f"{type(self._samplers[key[0]]).__name__}.{key[1]} changes from epoch to epoch "
                    "and cannot be saved; for an exact resume, give the sampler a state_dict()",
                    stacklevel=1,
                )

    def _get_definition(self, index: int) -> int:
        """Return the digest of a sampler's arguments, except text, since a path may change."""
        if index not in self._definitions:
            values = {k: v for k, v in self._iter_attributes() if k not in self._tracked_keys}
            values |= {key: loads(value) for key, value in self._initial_values.items() if value}
            named = {name: v for (i, name), v in values.items() if i == index and name != "epoch"}
            arguments = {name: v for name, v in named.items() if type(v) not in _TEXT_TYPES}
            self._definitions[index] = compute_unordered_digest(arguments)
        return self._definitions[index]

    def encode_states(self, before_epoch: SamplerState, before_loop: SamplerState) -> bytes | None:
        """Encode the current state with the states from before each open epoch was sampled."""
        if not self._tracked_keys:
            return None
        containers = {k for k, v in self._iter_attributes() if isinstance(v, _CONTAINER_TYPES)}
        keys = sorted(containers & self._tracked_keys)
        definitions = {index: self._get_definition(index) for index, _ in keys}
        states = SamplerStates(before_epoch, self.get_state(), definitions, before_loop)
        payload = msgspec.msgpack.encode(states)
        return _compute_checksum(payload) + payload

    def decode_states(self, data: bytes | None, same_data: bool, same_shard: bool) -> SamplerStates:
        """Invert `encode_states`, omitting values that are invalid for this data or shard."""
        saved = SamplerStates({}, {}) if data is None else _parse_states(data)

        def is_applicable(key: AttributeKey, pickled: bytes) -> bool:
            index, path = key
            if not 0 <= index < len(self._samplers):
                return False
            if path == _STATE_DICT or isinstance(self._samplers[index], Resumable):
                return key in self._tracked_keys
            if pickled and isinstance(loads(pickled), _CONTAINER_TYPES):
                definition = saved.definitions.get(index)
                return same_shard and same_data and definition == self._get_definition(index)
            return same_shard or (path == "epoch" and key in self._tracked_keys)

        before_epoch, current, before_loop = (
            self._initial_values | {k: v for k, v in state.items() if is_applicable(k, v)}
            for state in (saved.before_epoch, saved.current, saved.before_loop)
        )
        return SamplerStates(before_epoch, current, before_loop=before_loop)


def _compute_checksum(data: bytes) -> bytes:
    return zlib.crc32(data).to_bytes(4, "little")


def _parse_states(data: bytes) -> SamplerStates:
    try:
        if data[:4] != _compute_checksum(data[4:]):
            raise ValueError("checksum mismatch")
        fields = msgspec.msgpack.decode(data[4:], type=dict[str, Any])
        # Format version 1 had a single open epoch, for either `next()` or a `for` loop.
        saved = msgspec.convert({"before_loop": fields["at_opening"]} | fields, SamplerStates)
        for state in (saved.before_epoch, saved.current, saved.before_loop):
            for pickled in filter(None, state.values()):
                loads(pickled)
    except Exception as error:
        raise ValueError(f"the saved state of the sampler is damaged: {error}") from error
    return saved
