"""The utterance ids of a dataset and their digest, obtained without reading any features.

Dataset types are recognized by their attributes, so a fork's classes match and torch is not needed.
Snapshots store these digests: how they are computed must never change.
"""

import hashlib
import heapq
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from inspect import getattr_static
from itertools import chain
from typing import Any

from chainer_compat.core.read_cache import suspend_caching

# A sample, for speed. `training/state/dataset_fingerprints.py` covers every transcript.
_SAMPLED_TRANSCRIPTS = 64


class DatasetContents:
    """A dataset's items as they are before its transform: in a recipe, lists of `(id, entry)`."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset = unwrap_transforms(dataset)
        self._is_lazy = _has_attributes(dataset, "iter_utterance_ids")  # A `BatchList`.
        self._is_batch_list = self._is_lazy or isinstance(dataset, list | tuple)
        self._indices: Sequence[int] | None = None
        self._children: list[DatasetContents] = []
        if _has_attributes(dataset, "dataset", "indices"):
            self._indices, self._children = dataset.indices, [DatasetContents(dataset.dataset)]
        elif _has_attributes(dataset, "datasets", "cumulative_sizes"):
            self._children = [DatasetContents(child) for child in dataset.datasets]

    def get_utterances(self, index: int) -> list[Any]:
        """Return the `(id, entry)` pairs of item `index`, or [] if the dataset exposes none."""
        if self._indices is not None:
            return self._children[0].get_utterances(self._indices[index])
        if self._children:
            starts = [0, *self._dataset.cumulative_sizes]
            child_index = bisect_right(starts, index) - 1
            return self._children[child_index].get_utterances(index - starts[child_index])
        with suspend_caching():
            return _extract_utterances(self._dataset[index]) if self._is_batch_list else []

    def iter_utterances(self) -> Iterator[Any]:
        """Yield the `(id, entry)` pairs of all items, without caching them."""
        dataset = self._dataset
        if self._indices is not None:
            return chain.from_iterable(map(self.get_utterances, range(len(self._indices))))
        if self._children:
            return chain.from_iterable(child.iter_utterances() for child in self._children)
        if _has_attributes(dataset, "scan_utterances"):
            return dataset.scan_utterances()
        if isinstance(dataset, Mapping):
            items = getattr(dataset, "scan_items", dataset.items)()  # A Manifest's `items` caches.
            return ((uttid, entry) for uttid, entry in items if isinstance(uttid, str))
        return chain.from_iterable(map(_extract_utterances, dataset if self._is_batch_list else ()))

    def list_ids(self) -> list[Sequence[str]]:
        """Return each item's utterance ids."""
        dataset = self._dataset
        if self._indices is not None:
            all_ids = self._children[0].list_ids()
            return [all_ids[index] for index in self._indices] if all_ids else []
        if self._children:
            return [ids for child in self._children for ids in child.list_ids()]
        if self._is_lazy:
            return list(dataset.iter_utterance_ids())
        if _has_attributes(dataset, "data_ids"):  # A DynamicItemDataset, also SpeechBrain's.
            return [(str(uttid),) for uttid in dataset.data_ids]
        if self._is_batch_list:
            return [tuple([uttid for uttid, _ in _extract_utterances(item)]) for item in dataset]
        return [()] * len(dataset) if isinstance(dataset, Sized) else []

    def compute_ordered_digest(self) -> int:
        """Return a digest that also depends on which item contains which utterance."""
        ids = self.list_ids()
        names = ["\t".join(each) for each in ids] if any(ids) else []
        if self._indices is not None and not names:
            names = [str(int(index)) for index in self._indices]
        sampled_ids = heapq.nsmallest(_SAMPLED_TRANSCRIPTS, set(chain.from_iterable(ids)))
        return _compute_digest(names, self._find_entries(ids, sampled_ids))

    def compute_digest(self) -> int | None:
        ids = self.list_ids()
        distinct = sorted(set(chain.from_iterable(ids)))
        entries = self._find_entries(ids, distinct[:_SAMPLED_TRANSCRIPTS])
        return _compute_digest(distinct, entries) if distinct else None

    def _find_entries(self, ids: list[Sequence[str]], sampled_ids: list[str]) -> list[Any]:
        """Return the entries of `sampled_ids`, given the result `ids` of `list_ids`."""
        is_disjoint = set(sampled_ids).isdisjoint
        indices = (index for index, each in enumerate(ids) if not is_disjoint(each))
        entries = dict(chain.from_iterable(map(self.get_utterances, indices)))
        return [entries.get(uttid) for uttid in sampled_ids]


def compute_dataset_digest(dataset: object) -> int | None:
    """Return a digest that is equal for two datasets with the same utterances.

    It depends on every utterance id and on the dictionary, but not on feature paths, order,
    batching or repeats. It is below 2**56, or None for a dataset without utterance ids.

    Args:
        dataset: A list of batches or a manifest; or a TransformDataset (also ESPnet's or
            Chainer's), Subset or ConcatDataset over a list of batches.

    Example:
        >>> a, b = ("a", {}), ("b", {})
        >>> compute_dataset_digest([[a, b]]) == compute_dataset_digest([[b], [a]])
        True
    """
    if isinstance(dataset, Mapping) and dataset and all(isinstance(key, str) for key in dataset):
        ids = sorted(dataset)
        with suspend_caching():
            return _compute_digest(ids, [dataset[uttid] for uttid in ids[:_SAMPLED_TRANSCRIPTS]])
    return DatasetContents(dataset).compute_digest()


def digest_distinct_ids(ids: list[str], read_entry: Callable[[int], Any]) -> int:
    """Return `compute_dataset_digest` of the utterances `ids`; `read_entry` takes an index."""
    sampled = heapq.nsmallest(_SAMPLED_TRANSCRIPTS, range(len(ids)), key=ids.__getitem__)
    return _compute_digest(sorted(ids), map(read_entry, sampled))


def _has_attributes(dataset: object, *names: str) -> bool:
    # Unlike `hasattr`, this runs no property, and ignores a `__getattr__` that delegates.
    return all(getattr_static(dataset, name, ...) is not ... for name in names)


def unwrap_transforms(dataset: Any) -> Any:
    """Return the data that `dataset` transforms, or `dataset` if it is no `TransformDataset`."""
    if _has_attributes(dataset, "data", "transform"):  # This package's or ESPnet's.
        return unwrap_transforms(dataset.data)
    if _has_attributes(dataset, "_dataset", "_transform"):  # Chainer's has no public accessor.
        return unwrap_transforms(dataset._dataset)
    return dataset


def _extract_utterances(item: object) -> list[Any]:
    """An item is a batch of `(id, entry)` pairs, or one such pair."""
    pairs: list[Any] = item if isinstance(item, list) else [item]
    return [p for p in pairs if type(p) in (tuple, list) and len(p) == 2 and isinstance(p[0], str)]


def _compute_digest(names: Iterable[str], entries: Iterable[object]) -> int:
    text = "\n".join(chain(names, map(_format_transcript, entries)))
    return int.from_bytes(hashlib.sha256(text.encode(errors="surrogatepass")).digest()[:7])


def _format_transcript(entry: object) -> str:
    outputs = entry.get("output") if isinstance(entry, Mapping) else None
    if not isinstance(outputs, list):
        return ""
    return "\t".join(str(each.get("tokenid", "")) for each in outputs if isinstance(each, Mapping))
