"""The state of the global random generators of Python, NumPy and torch."""

import json
import random
from collections.abc import Mapping
from typing import Any

import numpy as np

from chainer_compat.core.optional_imports import get_loaded_torch


def get_global_rng_state(include_cuda: bool = True) -> dict[str, Any]:
    """Return the states as strings and byte arrays, which every serializer can store."""
    numpy_state = np.random.get_state(legacy=False)
    state: dict[str, Any] = {
        "python": json.dumps(random.getstate()),
        "numpy": json.dumps(numpy_state, default=np.ndarray.tolist),
    }
    if torch := get_loaded_torch():
        state["torch"] = torch.get_rng_state().numpy()
        include_cuda = include_cuda and torch.cuda.is_initialized()
        for device in range(torch.cuda.device_count() if include_cuda else 0):
            state[f"cuda{device}"] = torch.cuda.get_rng_state(device).numpy()
    return state


def set_global_rng_state(state: Mapping[str, Any]) -> None:
    """Restore the generators from a `state` that `get_global_rng_state` returned."""
    version, words, gaussian = json.loads(str(state["python"]))
    random.setstate((version, tuple(words), gaussian))
    np.random.set_state(json.loads(str(state["numpy"])))
    if "torch" in state and (torch := get_loaded_torch()):
        torch.set_rng_state(torch.tensor(state["torch"]))
        for device in range(torch.cuda.device_count() if "cuda0" in state else 0):
            if f"cuda{device}" in state:
                torch.cuda.set_rng_state(torch.tensor(state[f"cuda{device}"]), device)
