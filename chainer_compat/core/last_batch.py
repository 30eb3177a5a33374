"""The batch that the main thread is processing, so that a message can name its utterances.

Recording stores a dataset and indices. Entries are looked up only when a message needs them.
"""

import contextlib
import enum
import operator
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, MutableSequence, Sequence
from typing import Any, NamedTuple

from chainer_compat.core.dataset_digest import DatasetContents
from chainer_compat.core.utterances import Utterance


class BatchKind(enum.Enum):
    """What a `BatchReference`'s indices select."""

    ITEMS = enum.auto()  # Items of a dataset.
    NONEMPTY_ITEMS = enum.auto()  # The same, but the next item replaces one whose texts are empty.
    SENTENCES = enum.auto()  # Lines of a language model's text.
    LOADED = enum.auto()  # A batch that `LoadInputsAndTargets` was called with.


class BatchReference(NamedTuple):
    """One index or several `indices` into the result of `get_dataset`."""

    get_dataset: Callable[[], Any]
    indices: Any
    kind: BatchKind = BatchKind.ITEMS

    def list_indices(self) -> list[int]:
        """Return the indices, or [] if they are not integers."""
        for candidates in ([self.indices], self.indices):
            with contextlib.suppress(TypeError):
                return list(map(operator.index, candidates))
        return []

    def read_utterances(self) -> list[Utterance]:
        """Return the batch's `(id, entry)` pairs, or [] if the dataset does not expose them."""
        if self.kind is BatchKind.SENTENCES or (dataset := self.get_dataset()) is None:
            return []
        indices = self.list_indices()
        for source in _iter_sources(dataset):
            with contextlib.suppress(LookupError, TypeError):
                if pairs := [pair for index in indices for pair in self._read_item(source, index)]:
                    return pairs
        return []

    def _read_item(self, dataset: Any, index: int) -> list[Utterance]:
        contents = DatasetContents(dataset)
        pairs = contents.get_utterances(index)
        for offset in range(1, len(dataset) if self.kind is BatchKind.NONEMPTY_ITEMS else 0):
            if not (pairs and all(_has_empty_text(entry) for _, entry in pairs)):
                break
            pairs = contents.get_utterances((index + offset) % len(dataset))
        return pairs


def _iter_sources(dataset: Any) -> Iterator[Any]:
    """Yield `dataset`. A fork's own class may keep its batches in an attribute, so yield that."""
    yield dataset
    attributes = getattr(dataset, "__dict__", {}).values()
    lists = [value for value in attributes if isinstance(value, Sequence)]
    with contextlib.suppress(TypeError):
        if len(lists := [value for value in lists if len(value) == len(dataset)]) == 1:
            yield lists[0]


def _has_empty_text(entry: Any) -> bool:
    return any(not item["tokenid"].split() for item in entry["output"] if "tokenid" in item)


_last_batch: BatchReference | None = None
_history: MutableSequence[BatchReference] | None = None


def is_main_thread() -> bool:
    """Return False in a thread that may be prefetching, whose batch is not the model's yet."""
    return threading.current_thread() is threading.main_thread()


def record_batch(dataset: Any, indices: Any, kind: BatchKind = BatchKind.ITEMS) -> None:
    """Record that a loader has delivered the items of `dataset` at `indices`."""
    global _last_batch
    if not is_main_thread():
        return
    is_weak = type(dataset).__weakrefoffset__ != 0  # A list has no weak references.
    _last_batch = BatchReference(
        weakref.ref(dataset) if is_weak else lambda: dataset, indices, kind
    )
    if _history is not None:
        _history.append(_last_batch)


def record_loaded_batch(batch: Iterable[Any]) -> None:
    """Record that the `(id, entry)` pairs of `batch` are being read, for an unknown loader."""
    record_batch([batch], 0, BatchKind.LOADED)


def clear_last_batch() -> None:
    global _last_batch
    if is_main_thread():
        _last_batch = None


def get_last_batch() -> BatchReference | None:
    return _last_batch


def swap_history(
    history: MutableSequence[BatchReference] | None,
) -> MutableSequence[BatchReference] | None:
    """Append each later batch to `history`, unless it is None. Return the previous history."""
    global _history
    previous, _history = _history, history
    return previous
