"""A saved state as a flat dict of integers and bytes, which Chainer's serializers support."""

from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import astuple

from chainer_compat.core.protocols import Deserializer, Serializer
from chainer_compat.loader.state import migration, schema
from chainer_compat.loader.state.schema import EpochCounters, EpochPosition, SavedLoaderState

FORMAT_VERSION = 2

_BYTES_KEYS = ("sampler_state", "peers")
_ESPNET_KEYS = EpochCounters.__struct_fields__


def _flatten_struct(struct: Any, prefix: str = "") -> dict[str, Any]:
    keys = [prefix + key for key in struct.__struct_encode_fields__]
    return dict(zip(keys, astuple(struct), strict=True))


def to_dict(saved: SavedLoaderState) -> dict[str, Any]:
    return {
        "format_version": FORMAT_VERSION,
        **_flatten_struct(saved.training),
        **_flatten_struct(saved.state),
        "in_loop": int(saved.loop is not None),
        **_flatten_struct(saved.loop or EpochPosition(), "loop_"),
        "sampler_state": saved.sampler,
        "peers": msgspec.msgpack.encode(saved.peers) if saved.peers else None,
    }


_DEFAULT_FIELDS = to_dict(SavedLoaderState(schema.LoaderState(seed=0), EpochPosition()))


def _list_keys(version: object) -> list[str]:
    if type(version) is not int or not 1 <= version <= FORMAT_VERSION:
        raise ValueError(
            f"the loader state has format version {version!r}, and this release of chainer-compat "
            f"reads versions 1 to {FORMAT_VERSION}"
        )
    return list(migration.VERSION_1_KEYS if version == 1 else _DEFAULT_FIELDS)


def from_dict(state_dict: Mapping[str, Any]) -> SavedLoaderState | EpochCounters:
    """Validate a state of any version. ESPnet's unversioned state gives `EpochCounters`."""
    if not isinstance(state_dict, Mapping):
        raise ValueError(f"a loader state must be a dict, got {type(state_dict).__name__}")
    # Chainer's serializers and `load_snapshot` return NumPy scalars.
    fields = {k: v.item() if getattr(v, "ndim", None) == 0 else v for k, v in state_dict.items()}
    for key in _BYTES_KEYS:
        if f"{key}_size" in fields:  # As `_serialize_bytes` writes it.
            size = fields.pop(f"{key}_size")
            fields[key] = np.asarray(fields.get(key)).tobytes() if size else None
    is_espnet_state = fields.keys() <= set(_ESPNET_KEYS)
    version = fields.get("format_version", FORMAT_VERSION)
    expected_keys = _ESPNET_KEYS if is_espnet_state else _list_keys(version)
    if missing_keys := [key for key in expected_keys if key not in fields]:
        raise ValueError(f"the loader state lacks {', '.join(missing_keys)}")
    try:
        if is_espnet_state:
            return msgspec.convert(fields, EpochCounters)
        return _parse_fields(migration.migrate_fields(fields, _DEFAULT_FIELDS))
    except (msgspec.DecodeError, TypeError) as error:
        raise ValueError(f"the loader state is damaged: {error}") from None


def _parse_fields(fields: dict[str, Any]) -> SavedLoaderState:
    peers = fields["peers"]
    return SavedLoaderState(
        msgspec.convert(fields, schema.LoaderState),
        _parse_position(fields, ""),
        _parse_position(fields, "loop_") if msgspec.convert(fields["in_loop"], int) else None,
        msgspec.convert(fields["sampler_state"], bytes | None, builtin_types=[bytes]),
        () if peers is None else msgspec.msgpack.decode(peers, type=tuple[schema.PeerState, ...]),
    )


def _parse_position(fields: dict[str, Any], prefix: str) -> EpochPosition:
    keys = EpochPosition.__struct_encode_fields__
    position = msgspec.convert({key: fields[prefix + key] for key in keys}, EpochPosition)
    if position.consumed_count < 0 or position.epoch_size % position.shards:
        raise ValueError(f"the loader state is damaged: inconsistent counts in {position}")
    return position


def serialize_fields(serializer: Serializer, fields: dict[str, Any]) -> dict[str, Any]:
    """Pass `fields` through a Chainer serializer or deserializer, and return its values."""
    # Version 0 is ESPnet's. For its missing key, a non-strict deserializer returns the default.
    default_version = 0 if isinstance(serializer, Deserializer) else FORMAT_VERSION
    try:
        version = int(serializer("format_version", default_version))
    except KeyError:
        version = 0
    result: dict[str, Any] = {"format_version": version} if version else {}
    try:
        for key in _list_keys(version) if version else _ESPNET_KEYS:
            if key in _BYTES_KEYS:
                result[key] = _serialize_bytes(serializer, key, fields[key])
            elif key not in result:
                result[key] = serializer(key, fields[key])
    except KeyError as error:
        raise ValueError(f"the snapshot lacks part of the loader state: {error}") from None
    return result


def _serialize_bytes(serializer: Serializer, key: str, value: bytes | None) -> bytes | None:
    array = np.frombuffer(value or b"", np.uint8).copy()
    if (size := serializer(f"{key}_size", len(array))) == 0:
        return None
    # A deserializer fills the array that it is given, or allocates one when given None.
    return np.asarray(serializer(key, array if size == len(array) else None)).tobytes()
