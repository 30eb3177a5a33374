"""Deciding whether a path is dead, and what replaces it."""

import contextlib
import functools
import os

from chainer_compat.legacy.setup.relocation.tree import CACHE_SIZE, list_ancestors
from chainer_compat.training.auto_resume.moves import Move

_MAX_LINK_DEPTH = 40


class TargetResolver:
    """Resolves paths as if the dangling links under `directory` had already been rewritten.

    The result therefore depends neither on the order of the files nor on `--dry-run`.
    """

    def __init__(self, directory: str, move: Move | None) -> None:
        self._prefix, self._move = os.path.join(directory, ""), move
        self.resolve = functools.lru_cache(CACHE_SIZE)(self._resolve)
        self.has_copy = functools.lru_cache(CACHE_SIZE)(self._has_copy)
        self.is_directory = functools.lru_cache(CACHE_SIZE)(os.path.isdir)
        self._find_existing_ancestor = functools.lru_cache(CACHE_SIZE)(_find_existing_ancestor)

    def _resolve(self, path: str, base: str, depth: int = 0) -> tuple[str, str] | None:
        """Return `path` or its replacement, and its present location; None if neither exists.

        A relative `path` starts at the directory `base`.
        """
        if location := self._locate(os.path.join(base, path), depth):
            return path, location
        for target in self._list_targets(path, base):
            if location := self._locate(target, depth):
                return target, location
        return None

    def _has_copy(self, path: str) -> bool:
        """Return whether the move leads from the existing `path` to another file."""
        target = self._move and self._move.apply(path)
        with contextlib.suppress(OSError):
            return bool(target and not os.path.samefile(path, target))
        return False

    def _list_targets(self, path: str, base: str) -> list[str]:
        if not (move := self._move):
            return []
        if os.path.isabs(path):
            return [target] if (target := move.apply(path)) else []
        # The move has broken a relative path only if it leads out of the moved directory.
        if not (old_base := Move(move.new, move.old).apply(base)):
            return []
        old_path, path = (os.path.normpath(os.path.join(b, path)) for b in (old_base, base))
        return [target] if (target := move.apply(old_path) or old_path) != path else []

    def _locate(self, path: str, depth: int) -> str | None:
        """Return a path that now leads to the file that `path` will lead to, if there is one."""
        if os.path.exists(path):
            return path
        link = path if os.path.islink(path) else self._find_existing_ancestor(os.path.dirname(path))
        if depth > _MAX_LINK_DEPTH or os.path.exists(link) or not os.path.islink(link):
            return None
        parent = os.path.realpath(os.path.dirname(link))
        if not f"{parent}/".startswith(self._prefix):
            return None
        resolved = self._resolve(os.readlink(link), parent, depth + 1)
        return resolved and self._locate(resolved[1] + path[len(link) :], depth + 1)

    def find_missing_ancestor(self, path: str, base: str) -> str:
        """Return the shortest missing prefix of the dead `path`, or of its new location."""
        path = (self._move and self._move.apply(path)) or os.path.join(base, path)
        ancestor = self._find_existing_ancestor(os.path.dirname(path))
        return f"{ancestor}/{path[len(ancestor) :].lstrip('/').partition('/')[0]}"


def _find_existing_ancestor(path: str) -> str:
    return next(filter(os.path.lexists, list_ancestors(path)), "")
