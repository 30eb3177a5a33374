"""Exchanging resume decisions and stop signals over torch's default process group."""

import contextlib
import itertools
import time
from datetime import timedelta
from typing import Any

from chainer_compat.core import distributed
from chainer_compat.core.optional_imports import get_loaded_torch

BROADCAST_TIMEOUT = timedelta(minutes=5)
# The other ranks wait at the end of a step for as long as rank 0 validates.
_STEP_TIMEOUT = timedelta(days=1)
_SHUTDOWN_TIMEOUT_SECONDS = 10

_key_numbers = itertools.count()


def _make_key() -> str:
    return distributed.make_store_key(f"resume/{next(_key_numbers)}")


class RankChannel:
    """The link to the other ranks, if there are any. A signal is its number, and 0 means none."""

    _group: Any = None

    @property
    def is_rank_zero(self) -> bool:
        return distributed.get_process_rank() == 0

    def broadcast_values(self, values: list[Any]) -> list[Any]:
        """Return rank 0's JSON-serializable `values`, or this rank's after a timeout."""
        if distributed.has_process_group():
            # This uses the store, since a collective would hang if only one rank resumes.
            with contextlib.suppress(RuntimeError):  # A timeout: rank 0 does not resume.
                return distributed.broadcast_from_rank_zero(_make_key(), values, BROADCAST_TIMEOUT)
        return values

    def connect(self) -> None:
        """Set up the channel. Every rank must call this once, before the methods below."""
        if distributed.get_process_count() > 1:
            self._store, self._key = distributed.get_group_store(), _make_key()
            # Gloo runs on the CPU, so an all-reduce at every step does not synchronize the GPUs.
            torch = get_loaded_torch()
            self._group = torch.distributed.new_group(backend="gloo", timeout=_STEP_TIMEOUT)

    def all_reduce_signal(self, signal: int) -> int:
        """Wait for all ranks, and return the maximum `signal`."""
        if self._group is None:
            return signal
        torch = get_loaded_torch()
        maximum = torch.tensor([signal], device="cpu")
        torch.distributed.all_reduce(maximum, torch.distributed.ReduceOp.MAX, self._group)
        return int(maximum)

    def publish_signal(self, signal: int) -> None:
        """Make `signal` visible to `poll_signal` on rank 0, without blocking."""
        if self._add_to_counter("publisher_count", 1) == 1:
            self._add_to_counter("signal", signal)

    def poll_signal(self) -> int:
        return self._add_to_counter("signal", 0)

    def request_shutdown(self, signal: int) -> None:
        """On rank 0, pass `signal` to the others' `poll_shutdown`, and await acknowledgements."""
        if self._add_to_counter("shutdown", signal):
            deadline = time.monotonic() + _SHUTDOWN_TIMEOUT_SECONDS
            while time.monotonic() < deadline:
                if self._add_to_counter("exit_count", 0) >= self._group.size() - 1:
                    break
                time.sleep(0.05)

    def poll_shutdown(self) -> int:
        return self._add_to_counter("shutdown", 0)

    def acknowledge_shutdown(self) -> None:
        self._add_to_counter("exit_count", 1)

    def _add_to_counter(self, name: str, amount: int) -> int:
        if self._group is not None:
            with contextlib.suppress(RuntimeError):  # The store's host has exited.
                return self._store.add(f"{self._key}/{name}", amount)
        return 0
