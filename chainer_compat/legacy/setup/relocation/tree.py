"""Traversing an experiment's directory, and reading the paths in its files and links."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from chainer_compat.legacy.setup.relocation.text_files import get_scanner
from chainer_compat.training.auto_resume.moves import MOVES_FILENAME

BACKUP_PREFIX = "before-relocate."
TEMPORARY_PREFIX = ".relocating-"
CACHE_SIZE = 2**14
# A Python environment has one of these entries.
_ENVIRONMENT_MARKERS = ("pyvenv.cfg", "conda-meta")


class TreeEntry(NamedTuple):
    """A link, a regular file, or a directory that could not be listed because of `error`.

    `recipe` is the working directory of the jobs that read `path`.
    """

    path: str
    recipe: str
    is_link: bool = False
    error: OSError | None = None


@dataclass
class Progress:
    """What a display shows. The counts cover the current pass over the files."""

    action: str = ""
    file_count: int = 0
    path_count: int = 0

    def start_pass(self, action: str) -> None:
        self.action, self.file_count, self.path_count = action, 0, 0


def list_ancestors(path: str) -> list[str]:
    """Return the absolute `path` and its ancestors other than the root, longest first."""
    parts = path.rstrip("/").split("/")
    return ["/".join(parts[:count]) for count in range(len(parts), 1, -1)]


def find_recipe(directory: str) -> str:
    """Return the nearest ancestor of `directory` with a path.sh, or else `directory`."""
    return next(filter(_is_recipe, list_ancestors(directory)), directory)


def _is_recipe(directory: str) -> bool:
    return os.path.exists(f"{directory}/path.sh") and os.path.exists(f"{directory}/run.sh")


def iter_entries(directory: str, recipe: str | None = None) -> Iterator[TreeEntry]:
    """Yield the links, temporary files and scannable files under `directory`, unsorted.

    No link is followed, and no listing is held in memory.
    """
    recipe = directory if _is_recipe(directory) else recipe or find_recipe(directory)
    try:
        with os.scandir(directory) as entries:
            for entry in entries:
                if entry.name in (".git", MOVES_FILENAME) or entry.name.startswith(BACKUP_PREFIX):
                    continue
                if entry.is_symlink():
                    yield TreeEntry(entry.path, recipe, is_link=True)
                elif entry.is_dir():
                    if not any(os.path.exists(f"{entry.path}/{n}") for n in _ENVIRONMENT_MARKERS):
                        yield from iter_entries(entry.path, recipe)
                elif entry.is_file() and (
                    get_scanner(entry.name) or entry.name.startswith(TEMPORARY_PREFIX)
                ):
                    yield TreeEntry(entry.path, recipe)
    except OSError as error:
        yield TreeEntry(directory, recipe, error=error)
