"""The moves that `relocate` has applied, recorded so that a snapshot's settings still match."""

import contextlib
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from chainer_compat.training.output.atomic_write import write_atomically

MOVES_FILENAME = ".chainer-compat.moves.json"


class Move(NamedTuple):
    """What was in the directory `old` is now in `new`. Both are normalized absolute paths."""

    old: str
    new: str

    def apply(self, path: str) -> str | None:
        """Return the new location of `path`, or None if `path` is not under `old`."""
        prefix = self.old.rstrip("/")
        for spelling in (path, os.path.normpath(path)):
            if f"{spelling}/".startswith(f"{prefix}/"):
                return self.new.rstrip("/") + spelling[len(prefix) :] or "/"
        return None


def read_moves(directory: Path) -> list[Move]:
    """Return the moves recorded in `directory`, oldest first; none if the record is unreadable."""
    with contextlib.suppress(OSError, TypeError, ValueError):
        pairs = json.loads((directory / MOVES_FILENAME).read_bytes())
        return [Move(str(old), str(new)) for old, new in pairs]
    return []


def record_move(directory: Path, move: Move) -> None:
    """Append `move` to the record in `directory`, unless it is already the last entry."""
    if (moves := read_moves(directory))[-1:] != [move]:
        text = json.dumps([*moves, move], indent=2)
        write_atomically(directory / MOVES_FILENAME, lambda path: path.write_text(text))


def find_moves(*paths: Path) -> list[Move]:
    """Return the moves recorded in each of `paths` and in their ancestors."""
    directories = (d for path in map(Path.absolute, paths) for d in (path, *path.parents))
    return [move for directory in dict.fromkeys(directories) for move in read_moves(directory)]


def is_moved_path(old: str, new: str, moves: Sequence[Move]) -> bool:
    """Return whether `old` no longer exists, and `moves` lead from `old` to `new`."""
    locations = {old}
    for _ in range(2):  # The records of two directories are not in chronological order.
        for move in moves:
            locations |= {moved for path in locations if (moved := move.apply(path))}
    is_reached = os.path.abspath(new) in map(os.path.normpath, locations - {old})
    return is_reached and not os.path.exists(old)
