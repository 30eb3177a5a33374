"""The request for one batch, and its result."""

from typing import Any, NamedTuple


class FetchTask(NamedTuple):
    seed_key: tuple[int, ...]  # Seeds the batch's augmentation.
    indices: Any  # For an IterableDataset: a `RestartRequest` or None.


class RestartRequest(NamedTuple):
    """Restarts an IterableDataset. `epoch` is for `set_epoch` on a worker's copy."""

    epoch: int | None


class FetchResult(NamedTuple):
    batch: Any = None
    error: Exception | None = None
    is_exhausted: bool = False  # The IterableDataset has no more items.

    def get_batch(self) -> Any:
        """Return `batch`, or raise `error`."""
        if isinstance(self.error, StopIteration):
            # Raised unchanged, it would silently end a `for` loop early.
            raise RuntimeError("loading a batch raised StopIteration") from self.error
        if self.error is not None:
            raise self.error
        return self.batch
