"""The index of a manifest: ids, offsets, checksums and shapes in flat arrays."""

import functools
import hashlib
import zlib
from array import array
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import ArrayLike


class ShapeArrays(NamedTuple):
    """All shapes of one side: stream count per entry, rank per stream, and the dimensions."""

    counts: np.ndarray
    ranks: np.ndarray
    dims: np.ndarray


@dataclass(frozen=True)
class ManifestIndex:
    """Row `i` has the id `ids[id_bounds[i]:id_bounds[i + 1]]`, and JSON at offset `starts[i]`."""

    ids: str
    id_bounds: np.ndarray
    starts: np.ndarray
    sizes: np.ndarray
    checksums: np.ndarray
    # Keyed by side. Shapes and categories are valid only if every entry is a `RegularEntry`;
    # otherwise `shapes` is empty.
    shapes: dict[str, ShapeArrays]
    category_names: list[Any]
    category_codes: np.ndarray
    # Each row's term of the dataset's digest, if every entry was parsed as a `StrictEntry`.
    entry_hashes: np.ndarray | None = None


_Dimension = Annotated[int, msgspec.Meta(ge=0, lt=2**62)]


class _Stream(msgspec.Struct, gc=False):
    shape: tuple[_Dimension, ...] = ()


class RegularEntry(msgspec.Struct, gc=False):
    """The fields that batching reads, with the types that ESPnet's scripts give them."""

    input: tuple[_Stream, ...] = ()
    output: tuple[_Stream, ...] = ()
    category: str | int | None = None


class _StrictStream(msgspec.Struct, gc=False):
    shape: tuple[_Dimension, ...]
    tokenid: str | None = None
    token: str | None = None
    text: str | None = None


class StrictEntry(msgspec.Struct, gc=False):
    """The fields of `RegularEntry`, and the others that a dataset's digest covers."""

    input: tuple[_StrictStream, ...] = ()
    output: tuple[_StrictStream, ...] = ()
    category: str | int | None = None
    lang: str | None = None


class _Transcript(msgspec.Struct, gc=False):
    shape: tuple[_Dimension, ...]
    tokenid: Annotated[str, msgspec.Meta(min_length=1)]


class TranscribedEntry(StrictEntry, gc=False):
    """The usual `StrictEntry`. Its outputs have ids, so their other texts need not be decoded."""

    output: tuple[_Transcript, ...] = ()  # type: ignore[assignment]


class IndexBuilder:
    """Builds a `ManifestIndex` block by block, so that few Python objects are alive at once."""

    def __init__(self) -> None:
        self._ids: list[str] = []
        # Unsigned arrays convert Python integers faster than signed arrays do.
        self._id_sizes, self._starts, self._sizes, self._checksums = (array("Q") for _ in range(4))
        self._shapes = {side: (array("Q"), array("Q"), array("Q")) for side in ("input", "output")}
        self._category_names: dict[Any, int] = {}
        self._category_codes = array("Q")
        self._entry_hashes = bytearray()

    def add_offsets(self, ids: Collection[str], starts: np.ndarray, texts: list[Any]) -> None:
        """Record each entry's id, its offset in the store, and the size and CRC of its JSON."""
        self._ids.append("".join(ids))
        self._id_sizes.fromlist(list(map(len, ids)))
        self._starts.frombytes(starts.astype(np.uint64).tobytes())
        self._sizes.fromlist(list(map(len, texts)))
        self._checksums.fromlist(list(map(zlib.crc32, texts)))

    def add_shapes(self, entries: Collection[RegularEntry | StrictEntry]) -> np.ndarray:
        """Record the shapes and categories of `entries`, and return each entry's stream count."""
        names = self._category_names
        self._category_codes.fromlist([names.setdefault(e.category, len(names)) for e in entries])
        inputs = self._add_side("input", [entry.input for entry in entries])
        outputs = self._add_side("output", [entry.output for entry in entries])
        return np.add(inputs, outputs).astype(np.int64)

    def add_hashes(self, entries: Mapping[str, StrictEntry]) -> None:
        """Record the hash of each entry that `fingerprint_utterances` would compute."""
        hashes, hash_text = self._entry_hashes, hashlib.blake2b
        for uttid, entry in entries.items():
            streams = entry.input + entry.output
            text = f"{uttid} {entry.lang} {entry.category}" if streams else f"{uttid} "
            for stream in streams:
                tokens = stream.tokenid or stream.token or stream.text
                text += f"\t{_format_shape(stream.shape)} {tokens}"
            hashes += hash_text(text.encode(), digest_size=8).digest()

    def build(self) -> ManifestIndex:
        hashes = np.frombuffer(self._entry_hashes, ">u8").astype(np.uint64)
        # Categories and shapes are recorded only for regular entries.
        sides = self._shapes.items() if len(self._category_codes) == len(self._starts) else ()
        return ManifestIndex(
            ids="".join(self._ids),
            id_bounds=_to_smallest_dtype(np.insert(np.cumsum(self._id_sizes), 0, 0)),
            starts=_to_smallest_dtype(self._starts),
            sizes=_to_smallest_dtype(self._sizes),
            checksums=_to_smallest_dtype(self._checksums),
            shapes={side: ShapeArrays(*map(_to_smallest_dtype, parts)) for side, parts in sides},
            category_names=list(self._category_names),
            category_codes=_to_smallest_dtype(self._category_codes),
            entry_hashes=hashes if len(hashes) == len(self._starts) else None,
        )

    def _add_side(self, side: str, entries: list[tuple[Any, ...]]) -> array:
        ranks: list[int] = []
        dims: list[int] = []
        for streams in entries:
            for stream in streams:
                dims += stream.shape
                ranks.append(len(stream.shape))
        counts = array("Q", list(map(len, entries)))
        all_counts, all_ranks, all_dims = self._shapes[side]
        all_counts.extend(counts)
        all_ranks.fromlist(ranks)
        all_dims.fromlist(dims)
        return counts


@functools.lru_cache(maxsize=1 << 13)
def _format_shape(shape: tuple[int, ...]) -> str:
    return str(list(shape))


def _to_smallest_dtype(numbers: ArrayLike) -> np.ndarray:
    numbers = np.asarray(numbers)
    return numbers.astype(np.min_scalar_type(numbers.max(initial=0)))
