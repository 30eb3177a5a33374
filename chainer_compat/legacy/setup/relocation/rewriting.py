"""Rewriting an experiment's files and links, each atomically and after a backup."""

import contextlib
import functools
import itertools
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from chainer_compat.legacy.setup.relocation.targets import TargetResolver
from chainer_compat.legacy.setup.relocation.text_files import BinaryFileError, Edit, get_scanner
from chainer_compat.legacy.setup.relocation.tree import (
    BACKUP_PREFIX,
    TEMPORARY_PREFIX,
    Progress,
    TreeEntry,
    iter_entries,
)
from chainer_compat.legacy.setup.relocation.values import list_file_names
from chainer_compat.training.auto_resume.moves import Move, record_move
from chainer_compat.training.output.atomic_write import write_atomically

_MAX_DEAD_GROUPS = 20
_COPY_BYTES = 2**20
# Kaldi's recipes link to these directories of scripts.
_SCRIPT_DIRECTORIES = ("steps", "utils", "local", "sid", "diarization", "rnnlm", "kaldi")


@dataclass
class FileReport:
    """What was found in the file or link at `path`.

    Attributes:
        rewritten_count: The number of paths that were rewritten, or would be in a dry run.
        live_count: The number of paths that were kept because their old location still exists.
        dead_count: The number of dead paths that have no new target.
        dead_groups: By missing ancestor, the first such path and their number. The size is bounded.
        outside_target: The target of a link that leads outside, to files that may contain paths.
        is_binary: Whether the file was skipped because it contains a NUL byte.
        error: Why the file was left unchanged, if it could not be read or written.
    """

    path: str
    rewritten_count: int = 0
    live_count: int = 0
    dead_count: int = 0
    dead_groups: dict[str, tuple[str, int]] = field(default_factory=dict)
    outside_target: str | None = None
    is_binary: bool = False
    error: str | None = None


