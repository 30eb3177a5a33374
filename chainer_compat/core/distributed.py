"""Access to torch's default process group, without importing torch."""

import json
import os
import sys
from datetime import timedelta
from typing import Any


def get_active_distributed() -> Any:
    """Return `torch.distributed` if a process group is initialized, otherwise None."""
    module = sys.modules.get("torch.distributed")
    return module if module and module.is_available() and module.is_initialized() else None


def has_process_group() -> bool:
    return get_active_distributed() is not None


def get_process_rank() -> int:
    return distributed.get_rank() if (distributed := get_active_distributed()) else 0


def get_process_count() -> int:
    return distributed.get_world_size() if (distributed := get_active_distributed()) else 1


def get_group_store() -> Any:
    return get_active_distributed().group.WORLD.get_group_store()


def make_store_key(name: str) -> str:
    """Qualify `name` with the restart count, since the store outlives torchrun's restarts."""
    return f"chainer_compat/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{name}"


def broadcast_from_rank_zero[T](key: str, value: T, timeout: timedelta | None = None) -> T:
    """Return rank 0's JSON-serializable `value`, or raise RuntimeError after `timeout`.

    Unlike a collective, this does not block rank 0 if other ranks never call it.
    """
    store = get_group_store()
    if get_process_rank() == 0:
        store.set(key, json.dumps(value))
    store.wait([key], timeout or store.timeout)
    return json.loads(store.get(key))
