"""A cache for values that are read on demand, so that edits to them persist."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

_is_suspended = ContextVar("is_caching_suspended", default=False)


class ReadCache(dict[int, Any]):
    """The manifest entries or batches that user code has requested, and so may have edited."""

    def get_or_read(self, keys: Sequence[int], read: Callable[[list[int]], list[Any]]) -> list[Any]:
        """Return the values of `keys`, calling `read` once with the keys that are not cached."""
        if not self and _is_suspended.get():  # The usual case during training.
            return read(list(keys))
        missing = [key for key in dict.fromkeys(keys) if key not in self]
        values = dict(zip(missing, read(missing), strict=True)) if missing else {}
        # `setdefault` is atomic, so threads that read the same key get the same object.
        lookup = self.get if _is_suspended.get() else self.setdefault
        return [lookup(key, values.get(key)) for key in keys]


class suspend_caching:  # A class, because `contextlib.contextmanager` is several times slower.
    """Within this context, a `ReadCache` returns its cached values but stores no new ones."""

    def __enter__(self) -> None:
        self._token = _is_suspended.set(True)

    def __exit__(self, *exception: object) -> None:
        _is_suspended.reset(self._token)
