"""Inferring where an experiment was, from the paths whose files are now inside it."""

import contextlib
import functools
import os
import shlex
from pathlib import Path
from typing import NamedTuple

from chainer_compat.legacy.setup.relocation.text_files import get_scanner
from chainer_compat.legacy.setup.relocation.tree import (
    CACHE_SIZE,
    Progress,
    TreeEntry,
    find_recipe,
    iter_entries,
    list_ancestors,
)
from chainer_compat.legacy.setup.relocation.values import PathMapper, list_file_names
from chainer_compat.training.auto_resume.moves import Move, read_moves

_MAX_CANDIDATES = 6


class Evidence(NamedTuple):
    """The file or link `source` contains `path`, whose file `move` leads to."""

    move: Move
    source: str
    path: str


def visit_paths(entry: TreeEntry, visit: PathMapper) -> None:
    """Call `visit` with each path in `entry`. The rewriting pass reports an unreadable entry."""
    with contextlib.suppress(OSError, ValueError):
        if entry.is_link:
            visit(os.readlink(entry.path))
        elif not entry.error and (scan := get_scanner(os.path.basename(entry.path))):
            with open(entry.path, "rb") as file:
                for _ in scan(file, visit):
                    pass


class MoveFinder:
    """Collects the moves that lead from the paths it is shown to files under `directory`.

    Attributes:
        dead_evidence: By move, the first path that does not exist and that the move explains.
        live_evidence: The first path that exists both at its old location and under `directory`.
    """

    def __init__(self, directory: str) -> None:
        self._prefix = os.path.join(min(directory, find_recipe(directory), key=len), "")
        self.dead_evidence: dict[Move, Evidence] = {}
        self.live_evidence: Evidence | None = None
        self._find_moves = functools.lru_cache(CACHE_SIZE)(self._find_moves_uncached)
        self._match_directory = functools.lru_cache(CACHE_SIZE)(_match_directory)

    def add_path(self, path: str, entry: TreeEntry) -> None:
        if not path.startswith("/"):
            return
        for name in list_file_names(path):
            exists, moves = self._find_moves(name, entry.recipe, name == path)
            if exists and moves and not self.live_evidence:
                self.live_evidence = Evidence(moves[0], entry.path, name)
            for move in () if exists else moves:
                if move not in self.dead_evidence and len(self.dead_evidence) < _MAX_CANDIDATES:
                    self.dead_evidence[move] = Evidence(move, entry.path, name)
            if exists or moves:
                return

    def _find_moves_uncached(
        self, name: str, recipe: str, may_be_directory: bool
    ) -> tuple[bool, list[Move]]:
        """Return whether `name` exists, and a move for each other file that may be its copy."""
        exists = (os.path.exists if may_be_directory else os.path.isfile)(name)
        if exists and name.startswith(self._prefix):
            return True, []
        parent, base_name = os.path.split(os.path.normpath(name))
        moves: dict[str, Move] = {}
        is_inside = False
        for move, new_parent in self._match_directory(parent, recipe):
            target = f"{new_parent}/{base_name}"
            # An outside file competes only if more of its path matches, and then it comes first.
            if (exists or is_inside) and not target.startswith(self._prefix):
                continue
            # A name such as `data` or `conf` is too common to identify a directory.
            is_specific = may_be_directory and new_parent != recipe
            if os.path.isfile(target) or (is_specific and os.path.isdir(target)):
                is_inside |= target.startswith(self._prefix)
                moves.setdefault(os.path.realpath(target), move)
        if exists and moves:
            moves.pop(os.path.realpath(name), None)
        return exists, [*moves.values()] if is_inside else []


def _match_directory(directory: str, recipe: str) -> list[tuple[Move, str]]:
    """Return each move to `recipe` or an ancestor that gives `directory` an existing location.

    Each move is paired with that location. The move with the shortest `old` comes first.
    """
    matches: dict[str, Move] = {}
    for old in reversed(list_ancestors(directory)):
        for new in list_ancestors(recipe):
            if os.path.isdir(location := new + directory[len(old) :]):
                matches.setdefault(location, Move(old, new))
    return [(move, location) for location, move in matches.items()]


def _contradicts_record(move: Move, directory: str) -> bool:
    """Return whether `directory` is recorded to have come to its location by another move.

    The dead paths that remain then belong to another recipe, which has the same file names.
    """
    recorded = read_moves(Path(directory))
    return move not in recorded and any(
        Path(directory).is_relative_to(new) and not Path(move.old).is_relative_to(new)
        for _, new in recorded
    )


def infer_move(directory: str, progress: Progress) -> Evidence | None:
    """Return the evidence for the move of `directory`, or None if no path suggests one.

    Raises:
        ValueError: The dead paths suggest more than one move, or another than the recorded one.
    """
    finder = MoveFinder(directory)

    def add_path(entry: TreeEntry, path: str) -> str:
        progress.path_count += 1
        finder.add_path(path, entry)
        return path

    progress.start_pass("Looking for the old location")
    for entry in iter_entries(directory):
        progress.file_count += 1
        visit_paths(entry, functools.partial(add_path, entry))
    candidates = sorted(finder.dead_evidence.values())
    if len(candidates) > 1 or (candidates and _contradicts_record(candidates[0].move, directory)):
        choices = "; or ".join(
            f"{shlex.join(['--from', move.old, '--to', move.new])} (for {path} in "
            f"{os.path.relpath(source, directory)})"
            for move, source, path in candidates
        )
        cause = "several fit" if candidates[1:] else "another has already been applied"
        raise ValueError(
            f"the move is ambiguous: {cause}, and a path may belong to another recipe with the "
            f"same file names. Nothing was changed. Repeat with the move that happened: {choices}"
        )
    return next(iter(candidates), finder.live_evidence)
