"""Deferring a trainer's write of `model.json` until its first training step has succeeded.

ESPnet's trainers overwrite that file long before they train, and decoding needs the version that
matches the weights beside it. Until `commit`, `open`, `os.rename` and `os.replace` therefore
redirect it to a staging file in the temporary directory. Spawned ranks share the staging file
through the environment.
"""

import atexit
import builtins
import functools
import io
import json
import os
import sys
import tempfile
from pathlib import Path
from types import ModuleType
from typing import Any

from chainer_compat.legacy.importing.finder import call_after_import
from chainer_compat.legacy.patching import Method, wrap_method
from chainer_compat.legacy.trainer import STAGING_VARIABLE
from chainer_compat.training.output.atomic_write import (
    MODEL_CONFIG,
    find_trained_files,
    read_stored_bytes,
    write_atomically,
)


class DeferredConfig:
    """The pending write of one `model.json`.

    Args:
        is_inherited: Whether a parent process owns `staging_path`, and deletes it at exit.

    Attributes:
        is_active: Whether the write is still pending.
        has_trainer: Whether a Chainer Trainer decides when to commit. Otherwise the first
            optimizer step does.
    """

    def __init__(self, path: Path, staging_path: Path, is_inherited: bool) -> None:
        self.path, self.staging_path = path, staging_path
        self.has_trainer = False
        self.is_active = True
        self._pid = os.getpid()
        self._trained_files = self._stat_trained_files()
        # A new directory has nothing to protect, and a fork may call `stat` or `cp` on the file.
        self._is_new_directory = not (self._trained_files or os.path.lexists(path))
        self._is_redirecting = not self._is_new_directory
        self._original_open: Method = builtins.open
        builtins.open = io.open = self._open
        if not is_inherited:
            atexit.register(self._finish_at_exit)

    def _stat_trained_files(self) -> dict[Path, int]:
        return {path: path.lstat().st_mtime_ns for path in find_trained_files(self.path.parent)}

    def _open(self, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if self._is_redirecting and self._is_config_path(file):
            if not self.staging_path.exists() and set(mode) & set("wa+"):
                self.staging_path.touch(0o600)
                if "w" not in mode:
                    self.staging_path.write_bytes(read_stored_bytes(self.path) or b"")
            if self.staging_path.exists():
                file = self.staging_path
        return self._original_open(file, mode, *args, **kwargs)

    def stage_renamed_file(self, source: Any, destination: Any) -> bool:
        """If `destination` is the deferred file, move `source` to the staging file instead."""
        if not (self._is_redirecting and self._is_config_path(destination)):
            return False
        contents = Path(os.fsdecode(source)).read_bytes()
        self.staging_path.touch(0o600)
        self.staging_path.write_bytes(contents)
        os.unlink(source)
        return True

    def _is_config_path(self, file: Any) -> bool:
        if not isinstance(file, str | bytes | os.PathLike):
            return False
        directory, name = os.path.split(os.fsdecode(file))
        return name == MODEL_CONFIG and Path(directory).resolve() == self.path.parent

    def commit(self) -> None:
        """Replace `model.json` with the staged contents, and stop redirecting."""
        if self.is_active and (contents := read_stored_bytes(self.staging_path)) is not None:
            self._is_redirecting = False  # `write_atomically` renames a file to `path`.
            write_atomically(self.path, lambda temporary: temporary.write_bytes(contents))
        self.discard()

    def discard(self) -> None:
        """Delete the staged contents, and stop redirecting."""
        if self.is_active:
            self.is_active = self._is_redirecting = False
            self.staging_path.unlink(missing_ok=True)
            os.environ.pop(STAGING_VARIABLE, None)
            if builtins.open == self._open:
                builtins.open = io.open = self._original_open

    def _finish_at_exit(self) -> None:
        if not self.is_active or os.getpid() != self._pid:
            return
        has_changed = self._stat_trained_files() != self._trained_files
        has_failed = hasattr(sys, "last_exc")
        # A loop that updates weights without an optimizer has saved a model.
        if has_changed and not (has_failed or self.has_trainer):
            self.commit()
        elif self._is_new_directory and has_failed and not has_changed:
            self.path.unlink(missing_ok=True)
        self.discard()


_pending_config: DeferredConfig | None = None


def defer_config(output_directory: Path) -> None:
    """Start to defer `model.json` in `output_directory`, a resolved path."""
    if get_deferred_config(output_directory) is None:
        staging_path = Path(tempfile.gettempdir(), f"chainer-compat-{os.urandom(16).hex()}.json")
        _start_deferring(output_directory / MODEL_CONFIG, staging_path, is_inherited=False)


def inherit_deferred_config() -> None:
    """In a spawned rank, redirect to the parent process's staging file."""
    if _pending_config is None:
        path, staging_path = json.loads(os.environ[STAGING_VARIABLE])
        _start_deferring(Path(path), Path(staging_path), is_inherited=True)


def get_deferred_config(directory: Path) -> DeferredConfig | None:
    """Return the pending write of `model.json` in `directory`, if there is one."""
    config = _pending_config
    return config if config and config.is_active and config.path.parent == directory else None


def _start_deferring(path: Path, staging_path: Path, is_inherited: bool) -> None:
    global _pending_config
    if _pending_config:
        _pending_config.discard()
    else:
        os.rename, os.replace = _defer_rename(os.rename), _defer_rename(os.replace)
        call_after_import("torch", _watch_torch_optimizers)
        call_after_import("chainer", _watch_chainer_optimizers)
    _pending_config = DeferredConfig(path, staging_path, is_inherited)
    os.environ[STAGING_VARIABLE] = json.dumps([str(path), str(staging_path)])


def _defer_rename(rename: Method) -> Method:
    @functools.wraps(rename)
    def rename_or_stage(src: Any, dst: Any, **kwargs: Any) -> None:
        if kwargs or not (_pending_config and _pending_config.stage_renamed_file(src, dst)):
            rename(src, dst, **kwargs)

    return rename_or_stage


def _watch_torch_optimizers(torch: ModuleType) -> None:
    from torch.optim.optimizer import register_optimizer_step_post_hook

    register_optimizer_step_post_hook(_commit_after_step)


def _watch_chainer_optimizers(chainer: ModuleType) -> None:
    def update_and_commit(update: Method, /, *args: Any, **kwargs: Any) -> Any:
        result = update(*args, **kwargs)
        _commit_after_step()
        return result

    wrap_method(chainer.optimizer.GradientMethod, "update", update_and_commit)


def _commit_after_step(*_: object) -> None:
    if _pending_config and _pending_config.is_active and not _pending_config.has_trainer:
        _pending_config.commit()
