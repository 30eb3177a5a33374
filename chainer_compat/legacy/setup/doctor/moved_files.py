"""Detecting a recipe that has been moved, from the first paths in each of its files."""

import contextlib
import itertools
import os
import shlex
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path

from chainer_compat.legacy.setup.doctor.problem import Problem
from chainer_compat.legacy.setup.relocation.inference import MoveFinder, visit_paths
from chainer_compat.legacy.setup.relocation.tree import TreeEntry, iter_entries
from chainer_compat.legacy.setup.relocation.values import list_file_names

_SAMPLED_PATHS = 4
_MAX_FILES = 20_000


class _SampleComplete(Exception):
    pass


def find_moved_files(recipe: Path) -> Iterator[Problem]:
    """Report the dead paths under `recipe`, and under its `dump` if that is a link to elsewhere."""
    directory, dump = recipe.resolve(), Path(os.path.realpath(recipe / "dump"))
    for root in [directory] if dump.is_relative_to(directory) else [directory, dump]:
        if problem := _find_dead_path(str(root)):
            yield problem


def _find_dead_path(directory: str) -> Problem | None:
    finder, problem = MoveFinder(directory), None
    command = f"chainer-compat relocate {shlex.quote(directory)}"
    for entry in itertools.islice(iter_entries(directory), _MAX_FILES):
        for path in _sample_paths(entry):
            finder.add_path(path, entry)
            if evidence := next(iter(finder.dead_evidence.values()), None):
                location = evidence.move.apply(evidence.path)
                return Problem(f"{entry.path} names {evidence.path}, now at {location}", command)
            # Training needs neither the recordings nor the features that were dumped from them.
            is_manifest = fnmatchcase(os.path.basename(entry.path), "data*.json")
            if (
                is_manifest
                and path[0] == "/"
                and not any(map(os.path.exists, list_file_names(path)))
            ):
                fix = f"restore that file, or if it was moved: {command} --from OLD --to NEW"
                problem = Problem(f"{entry.path} names {path}, which does not exist", fix)
    return problem


def _sample_paths(entry: TreeEntry) -> list[str]:
    paths: list[str] = []

    def add_path(path: str) -> str:
        paths.append(path)
        if len(paths) == _SAMPLED_PATHS:
            raise _SampleComplete
        return path

    with contextlib.suppress(_SampleComplete):
        visit_paths(entry, add_path)
    return paths
