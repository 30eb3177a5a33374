"""A lazy sequence of a manifest's batches."""

import operator
from collections.abc import Callable, Iterable, Iterator, MutableSequence, Sequence
from typing import Any, Protocol, overload, runtime_checkable

import numpy as np

from chainer_compat.batching.plan import BatchPlan
from chainer_compat.core.read_cache import ReadCache, suspend_caching
from chainer_compat.core.utterances import Batch, Utterance


@runtime_checkable
class BatchableManifest(Protocol):
    """The methods of `chainer_compat.corpus.manifest.Manifest` that batching uses."""

    def __len__(self) -> int: ...
    def get_items(self, rows: Sequence[int]) -> Batch: ...
    def scan_items(self, rows: Sequence[int] | None = None) -> Iterator[Utterance]: ...
    def get_ids(self, rows: Iterable[int]) -> list[str]: ...
    def get_shapes(self, side: str) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None: ...
    def get_categories(self) -> list[Any] | None: ...
    def get_entry_hashes(self) -> np.ndarray | None: ...
    def is_unedited(self) -> bool: ...
    def encode_items(self, rows: Sequence[int]) -> Callable[[], Batch]: ...
    def has_cached_rows(self, rows: np.ndarray) -> bool: ...


class BatchList(MutableSequence[Batch]):
    """A sequence of batches, each of which is read on first access. It is edited as a list is."""

    def __init__(self, manifest: BatchableManifest, plan: BatchPlan) -> None:
        self.manifest, self.plan = manifest, plan
        # Keys of `_cache`. A batch of `plan` has its index as the key; an added one a negative key.
        self._indices: Sequence[int] = range(len(plan.bounds) - 1)
        self._cache = ReadCache()

    def __len__(self) -> int:
        return len(self._indices)

    @overload
    def __getitem__(self, index: int) -> Batch: ...
    @overload
    def __getitem__(self, index: slice) -> "BatchList": ...
    def __getitem__(self, index: int | slice) -> "Batch | BatchList":
        if isinstance(index, slice):
            view = BatchList(self.manifest, self.plan)
            # An edit to a batch shows in both sequences, because they share `_cache`.
            view._indices, view._cache = self._indices[index], self._cache
            return view
        return self._cache.get_or_read([self._indices[index]], self._read_batches)[0]

    def __setitem__(self, index: Any, value: Any) -> None:
        keys: Any = [*map(self._store, value)] if isinstance(index, slice) else self._store(value)
        self._get_mutable_indices()[index] = keys

    def __delitem__(self, index: int | slice) -> None:
        del self._get_mutable_indices()[index]

    def insert(self, index: int, value: Batch) -> None:
        self._get_mutable_indices().insert(index, self._store(value))

    def sort(self, **options: Any) -> None:
        self[:] = sorted(self, **options)

    def copy(self) -> "BatchList":
        return self[:]

    __copy__ = copy

    def __add__(self, other: Iterable[Batch]) -> list[Batch]:
        return [*self, *other]

    def __radd__(self, other: Iterable[Batch]) -> list[Batch]:
        return [*other, *self]

    def __mul__(self, count: int) -> list[Batch]:
        return list(self) * count

    __rmul__ = __mul__

    def is_unedited(self) -> bool:
        """Return True if it is certain that no batch and no entry has been edited."""
        return not self._cache and self.manifest.is_unedited()

    def get_immutable_key(self, index: int) -> int | None:
        """Return a key that determines batch `index`, or None if that may have been edited."""
        key = self._indices[index]
        is_cached = key in self._cache or self.manifest.has_cached_rows(self.plan.get_rows(key))
        return None if is_cached else key

    def encode_batch(self, index: int) -> Callable[[], Batch]:
        """Return a picklable function that decodes batch `index`, which must be uncached."""
        return self.manifest.encode_items(self.plan.get_rows(self._indices[index]).tolist())

    def list_uncached_rows(self) -> list[int]:
        """Return the manifest's rows, sorted and distinct, of the batches that are not cached."""
        is_selected = np.zeros(len(self.plan.sizes), bool)
        is_selected[[index for index in self._indices if index not in self._cache]] = True
        rows = self.plan.rows[np.repeat(is_selected, self.plan.sizes)]
        return np.flatnonzero(np.bincount(rows.astype(np.intp))).tolist()

    def iter_utterance_ids(self) -> Iterator[list[str]]:
        """Yield the ids of each batch, without reading any entry."""
        for index in self._indices:
            if index in self._cache:
                yield [uttid for uttid, _ in self._cache[index]]
            else:
                yield self.manifest.get_ids(self.plan.get_rows(index).tolist())

    def scan_utterances(self) -> Iterator[Utterance]:
        """Yield all batches' utterances in any order, without caching: an edit may be lost."""
        for index in self._indices:
            yield from self._cache.get(index, ())
        yield from self.manifest.scan_items(self.list_uncached_rows())

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, list | BatchList):
            return NotImplemented
        with suspend_caching():
            return len(self) == len(other) and all(map(operator.eq, self, other))

    def __repr__(self) -> str:
        return f"<{len(self)} batches of {self.manifest!r}>"

    def _get_mutable_indices(self) -> list[int]:
        if not isinstance(self._indices, list):
            self._indices = list(self._indices)
        return self._indices

    def _store(self, batch: Batch) -> int:
        """Cache `batch` under a new key, and return that key."""
        self._cache[key := -1 - len(self._cache)] = batch
        return key

    def _read_batches(self, indices: list[int]) -> list[Batch]:
        return [self.manifest.get_items(self.plan.get_rows(index).tolist()) for index in indices]
