"""Prefetching only the reading of files, when a fork's code or a cache assembles the batch."""

import functools
from collections.abc import Container, Sequence
from typing import Any

import numpy as np

from chainer_compat.core.prefetch import PrefetchJob, prefetch_lookup
from chainer_compat.corpus.columns import Batch
from chainer_compat.formats.file_versions import (
    FileVersions,
    are_files_unchanged,
    record_file_versions,
)
from chainer_compat.formats.reader import BatchReader, FileCache

type FeatureKey = tuple[str, str]  # A manifest's `feat` and `filetype`.
type Features = dict[FeatureKey, tuple[np.ndarray, FileVersions]]


class PrefetchedFeatures:
    """Prefetches the `sides` of `batch` except `cached_keys`. `reader` reads everything else."""

    def __init__(
        self, batch: Batch, sides: Sequence[str], cached_keys: Container[Any], reader: BatchReader
    ) -> None:
        self._batch, self._sides, self._cached_keys = batch, sides, cached_keys
        self._reader = reader
        self._features: Features = {}

    def read(self, feat: str, filetype: str) -> np.ndarray:
        """Return a new array with the current contents of `feat`."""
        if look_up := prefetch_lookup.get():
            job = PrefetchJob(_read_features, _create_read_function, self._list_keys)
            self._features = look_up(job, self._batch) or {}
        if self._features and type(feat) is type(filetype) is str:
            # A fork's code runs between two reads, and may write the file.
            prefetched = self._features.pop((feat, filetype), None)
            if prefetched and are_files_unchanged(prefetched[1]):
                return prefetched[0]
        return self._reader.read(feat, filetype)

    def _list_keys(self, batch: Any) -> list[FeatureKey]:
        """Return the uncached features of `batch`, skipping all that is not plain JSON data."""
        pairs = [pair for pair in _get_plain_list(batch) if type(pair) is tuple and len(pair) == 2]
        keys = [
            (item["feat"], item.get("filetype", "mat"))
            for _, entry in pairs
            if type(entry) is dict
            for side in self._sides
            for item in _get_plain_list(entry.get(side))
            if type(item) is dict and "feat" in item and "tokenid" not in item
        ]
        return [key for key in keys if key not in self._cached_keys]


def _get_plain_list(value: Any) -> list[Any]:
    return value if type(value) is list else []


def _create_read_function() -> Any:
    return functools.partial(_read_features, FileCache())


def _read_features(file_cache: FileCache, keys: list[FeatureKey]) -> Features:
    features = {}
    for key in keys:
        reader = BatchReader(file_cache, allow_commands=False)
        with record_file_versions() as versions:
            features[key] = reader.read(*key), versions
        reader.release_files()
    return features
