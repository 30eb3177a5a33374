"""The text report of `check`, in which the errors of one file share a line."""

import os
from collections.abc import Iterator, Mapping, Sequence

from chainer_compat.cli.check.errors import ErrorRecord
from chainer_compat.formats.errors import MissingFileError, UnreadableFileError, suggest_relocation

_MAX_UNGROUPED_RECORDS = 3
# A corpus can have a file for each utterance.
_MAX_INACCESSIBLE_FILES = 5


def format_records(records: Sequence[ErrorRecord]) -> Iterator[str]:
    """Yield the lines for `records`, which have the same cause."""
    groups: dict[str | int, list[ErrorRecord]] = {}
    for index, record in enumerate(records):
        groups.setdefault(record.group or index, []).append(record)
    is_inaccessible = records[0].cause in (MissingFileError.cause, UnreadableFileError.cause)
    shown_count = _MAX_INACCESSIBLE_FILES if is_inaccessible else len(groups)
    shown_count += len(groups) == shown_count + 1
    for group in list(groups.values())[:shown_count]:
        if len(group) > _MAX_UNGROUPED_RECORDS:
            count = len({record.utterance for record in group})
            yield f"{group[0].utterance} and {count - 1:,} more: {_format_detail(group[0])}"
        else:
            yield from (f"{record.utterance}: {_format_detail(record)}" for record in group)
    if paths := [str(path) for path in list(groups)[shown_count:]]:
        directory = os.path.commonpath([os.path.dirname(os.path.abspath(path)) for path in paths])
        yield f"... and {len(paths):,} more files under {directory}; --json lists them all"


def find_relocation_hint(groups: Mapping[str, Sequence[ErrorRecord]]) -> str:
    """Return the suggestion to run `relocate`, or "" if no absolute path is missing."""
    paths = dict.fromkeys(record.group for record in groups.get(MissingFileError.cause, ()))
    hints = (suggest_relocation(path) for path in paths if path)
    return next((f"{hint[0].upper()}{hint[1:]}." for hint in hints if hint), "")


def _format_detail(record: ErrorRecord) -> str:
    # The report ends with this hint.
    hint = suggest_relocation(record.group) if record.group else ""
    return record.detail.removesuffix(f"; {hint}")
