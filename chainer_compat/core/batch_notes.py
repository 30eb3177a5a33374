"""Describing a batch by its utterance ids and shapes, for a log message or an exception's note."""

import contextlib
from collections.abc import Mapping
from typing import Any

from chainer_compat.core.last_batch import BatchKind, BatchReference
from chainer_compat.core.utterances import Utterance, parse_shape

_MAX_NOTE_ROWS = 12
_MARKER = " failed on a batch of "


def add_batch_note(error: BaseException, subject: str, batch: BatchReference | None) -> None:
    """Add the note that `subject` failed on `batch`, unless `error` already names a batch."""
    # A failure here must not replace `error`.
    with contextlib.suppress(Exception):
        if batch and not has_batch_note(error) and (text := describe_batch(batch, _MAX_NOTE_ROWS)):
            error.add_note(f"{subject} failed on {text}")


def has_batch_note(error: BaseException) -> bool:
    return any(_MARKER in str(note) for note in getattr(error, "__notes__", ()))


def describe_batch(batch: BatchReference, max_row_count: int) -> str:
    """Return a heading and a line for each row of `batch`, longest first; "" if none is known.

    Of more than `max_row_count` rows, the longest and the shortest are shown.
    """
    if batch.kind is BatchKind.SENTENCES:
        noun, sentences = "sentence", batch.get_dataset()
        lengths = {index + 1: len(sentences[index]) for index in batch.list_indices()}
        rows = [(n, f"line {line}: {_format_count(n, 'token')}") for line, n in lengths.items()]
    elif utterances := batch.read_utterances():
        noun, rows = "utterance", list(map(_describe_utterance, utterances))
    else:
        noun, rows = "dataset item", [(0, f"index {index}") for index in batch.list_indices()]
    lines = [line for _, line in sorted(rows, key=lambda row: -row[0])]
    if (omitted_count := len(lines) - max_row_count) > 1:
        start = max_row_count * 2 // 3
        lines[start : start + omitted_count] = [f"... {omitted_count:,} more ..."]
    return "\n  ".join([f"a batch of {_format_count(len(rows), noun)}:", *lines]) if rows else ""


def _describe_utterance(utterance: Utterance) -> tuple[int, str]:
    """Return the length of the first input or output, and the id with every declared shape."""
    uttid, entry = utterance
    sides = [entry.get(side) for side in ("input", "output")] if isinstance(entry, Mapping) else []
    items = [i for side in sides if isinstance(side, list) for i in side if isinstance(i, Mapping)]
    shapes = [_parse_shape(item.get("shape")) for item in items]
    texts = [f"{item.get('name')} {s or '[?]'}" for item, s in zip(items, shapes, strict=True)]
    length = shapes[0][0] if shapes and shapes[0] else 0
    return length, f"{uttid}: {', '.join(texts)}" if texts else uttid


def _parse_shape(shape: Any) -> list[int]:
    try:
        return list(parse_shape(shape))
    except ValueError:
        return []


def _format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
