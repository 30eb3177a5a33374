"""Digests that tell whether a saved state matches the current data and sampler."""

import hashlib
from collections.abc import Collection, Mapping
from typing import Any

import msgspec
import numpy as np


def _to_builtin(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    return list(value) if isinstance(value, range) else type(value).__name__


def _to_bytes(value: Any) -> bytes:
    # Unlike a pickle, these bytes are the same in every release of Python and NumPy.
    if isinstance(value, np.ndarray):
        return value.tobytes()
    return msgspec.json.encode(value, enc_hook=_to_builtin)


def compute_digest(*values: Any) -> int:
    return int.from_bytes(hashlib.sha256(b"".join(map(_to_bytes, values))).digest()[:7], "little")


def compute_unordered_digest(value: Any) -> int:
    """Return a digest of `value` that is invariant to shuffling at any depth."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        value = list(value.items())
    if isinstance(value, Collection) and not isinstance(value, str | bytes):
        digests = (item if type(item) is int else compute_unordered_digest(item) for item in value)
        return compute_digest(sorted(digests))
    return compute_digest(ascii(_to_builtin(value) if hasattr(value, "__dict__") else value))
