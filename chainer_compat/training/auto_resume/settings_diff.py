"""Comparing the settings of two runs."""

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from chainer_compat.training.auto_resume.moves import Move, is_moved_path
from chainer_compat.training.snapshot.schema import FileIdentity
from chainer_compat.training.state.file_identity import identify_file, is_same_file

# The files that each run's settings name, by path: the saved run's, then the current run's.
FilesPair = tuple[Mapping[str, FileIdentity], Mapping[str, FileIdentity]]

_LENGTH_KEYS = re.compile(r"((max|num|n)_)?(epochs?|iterations?|iters)|max_steps")
# Settings that do not affect the weights, or that are checked elsewhere.
_IGNORED_KEYS = re.compile(
    r"""
    resume | out | out_?dir | output_dir
    | (\w+_)?workers | (n|num)_iter_processes | loaderjob | keep_all_data_on_mem | dump_hdf5_path
    | gpu | device | master_(addr|port) | dist_url | init_method
    | verbose | quiet | debugmode | debugdir | (no_?)?plot | progress_?bar | test_label
    | logging | log_?(dir|file|level|name|interval|every|freq)\w* | (print|display)_\w+
    | tensorboard\w* | (use_)?wandb\w* | report_(interval\w*|cer|wer|bleu) | num_save_\w+
    | output_token_lists
    """,
    re.VERBOSE,
)
# Nesting in these sections does not count as depth. Elsewhere, `epochs` may be a schedule's.
_SECTION_KEYS = re.compile(r"train(er|ing)?|data_?loader")
# Settings whose files the program writes, or that are compared as data and not byte by byte.
_NON_INPUT_KEYS = re.compile(
    r"(.*_)?(out\w*|logs?|results?|save\w*|cache\w*|ckpt|checkpoint|json|label)(_.*)?"
)
_DATA_SUFFIXES = (".scp", ".ark", ".h5", ".hdf5", ".json", ".jsonl", ".csv")
_ABSENT: Any = object()


def identify_files(settings: Mapping[str, Any]) -> dict[str, FileIdentity]:
    """Identify the input files that `settings` name, at any depth."""
    files: dict[str, FileIdentity] = {}
    for key, value in settings.items():
        key = _normalize_key(key)
        if _IGNORED_KEYS.fullmatch(key) or _NON_INPUT_KEYS.fullmatch(key):
            continue
        if isinstance(value, dict):
            files |= identify_files(value)
        elif isinstance(value, list):
            for item in value:
                files |= identify_files({key: item})
        # In `value`, a job id has been replaced by the name of its variable.
        elif isinstance(value, str) and (identity := identify_file(os.path.expandvars(value))):
            files[value] = identity
    # Features and manifests have other bytes when dumped again. CMVN statistics are kept.
    return {p: f for p, f in files.items() if f.means or not p.endswith(_DATA_SUFFIXES)}


def _normalize_key(key: str) -> str:
    return key.lstrip("-").replace("-", "_")


def describe_differences(
    saved: Mapping[str, Any],
    current: Mapping[str, Any],
    epoch: float,
    files: FilesPair = ({}, {}),
    moves: Sequence[Move] = (),
) -> list[str]:
    """Describe each setting that has changed since a snapshot that had trained `epoch` epochs.

    A flag that only one side has is ignored, since the program has gained or lost it. Inside
    a value, such as a config's contents, every key counts. A path that is in `files` on both sides
    is compared by the file's contents. Any other path may differ by `moves`.
    """
    return [
        f"{name} names {new}, which has other contents"
        if old == new
        else f"{name} was {_format_value(old)} and is now {_format_value(new)}"
        for key in current
        if key in saved
        for name, old, new in _iter_changes(key, key, saved[key], current[key], epoch, files)
        if not _is_relocated(old, new, files, moves)
    ]


def _iter_changes(
    name: str, key: str, old: Any, new: Any, epoch: float, files: FilesPair, depth: int = 0
) -> Iterator[tuple[str, Any, Any]]:
    key = _normalize_key(key)
    if depth < 2 and _IGNORED_KEYS.fullmatch(key):
        return
    if depth < 2 and _LENGTH_KEYS.fullmatch(key) and not isinstance(new, dict | list):
        is_number = isinstance(new, int | float) and isinstance(old, int | float)
        if is_number and "epoch" in key and new < min(old, int(epoch)):
            yield name, old, new  # The run is already past the new limit.
        return
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        old, new = dict(enumerate(old, 1)), dict(enumerate(new, 1))
    if isinstance(old, dict) and isinstance(new, dict):
        depth += not _SECTION_KEYS.fullmatch(key)
        for child in {**new, **old}:
            values = old.get(child, _ABSENT), new.get(child, _ABSENT)
            yield from _iter_changes(f"{name}: {child}", str(child), *values, epoch, files, depth)
    elif isinstance(old, str) and isinstance(new, str) and old in files[0] and new in files[1]:
        if not is_same_file(files[0][old], files[1][new]):
            yield name, old, new
    elif old != new and repr(old) != repr(new) and not _is_same_path(old, new):  # NaN != NaN.
        yield name, old, new


def _is_relocated(old: Any, new: Any, files: FilesPair, moves: Sequence[Move]) -> bool:
    if not (isinstance(old, str) and isinstance(new, str)) or (old in files[0] and new in files[1]):
        return False
    # A Kaldi specifier such as `scp:` may precede the path.
    prefix = old.partition("/")[0]
    return new.startswith(prefix) and is_moved_path(old[len(prefix) :], new[len(prefix) :], moves)


def _is_same_path(old: Any, new: Any) -> bool:
    are_paths = all(isinstance(path, str) and os.path.exists(path) for path in (old, new))
    return are_paths and os.path.samefile(old, new)


def _format_value(value: Any) -> str:
    if value is _ABSENT or value is None:
        return "not set"
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 120 else f"{text[:117]}..."
