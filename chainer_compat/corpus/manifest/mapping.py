"""`load_manifest`: a read-only mapping over the utterances of a data.json."""

import json
import os
import zlib
from collections.abc import Callable, ItemsView, Iterable, Iterator, Mapping, Sequence, ValuesView
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import msgspec
import numpy as np

from chainer_compat.core.read_cache import ReadCache, suspend_caching
from chainer_compat.core.utterances import Utterance
from chainer_compat.corpus.manifest.index import ManifestIndex, ShapeArrays
from chainer_compat.corpus.manifest.opening import Store, open_manifest
from chainer_compat.formats.key_index import KeyIndex

_decode_json = msgspec.json.Decoder().decode
# The number of entries that iteration reads in one call.
_CHUNK_SIZE = 16
# With more cached entries than this, batching reads all entries instead of looking for edits.
_MAX_COMPARED_ENTRIES = 1024


def load_manifest(path: str | os.PathLike[str]) -> "Manifest":
    """Return a mapping equal to `json.load(open(path, "rb"))["utts"]`.

    Only the ids, shapes and file offsets are loaded. An entry is read, and verified against its
    checksum, on first access. It is then cached, so edits to it persist. `make_batchset` and
    `ChainerDataLoader` do not add to the cache. To add or remove utterances, make a dict.

    Example:
        >>> utts = load_manifest("data.json")
        >>> short = {key: e for key, e in utts.items() if e["input"][0]["shape"][0] < 3000}

    Raises:
        ValueError: The file is not JSON with an object under "utts". The message gives the line.
    """
    name = os.fsdecode(path)
    return Manifest(name, *open_manifest(name))


