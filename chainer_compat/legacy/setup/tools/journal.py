"""The changes that `setup --tools` and `--kaldi` make in a checkout, and their reversal."""

import contextlib
import os
import stat
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Self

import msgspec

from chainer_compat.legacy.setup.pth_file import write_atomically

# ESPnet's .gitignore covers tools/kaldi*.
_JOURNAL_FILE = "tools/kaldi.chainer-compat.json"
_BACKUP_SUFFIX = ".before-chainer-compat"


class _Changes(msgspec.Struct):
    """Paths are relative to the checkout, so a copied or moved checkout can be reverted too."""

    links: dict[str, str] = {}  # Path to target.
    directories: set[str] = set()
    renamed_links: set[str] = set()
    executables: set[str] = set()


class Journal:
    """Changes a checkout without overwriting anything or writing outside it.

    Each change is recorded before it is made, so an interrupted run can be repeated or reverted.
    """

    def __init__(self, checkout: Path, changes: _Changes) -> None:
        self.checkout = checkout
        self._changes = changes

    @classmethod
    def load(cls, checkout: Path) -> Self:
        """Return the journal of `checkout`, which is empty if there is none."""
        file = checkout / _JOURNAL_FILE
        try:
            return cls(checkout, msgspec.json.decode(file.read_bytes(), type=_Changes))
        except (FileNotFoundError, NotADirectoryError):
            return cls(checkout, _Changes())
        except msgspec.DecodeError as error:
            raise ValueError(f"cannot read {file}: {error}") from None

    def contains(self, path: Path) -> bool:
        """Return whether `path` lies in the checkout once symbolic links are resolved."""
        roots = self.checkout, self.checkout / "tools"  # tools/ may be a link to another disk.
        return any(path.resolve().is_relative_to(root.resolve()) for root in roots)

    def has_created(self, directory: Path) -> bool:
        """Return whether `directory` was created through this journal."""
        return self._to_key(directory) in self._changes.directories

    def create_links(self, targets: Mapping[Path, Path]) -> None:
        """Link each path in `targets` to its value, unless it exists or is outside the checkout."""
        links = {
            path: target
            for path, target in targets.items()
            if not os.path.lexists(path) and self.contains(path)
        }
        parents = {parent for path in links for parent in path.parents if not parent.exists()}
        self._changes.directories |= set(map(self._to_key, parents))
        self._changes.links |= {self._to_key(path): str(target) for path, target in links.items()}
        if links:
            self._save()
        for path, target in links.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.symlink_to(target)

    def get_links(self) -> list[Path]:
        """Return the recorded links that still have their recorded target."""
        targets = {self.checkout / key: target for key, target in self._changes.links.items()}
        return [
            path
            for path, target in targets.items()
            if path.is_symlink() and os.readlink(path) == target and self.contains(path.parent)
        ]

    def remove_links(self, links: Iterable[Path]) -> None:
        """Remove `links`, which come from `get_links`, and the recorded directories now empty."""
        for path in links:
            path.unlink()
        for directory in self._to_paths(self._changes.directories):
            with contextlib.suppress(OSError):  # The directory is not empty, or is missing.
                directory.rmdir()

    def rename_link(self, link: Path) -> Path:
        """Give the symbolic link `link` a backup name, and return its new path."""
        backup = link.with_name(link.name + _BACKUP_SUFFIX)
        if os.path.lexists(backup):
            raise FileExistsError(f"cannot rename the dangling link {link}: {backup} exists")
        self._changes.renamed_links.add(self._to_key(link))
        self._save()
        return link.rename(backup)

    def make_executable(self, scripts: Iterable[Path]) -> list[Path]:
        """Let readers execute each of the user's `scripts` that nobody can; return those."""
        changed = [
            script
            for script in scripts
            if not script.is_symlink() and self.contains(script)
            if not script.stat().st_mode & 0o111 and script.stat().st_uid == os.geteuid()
        ]
        if changed:
            self._changes.executables |= set(map(self._to_key, changed))
            self._save()
        for script in changed:
            mode = stat.S_IMODE(script.stat().st_mode)
            script.chmod(mode | (mode & 0o444) >> 2)
        return changed

    def revert(self) -> bool:
        """Reverse the changes that the user has not altered; return whether any were recorded."""
        if not (file := self.checkout / _JOURNAL_FILE).exists():
            return False
        self.remove_links(self.get_links())
        for link in self._to_paths(self._changes.renamed_links):
            backup = link.with_name(link.name + _BACKUP_SUFFIX)
            if backup.is_symlink() and not os.path.lexists(link):
                backup.rename(link)
        for script in self._to_paths(self._changes.executables):
            if script.is_file() and not script.is_symlink():
                script.chmod(stat.S_IMODE(script.stat().st_mode) & ~0o111)
        file.unlink()
        self.remove_links([])  # tools/ itself may be a recorded directory.
        return True

    def _to_key(self, path: Path) -> str:
        return str(path.relative_to(self.checkout))

    def _to_paths(self, keys: Iterable[str]) -> list[Path]:
        """Return the paths of `keys` that lie in the checkout, children before their parents."""
        paths = [self.checkout / key for key in sorted(keys, reverse=True)]
        return [path for path in paths if self.contains(path.parent)]

    def _save(self) -> None:
        file = self.checkout / _JOURNAL_FILE
        if not file.parent.exists():
            self._changes.directories.add(self._to_key(file.parent))
            file.parent.mkdir()
        write_atomically(file, os.fsdecode(msgspec.json.encode(self._changes, order="sorted")))
