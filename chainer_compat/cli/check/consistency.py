"""Checks that entries are consistent enough to share a batch and to train one model."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from chainer_compat.corpus.columns import parse_declared_shape
from chainer_compat.formats.errors import EntryError

# `(side, item)` for each input and output of an entry.
Streams = list[tuple[str, dict[str, Any]]]

# If this fraction of vectors have one size, they are speaker embeddings; otherwise, sequences.
_MIN_EMBEDDING_FRACTION = 0.8


class _Attribute(NamedTuple):
    """A property whose value should be equal in all entries of a `group`."""

    cause: str
    subject: str
    group: Hashable
    min_fraction: float = 0


class ConsistencyChecker:
    """Finds the entries whose attributes differ from the majority of `entries`."""

    def __init__(self, entries: Iterable[Any]) -> None:
        counts: dict[_Attribute, Counter[str]] = defaultdict(Counter)
        for entry in entries:
            with contextlib.suppress(EntryError):
                for attribute, value in _iter_attributes(entry, list_streams(entry)):
                    counts[attribute][value] += 1
        self._majority = {}
        for attribute, values in counts.items():
            ((value, count),) = values.most_common(1)
            if count >= attribute.min_fraction * values.total():
                self._majority[attribute] = value

    def iter_errors(self, entry: Mapping[str, Any], streams: Streams) -> Iterator[tuple[str, str]]:
        """Yield `(cause, detail)` for each inconsistency of `entry`."""
        if not all("name" in item for _, item in streams):
            yield EntryError.cause, "an input or output has no name"
        elif _has_duplicate_name(streams):
            yield EntryError.cause, f"the entry uses a name twice: {_format_names(streams)}"
        else:
            for attribute, value in _iter_attributes(entry, streams):
                if (majority := self._majority.get(attribute, value)) != value:
                    detail = f"{attribute.subject} has {value}, but most have {majority}"
                    yield attribute.cause, detail


def list_streams(entry: Any) -> Streams:
    if not isinstance(entry, Mapping) or not (entry.get("input") or entry.get("output")):
        raise EntryError("the entry has neither input nor output")
    all_streams = []
    for side in ("input", "output"):
        streams = entry.get(side, [])
        if not isinstance(streams, list) or not all(isinstance(item, dict) for item in streams):
            raise EntryError(f"{side!r} is not a list of objects")
        all_streams += [(side, item) for item in streams]
    return all_streams


def _iter_attributes(entry: Any, streams: Streams) -> Iterator[tuple[_Attribute, str]]:
    category = repr(entry.get("category"))  # Categories share no batch, so names may differ.
    yield _Attribute(EntryError.cause, "the entry", category), _format_names(streams)
    for index, (side, item) in enumerate(streams):
        name = str(item.get("name"))
        try:
            shape = parse_declared_shape(item)
        except EntryError:
            continue  # `UtteranceChecker` reports the invalid shape.
        if not shape:
            continue
        if side == "output" and "tokenid" in item:
            size = f"a vocabulary of {shape[1]}" if shape[1:] else "no vocabulary size"
            yield _Attribute("vocabulary differs", name, None), size
        elif shape[0]:
            frame = shape[1:] or [1]
            # Channel counts may differ between categories, but one model needs one feature width.
            is_features = len(frame) == 1 and not str(item.get("filetype")).startswith("sound")
            group = side, None if is_features else category
            yield _Attribute("width differs", name, group), f"frames of shape {frame}"
            if index and frame == [1]:
                vectors = _Attribute("width differs", name, (side, "1-D"), _MIN_EMBEDDING_FRACTION)
                yield vectors, f"{shape[0]} values"


def _has_duplicate_name(streams: Streams) -> bool:
    """Ignore unread outputs: voice conversion repeats the source's speaker embedding as one."""
    inputs, outputs = ([i for side, i in streams if side == s] for s in ("input", "output"))
    loaded = [*inputs, *outputs[:1], *(item for item in outputs[1:] if "tokenid" in item)]
    return any(len({str(i["name"]) for i in group}) < len(group) for group in (outputs, loaded))


def _format_names(streams: Streams) -> str:
    return ", ".join(sorted(f"{side} {str(item.get('name'))!r}" for side, item in streams))