class Manifest(Mapping[str, Any]):
    """Maps utterance ids to entries, in file order."""

    def __init__(self, name: str, store: Store, index: ManifestIndex) -> None:
        self._name, self._store, self._index = name, store, index
        self._cache = ReadCache()

    def __len__(self) -> int:
        return len(self._index.starts)

    def __iter__(self) -> Iterator[str]:
        ids = self._index.ids
        return (ids[start:end] for start, end in pairwise(self._index.id_bounds.data))

    def __contains__(self, uttid: object) -> bool:
        return self._find_row(uttid) is not None

    def __getitem__(self, uttid: str) -> Any:
        if (row := self._find_row(uttid)) is None:
            raise KeyError(uttid)
        return self.get_items([row])[0][1]

    def __repr__(self) -> str:
        return f"<manifest {self._name!r}, {len(self)} utterances>"

    def __reduce__(self) -> tuple[Any, ...]:
        # Omit `_rows_by_id`, because string hashes differ between processes.
        return Manifest, (self._name, self._store, self._index), {"_cache": self._cache}

    def items(self) -> ItemsView[str, Any]:
        return _ItemsView(self)

    def values(self) -> ValuesView[Any]:
        return _ValuesView(self)

    def get_items(self, rows: Sequence[int]) -> list[Utterance]:
        """Return `(id, entry)` for each index in `rows`, and cache the entries."""
        entries = self._cache.get_or_read(rows, self._read_entries)
        return list(zip(self.get_ids(rows), entries, strict=True))

    def scan_items(self, rows: Sequence[int] | None = None) -> Iterator[Utterance]:
        """Yield the items at `rows`, or all items, without caching them. Edits to them are lost."""
        for chunk in _split_rows(range(len(self)) if rows is None else rows):
            with suspend_caching():
                items = self.get_items(chunk)
            yield from items

    def encode_items(self, rows: Sequence[int]) -> Callable[[], list[Utterance]]:
        """Return a picklable function that decodes the items at `rows`, ignoring any edits."""
        index, read = self._index, self._store.get_read_function()
        texts = list(map(read, index.sizes[rows].tolist(), index.starts[rows].tolist()))
        return partial(_decode_items, self.get_ids(rows), texts, index.checksums[rows].tolist())

    def get_ids(self, rows: Iterable[int]) -> list[str]:
        """Return the id for each index in `rows`, without reading the entries."""
        ids, id_bounds = self._index.ids, self._index.id_bounds.data
        return [ids[id_bounds[row] : id_bounds[row + 1]] for row in rows]

    def get_shapes(self, side: str) -> ShapeArrays | None:
        """Return all shapes of `side`, or None if an entry is irregular or may have been edited."""
        return self._index.shapes.get(side) if self._has_valid_shapes() else None

    def get_categories(self) -> list[Any] | None:
        """Return each entry's "category", or None under the same conditions as `get_shapes`."""
        if not self._has_valid_shapes():
            return None
        return np.array(self._index.category_names, object)[self._index.category_codes].tolist()

    def get_entry_hashes(self) -> np.ndarray | None:
        """Return the index's `entry_hashes`, or None under the same conditions as `get_shapes`."""
        return self._index.entry_hashes if self._has_valid_shapes() else None

    def _has_valid_shapes(self) -> bool:
        return bool(self._index.shapes) and self.is_unedited()

    def has_cached_rows(self, rows: np.ndarray) -> bool:
        """Return whether an entry at one of `rows` has been requested, and so may be edited."""
        return bool(self._cache) and not self._cache.keys().isdisjoint(rows.tolist())

    def is_unedited(self) -> bool:
        """Return True if it is certain that no entry has been edited."""
        if len(self._cache) > _MAX_COMPARED_ENTRIES:
            return False
        # Compare by `repr`, because `==` can raise for an array that an edit has inserted.
        cached = dict(self._cache)
        return repr(list(cached.values())) == repr(self._read_entries(list(cached)))

    def _read_entries(self, rows: list[int]) -> list[Any]:
        index, read = self._index, self._store.get_read_function()
        starts, sizes, checksums = index.starts.data, index.sizes.data, index.checksums.data
        entries = []
        for row in rows:
            text = read(sizes[row], starts[row])
            if zlib.crc32(text) != checksums[row]:
                raise ValueError(
                    f"{self._name} has changed since it was loaded: utterance "
                    f"{self._get_id(row)!r} fails its checksum. Load the file again, or train "
                    "from a copy"
                )
            try:
                entries.append(_decode_json(text))
            except (msgspec.DecodeError, ValueError, RecursionError):
                entries.append(self._decode_leniently(self._get_id(row), text))
        return entries

    def _decode_leniently(self, uttid: str, text: bytes) -> Any:
        """Decode what `json` accepts and msgspec rejects: NaN, 1e999 and lone surrogates."""
        try:
            return json.loads(text)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{self._name}: cannot read utterance {uttid!r}: {error}") from None

    def _get_id(self, row: int) -> str:
        return self.get_ids([row])[0]

    @cached_property
    def _rows_by_id(self) -> KeyIndex:
        """Built on first use, because batching never looks up an id."""
        return KeyIndex((uttid, (row,)) for row, uttid in enumerate(self))

    def _find_row(self, uttid: object) -> int | None:
        found = self._rows_by_id.get(uttid)
        return found[0] if found and self._get_id(found[0]) == uttid else None


def _decode_items(ids: list[str], texts: list[bytes], checksums: list[int]) -> list[Utterance]:
    if list(map(zlib.crc32, texts)) != checksums:
        raise ValueError("an entry of the manifest fails its checksum")
    return list(zip(ids, map(_decode_json, texts), strict=True))


def _split_rows(rows: Sequence[int]) -> Iterator[Sequence[int]]:
    return (rows[start : start + _CHUNK_SIZE] for start in range(0, len(rows), _CHUNK_SIZE))


class _ItemsView(ItemsView[str, Any]):
    """Iterates by row. The inherited `__iter__` would look up every id."""

    _mapping: Manifest

    def __iter__(self) -> Iterator[Utterance]:
        for rows in _split_rows(range(len(self))):
            yield from self._mapping.get_items(rows)


class _ValuesView(ValuesView[Any]):
    _mapping: Manifest

    def __iter__(self) -> Iterator[Any]:
        return (entry for _, entry in self._mapping.items())