class Relocator:
    """Applies `move` to the dead paths under `directory`, which is a real absolute path.

    Attributes:
        backup_directory: Where the originals are. It is created before the first change.
    """

    def __init__(
        self, directory: str, move: Move | None, is_dry_run: bool, progress: Progress
    ) -> None:
        self._directory, self._move, self._is_dry_run = directory, move, is_dry_run
        self._progress, self._resolver = progress, TargetResolver(directory, move)
        self.backup_directory: Path | None = None

    def iter_reports(self, last_path: str | None = None) -> Iterator[FileReport]:
        """Rewrite each file, and yield its report.

        `last_path` is rewritten last, so that the move can still be inferred from it after a kill.
        """
        self._progress.start_pass("Checking" if self._is_dry_run else "Rewriting")
        last_entry = None
        for entry in iter_entries(self._directory):
            if entry.path == last_path:
                last_entry = entry
            elif not os.path.basename(entry.path).startswith(TEMPORARY_PREFIX):
                yield self._relocate_entry(entry)
            elif not self._is_dry_run:  # A killed run has left it.
                with contextlib.suppress(OSError):
                    os.unlink(entry.path)
        if last_entry:
            yield self._relocate_entry(last_entry)

    def _relocate_entry(self, entry: TreeEntry) -> FileReport:
        self._progress.file_count += 1
        report = FileReport(entry.path)
        try:
            if entry.error:
                raise entry.error
            (self._relocate_link if entry.is_link else self._relocate_file)(entry, report)
        except BinaryFileError:
            return FileReport(entry.path, is_binary=True)
        except (OSError, ValueError) as error:
            return FileReport(entry.path, error=getattr(error, "strerror", None) or str(error))
        return report

    def _map_path(self, report: FileReport, base: str, path: str) -> str:
        """Return the replacement of `path`, and count it in `report`."""
        self._progress.path_count += 1
        names = list_file_names(path)
        for name in names:
            resolved = self._resolver.resolve(name, base)
            if not resolved or (name != path and self._resolver.is_directory(resolved[1])):
                continue
            if resolved[0] != name:
                report.rewritten_count += 1
            elif self._resolver.has_copy(name):
                report.live_count += 1
            return resolved[0] + path[len(name) :]
        report.dead_count += 1
        name = next((n for n in names if "/" not in path[len(n) :]), path)
        ancestor = self._resolver.find_missing_ancestor(name, base)
        if ancestor in report.dead_groups or len(report.dead_groups) < _MAX_DEAD_GROUPS:
            example, count = report.dead_groups.get(ancestor, (name, 0))
            report.dead_groups[ancestor] = example, count + 1
        return path

    def _relocate_link(self, entry: TreeEntry, report: FileReport) -> None:
        parent, name = os.path.split(entry.path)
        status, target = os.lstat(entry.path), os.readlink(entry.path)
        new_target = self._map_path(report, parent, target)
        if new_target != target and not self._is_dry_run:
            self._replace_file(entry.path, status, functools.partial(os.symlink, new_target))
        if resolved := self._resolver.resolve(target, parent):
            location = os.path.realpath(resolved[1])
            is_data = os.path.isdir(location) and name not in _SCRIPT_DIRECTORIES
            if (is_data or get_scanner(name)) and not Path(location).is_relative_to(
                self._directory
            ):
                report.outside_target = location

    def _relocate_file(self, entry: TreeEntry, report: FileReport) -> None:
        scan = get_scanner(os.path.basename(entry.path))
        assert scan
        with open(entry.path, "rb") as file:
            status = os.fstat(file.fileno())
            edits = scan(file, functools.partial(self._map_path, report, entry.recipe))
            for edit in edits:
                if not self._is_dry_run:  # This consumes the remaining edits.
                    all_edits = itertools.chain([edit], edits)
                    write = functools.partial(_write_edited_copy, entry.path, all_edits)
                    self._replace_file(entry.path, status, write)

    def _replace_file(
        self, path: str, status: os.stat_result, write: Callable[[str], None]
    ) -> None:
        """Replace `path`, whose metadata was `status`, by the file or link that `write` creates."""
        temporary = f"{os.path.dirname(path)}/{TEMPORARY_PREFIX}{os.urandom(8).hex()}"
        try:
            write(temporary)
            for owner in (-1, status.st_uid):  # Only root can set the owner.
                with contextlib.suppress(OSError):
                    os.chown(temporary, owner, status.st_gid, follow_symlinks=False)
            shutil.copystat(path, temporary, follow_symlinks=False)
            if not os.path.islink(temporary):
                os.utime(temporary)  # rsync and caches compare only the size and this time.
            self._back_up_file(path)
            current = os.lstat(path)
            if not os.path.samestat(current, status) or current.st_mtime_ns != status.st_mtime_ns:
                raise ValueError("another process changed it while it was being read")
            os.replace(temporary, path)
        finally:
            with contextlib.suppress(OSError):
                os.unlink(temporary)

    def _back_up_file(self, path: str) -> None:
        assert self._move
        numbers = itertools.count(1)
        while self.backup_directory is None:
            record_move(Path(self._directory), self._move)
            with contextlib.suppress(FileExistsError):
                (directory := Path(self._directory, f"{BACKUP_PREFIX}{next(numbers)}")).mkdir()
                self.backup_directory = directory
        backup = self.backup_directory / os.path.relpath(path, self._directory)
        backup.parent.mkdir(parents=True, exist_ok=True)
        try:
            os.link(path, backup, follow_symlinks=False)
        except OSError:  # Not every file system has hard links.
            write_atomically(backup, functools.partial(shutil.copy2, path, follow_symlinks=False))


def _write_edited_copy(path: str, edits: Iterable[Edit], destination: str) -> None:
    opener = functools.partial(os.open, mode=0o600)
    with open(path, "rb") as source, open(destination, "xb", opener=opener) as output:
        position = 0
        for start, end, replacement in edits:
            for offset in range(position, start, _COPY_BYTES):
                output.write(source.read(min(start - offset, _COPY_BYTES)))
            output.write(replacement)
            position = source.seek(end)
        shutil.copyfileobj(source, output)
        output.flush()
        os.fsync(output)
