"""Digests of a dataset, and a sample of its feature values.

Snapshots store these values, so how they are computed must not change. Nothing here
calls a dataset's transform, runs a command or draws a random number.
"""

import hashlib
import re
import zlib
from array import array
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from chainer_compat.batching.batch_list import BatchList
from chainer_compat.core.dataset_digest import digest_distinct_ids
from chainer_compat.core.utterances import Utterance, parse_shape
from chainer_compat.corpus.sentences import Sentences
from chainer_compat.formats.errors import READ_ERRORS
from chainer_compat.formats.reader import BatchReader, FileCache
from chainer_compat.training.state import object_graph
from chainer_compat.training.state.object_graph import (
    MAX_DEPTH,
    compute_checksum,
    get_data_attributes,
    is_tensor,
)

_SAMPLED_UTTERANCES = 64
_SAMPLED_CELLS = 32
# Both are fractions of the features' standard deviation. Kaldi's dither moves single cells of a
# silent frame or an empty frequency band by far more, so only the closest quarter are compared.
_MOMENT_TOLERANCE = 0.05
_CELL_TOLERANCE = 0.2
_SAMPLED_ITEMS = 20_000
_MAX_ARRAY_BYTES = 2**26
_PATH = re.compile(r"(?<!\S)[^\s/]*/\S*")

# By utterance id and stream: the mean, the standard deviation, and then the sampled cells.
FeatureSample = dict[str, list[float]]


def fingerprint_utterances(utterances: Iterable[Utterance]) -> tuple[int, FeatureSample] | None:
    """Return a digest of all ids, shapes and tokens, and a feature sample; None if there are none.

    Paths, order and repeats affect neither result.
    """
    hashes = array("Q")
    sampled: dict[str, Any] = {}
    max_key = 2**32
    for uttid, entry in utterances:
        text = f"{uttid} {_format_entry(entry)}".encode(errors="surrogatepass")
        hashes.append(int.from_bytes(hashlib.blake2b(text, digest_size=8).digest()))
        # Keep the ids with the smallest hashes, which are the same for any batching.
        if _hash_id(uttid) <= max_key:
            sampled[uttid] = entry
            if len(sampled) > _SAMPLED_UTTERANCES:
                max_key = _hash_id(largest := max(sampled, key=_hash_id))
                del sampled[largest]
    return (_combine_distinct_hashes(hashes), _sample_features(sampled)) if hashes else None


def fingerprint_indexed_batches(batches: object) -> tuple[int, tuple[int, FeatureSample]] | None:
    """Return `compute_dataset_digest` and `fingerprint_utterances` from a manifest's index.

    Only the sampled entries are read. Return None unless `batches` is an unedited, nonempty
    `BatchList` whose manifest has entry hashes.
    """
    if not (isinstance(batches, BatchList) and batches and batches.is_unedited()):
        return None
    manifest = batches.manifest
    if (hashes := manifest.get_entry_hashes()) is None:
        return None
    rows = batches.list_uncached_rows()
    ids = manifest.get_ids(rows)
    digest = digest_distinct_ids(ids, lambda index: next(manifest.scan_items([rows[index]]))[1])
    keys = np.fromiter(map(zlib.crc32, map(str.encode, ids)), np.uint32)
    sampled_rows = [rows[i] for i in np.argsort(keys, kind="stable")[:_SAMPLED_UTTERANCES]]
    sample = _sample_features(dict(manifest.scan_items(sampled_rows)))
    return digest, (_combine_distinct_hashes(hashes[rows]), sample)


def _combine_distinct_hashes(hashes: ArrayLike) -> int:
    hashes = np.sort(hashes)  # `np.unique` is several times slower.
    return _combine_hashes(hashes[np.append(True, hashes[1:] != hashes[:-1])])


def _hash_id(uttid: str) -> int:
    return zlib.crc32(uttid.encode(errors="surrogatepass"))


def _combine_hashes(hashes: np.ndarray) -> int:
    return int.from_bytes(hashlib.sha256(hashes.astype("<u8").data).digest()[:7])


def _list_streams(entry: Any) -> list[dict[str, Any]]:
    try:
        return [each for each in (*entry.get("input", ()), *entry.get("output", ())) if each.get]
    except (AttributeError, TypeError):  # The entry is not in ESPnet's format.
        return []


def _format_entry(entry: Any) -> str:
    if not (streams := _list_streams(entry)):
        return ""
    text = f"{entry.get('lang')} {entry.get('category')}"
    for stream in streams:
        shape = stream.get("shape")
        if type(shape) is not list or (shape and type(shape[0]) is not int):
            shape = _normalize_shape(shape)
        tokens = stream.get("tokenid") or stream.get("token") or stream.get("text")
        text += f"\t{shape} {tokens}"
    return text


def _normalize_shape(shape: Any) -> list[int] | None:
    try:
        return list(parse_shape(shape))
    except ValueError:
        return None


def _sample_features(entries: Mapping[str, Any]) -> FeatureSample:
    reader, sample = BatchReader(FileCache(), allow_commands=False), {}
    for uttid in sorted(entries):
        for index, stream in enumerate(_list_streams(entries[uttid])):
            try:
                values = reader.read(stream.get("feat", ""), stream.get("filetype", "mat"))
            except READ_ERRORS:  # Text, a command, or an error that the loader will report.
                continue
            if values.size:
                sample[f"{uttid} {index}"] = _summarize_values(values)
    return sample


