"""Providing tools/kaldi, where every path.sh and each recipe's steps and utils expect Kaldi."""

import os
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

from chainer_compat.legacy.setup import path_sh
from chainer_compat.legacy.setup.commands import run_command
from chainer_compat.legacy.setup.pth_file import get_tools_directory
from chainer_compat.legacy.setup.tools.journal import Journal

_REPOSITORY_URL = "https://github.com/kaldi-asr/kaldi"
_COMMON_PATH = "tools/config/common_path.sh"
_REQUIRED_PATHS = (_COMMON_PATH, "egs/wsj/s5/utils")


def check_kaldi_directory(checkout: Path, directory: Path) -> None:
    """Raise an OSError unless `--kaldi directory` can be applied to `checkout`."""
    if missing := find_missing_path(directory):
        raise FileNotFoundError(f"--kaldi {directory} is not a Kaldi checkout: it has no {missing}")
    root = checkout / "tools" / "kaldi"
    is_users = not find_missing_path(root) and not Journal.load(checkout).has_created(root)
    if is_users and not _is_same_kaldi(root, directory):
        raise FileExistsError(
            f"{root} is another Kaldi than --kaldi {directory}; move it away, or omit --kaldi"
        )


def provide_kaldi(journal: Journal, directory: Path | None) -> Iterator[str]:
    """Make tools/kaldi link to the Kaldi in `directory`, and yield a message for each change.

    Without `directory`, a working tools/kaldi stays. Otherwise the source is the KALDI_ROOT that
    path.sh sets or, failing that, a shallow clone.
    """
    root = journal.checkout / "tools" / "kaldi"
    if not find_missing_path(root) and (directory is None or _is_same_kaldi(root, directory)):
        return
    source = directory or _find_kaldi_root(journal.checkout) or _clone_kaldi()
    journal.remove_links(link for link in journal.get_links() if link.is_relative_to(root))
    if root.is_symlink() and not root.exists():
        yield f"Renamed the dangling link {root} to {journal.rename_link(root).name}"
    # With one link for each entry, programs can be added without writing into `source`.
    entries = [path for path in source.iterdir() if path.name not in ("tools", ".git")]
    entries += (source / "tools").iterdir()
    journal.create_links({root / path.relative_to(source): path for path in entries})
    if missing := find_missing_path(root):
        raise FileExistsError(f"{root} exists but has no {missing}; move it away and repeat")
    yield f"Linked {root} to the Kaldi in {source}"


def remove_clone() -> Iterator[str]:
    """Remove the shallow clone unless the user has changed it, and yield a message."""
    clone = get_tools_directory() / "kaldi"
    shutil.rmtree(clone.with_suffix(".partial"), ignore_errors=True)
    if not clone.exists():
        return
    if _has_local_changes(clone):
        yield f"Kept {clone}, which has local changes"
    else:
        shutil.rmtree(clone)
        yield f"Removed {clone}"


def find_missing_path(directory: Path) -> str | None:
    """Return a path that a Kaldi checkout has and `directory` lacks, if any."""
    return next((name for name in _REQUIRED_PATHS if not os.path.exists(directory / name)), None)


def _is_same_kaldi(first: Path, second: Path) -> bool:
    return (first / _COMMON_PATH).samefile(second / _COMMON_PATH)


def _find_kaldi_root(checkout: Path) -> Path | None:
    """Return the working Kaldi that a lab's path.sh names instead of tools/kaldi, if any."""
    for recipe in path_sh.list_representative_recipes(checkout):
        root = path_sh.source_script(recipe / "path.sh", recipe).variables.get("KALDI_ROOT")
        if root and not find_missing_path(recipe / root):
            return (recipe / root).resolve()
    return None


def _clone_kaldi() -> Path:
    clone = get_tools_directory() / "kaldi"
    if not clone.exists():
        if not shutil.which("git"):
            raise OSError("cloning Kaldi requires git; install it, or pass --kaldi DIRECTORY")
        clone.parent.mkdir(parents=True, exist_ok=True)
        partial_clone = clone.with_suffix(".partial")
        shutil.rmtree(partial_clone, ignore_errors=True)  # An interrupted run may have left it.
        run_command(
            ["git", "clone", "--depth", "1", _REPOSITORY_URL, str(partial_clone)],
            "cloning Kaldi (--kaldi DIRECTORY uses a local copy instead)",
            {"GIT_TERMINAL_PROMPT": "0"},
        )
        partial_clone.rename(clone)
    return clone


def _has_local_changes(clone: Path) -> bool:
    """Return whether `clone` has edits, new files, commits or stashes, or git cannot tell."""
    for arguments in (
        ["status", "--porcelain", "--ignored", "--untracked-files=all"],
        ["log", "--oneline", "--all", "--not", "--remotes"],
    ):
        try:
            output = subprocess.check_output(["git", "-C", clone, *arguments])
        except (OSError, subprocess.CalledProcessError):
            return True
        if any(not line.endswith(b".pyc") for line in output.splitlines()):
            return True
    return False