def _summarize_values(values: np.ndarray) -> list[float]:
    matrix = values.real.astype(np.float32).reshape(len(values), -1)
    matrix[~np.isfinite(matrix)] = 0
    # The bins are evenly spaced, and multiples of the golden ratio scatter the frames.
    steps = np.arange(_SAMPLED_CELLS) + 0.5
    rows = (steps * 0.6180339887 % 1 * matrix.shape[0]).astype(np.int64)
    columns = (steps / _SAMPLED_CELLS * matrix.shape[1]).astype(np.int64)
    summary = [matrix.mean(dtype=np.float64), matrix.std(dtype=np.float64), *matrix[rows, columns]]
    return [float(f"{value:.6g}") for value in summary]


def find_changed_features(saved: FeatureSample, current: FeatureSample) -> str | None:
    """Return the id of an utterance whose values differ by more than compression or dither."""
    keys = sorted(saved.keys() & current.keys())
    changed = []
    for stream in sorted({key.rpartition(" ")[2] for key in keys}):
        stream_keys = [key for key in keys if key.endswith(f" {stream}")]
        old, new = (np.array([sample[key] for key in stream_keys]) for sample in (saved, current))
        # A silent utterance has no deviation but the dither's, so the median is the lower bound.
        scale = np.maximum(old[:, 1], max(np.median(old[:, 1]), 1e-12))
        errors = abs(old - new) / scale[:, None]
        is_changed = errors[:, :2].max(axis=1) > _MOMENT_TOLERANCE
        is_changed |= np.quantile(errors[:, 2:], 0.25, axis=1) > _CELL_TOLERANCE
        changed += [key for key, flag in zip(stream_keys, is_changed, strict=True) if flag]
    # One outlier in a full sample is tolerated.
    return changed[0].rpartition(" ")[0] if len(changed) > len(keys) // 50 else None


def sample_values(dataset: object) -> list[Any]:
    """Return evenly spaced values of `dataset`, or its numeric attributes if it generates items."""
    if values := list(_iter_sampled_values(dataset, _SAMPLED_ITEMS, 0)):
        return values
    references = object_graph.iter_references(dataset)
    return [f"{name}={value}" for name, value, _ in references if isinstance(value, int | float)]


def _iter_sampled_values(value: Any, max_count: int, depth: int) -> Iterator[Any]:
    if isinstance(value, np.ndarray) and value.dtype == object and value.ndim:
        value = list(value)  # A language model's sentences are a list until they are cached.
    if isinstance(value, np.ndarray) or (is_tensor(value) and not value.is_sparse):
        if value.ndim:
            value = value[:: max(len(value) // max_count, value.nbytes // _MAX_ARRAY_BYTES) + 1]
        yield value.tolist() if getattr(value.dtype, "hasobject", False) else value
    elif isinstance(value, str | bytes | int | float | np.generic):
        yield value
    elif depth < MAX_DEPTH:
        if isinstance(value, dict):
            value = list(value.items())
        elif not isinstance(value, list | tuple | range | Sentences):
            # A numeric attribute may be a rank or a process id.
            value = [a for a in get_data_attributes(value, depth) if not isinstance(a, int | float)]
        sample = value[:: len(value) // max_count + 1]
        for item in sample:
            yield from _iter_sampled_values(item, max(max_count // len(sample), 256), depth + 1)


def digest_values(dataset: object) -> int:
    """Return a digest of every array, number and text in a dataset without utterance ids.

    The order of its items and any word that may be a path do not affect the result.
    """
    if isinstance(dataset, Sentences):
        return _combine_hashes(np.sort(dataset.compute_checksums()))
    return _combine_hashes(np.sort(np.fromiter(_iter_checksums(dataset, 0), np.uint32)))


def _iter_checksums(value: Any, depth: int) -> Iterator[int]:
    if isinstance(value, np.memmap) and value.ndim:  # It may be far larger than the memory.
        value = value[:: value.nbytes // _MAX_ARRAY_BYTES + 1]
    is_object_array = isinstance(value, np.ndarray) and value.dtype == object and value.ndim > 0
    if is_object_array or isinstance(value, list | tuple | range | dict):
        for item in value.items() if isinstance(value, dict) else value:
            yield _checksum_item(item, depth + 1)
    elif isinstance(value, np.ndarray) and value.dtype.kind in "SU":
        yield from _iter_checksums(value.reshape(-1).tolist(), depth)
    elif isinstance(value, np.ndarray) or (is_tensor(value) and not value.is_sparse):
        yield compute_checksum(value)
    else:  # A scalar attribute yields nothing: it may be a rank, a process id or a host name.
        for attribute in get_data_attributes(value, depth):
            yield from _iter_checksums(attribute, depth + 1)


def _checksum_item(item: Any, depth: int) -> int:
    """Return the checksum of one item, such as a sentence, in which order matters."""
    if type(item) is np.ndarray and item.dtype.kind in "iuf":
        return zlib.crc32(item.tobytes())
    if isinstance(item, str):
        return compute_checksum(_PATH.sub("/", item) if "/" in item else item)
    if isinstance(item, bytes | int | float | np.generic):
        return compute_checksum(item)
    if depth >= MAX_DEPTH:
        return 0
    if type(item) in (list, tuple) and set(map(type, item)) <= {int, float}:
        return compute_checksum(repr(item))
    checksums = list(_iter_checksums(item, depth))
    return zlib.crc32(
        array("Q", checksums if isinstance(item, list | tuple) else sorted(checksums))
    )
