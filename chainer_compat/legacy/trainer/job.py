"""Protecting a trainer's output directory and log before its Trainer exists.

Every script that imports espnet or configargparse loads this module, so what only a trainer needs
is imported in the functions.
"""

import argparse
import atexit
import functools
import os
import sys
import tempfile
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from chainer_compat.legacy.importing.recipe_detection import is_recipe
from chainer_compat.legacy.patching import Method, replace_names, wrap_method
from chainer_compat.legacy.trainer import STAGING_VARIABLE

if TYPE_CHECKING:
    from chainer_compat.training.output.directory_lock import DirectoryLock

# Tells spawned ranks which directory their parent process has locked.
_LOCKED_VARIABLE = "CHAINER_COMPAT_LOCKED_DIRECTORY"
_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "PMI_RANK")

# The locks that were acquired while arguments were parsed.
_early_locks: "dict[Path, DirectoryLock]" = {}


def watch_arguments(configargparse: ModuleType) -> None:
    """Detect a trainer by its parser, which has `--outdir` and `--resume`."""
    wrap_method(configargparse.ArgumentParser, "parse_known_args", _parse_and_prepare)


def watch_plain_arguments(espnet: ModuleType) -> None:
    """As `watch_arguments`, for ESPnet trainers that use argparse, and for spawned ranks."""
    wrap_method(argparse.ArgumentParser, "parse_known_args", _parse_and_prepare)
    if STAGING_VARIABLE in os.environ:
        from chainer_compat.legacy.trainer.deferred_config import inherit_deferred_config

        inherit_deferred_config()


def _is_auto_resume() -> bool:
    from chainer_compat.legacy.options import AUTO_RESUME

    return AUTO_RESUME.get()


def _parse_and_prepare(parse: Method, parser: Any, *args: Any, **kwargs: Any) -> Any:
    if not {"outdir", "resume"} <= {action.dest for action in parser._actions}:
        return parse(parser, *args, **kwargs)
    from chainer_compat.legacy.trainer.deferred_config import defer_config
    from chainer_compat.legacy.trainer.log_archive import follow_own_logs

    is_espnet = "espnet" in sys.modules or is_recipe(sys.argv[0])
    if is_espnet:
        follow_own_logs()  # Before parsing, so that a usage error is archived too.
    arguments, unknown = parse(parser, *args, **kwargs)
    if getattr(arguments, "outdir", None):
        output_directory = Path(arguments.outdir).resolve()
        is_rank_zero = all(os.environ.get(name, "0") == "0" for name in _RANK_VARIABLES)
        if is_rank_zero and _is_auto_resume() and (lock := acquire_lock(output_directory)):
            _early_locks[output_directory] = lock
            atexit.register(lock.release)
            os.environ[_LOCKED_VARIABLE] = str(output_directory)
        if is_espnet:
            defer_config(output_directory)
    return arguments, unknown


def acquire_lock(output_directory: Path) -> "DirectoryLock | None":
    """Return the early lock or a new one, or None if a parent has locked `output_directory`."""
    from chainer_compat.training.output.directory_lock import DirectoryLock

    if lock := _early_locks.pop(output_directory, None):
        os.environ.pop(_LOCKED_VARIABLE, None)
        return lock
    is_inherited = os.environ.get(_LOCKED_VARIABLE) == str(output_directory)
    return None if is_inherited else DirectoryLock(output_directory)


def protect_text_cache(lm_utils: ModuleType) -> None:
    """Write the cache of `--dump-hdf5-path` atomically: a partial one fails every later job."""
    if load := getattr(lm_utils, "load_dataset", None):
        wrapper = functools.wraps(load)(functools.partial(_load_with_atomic_cache, load))
        replace_names(lm_utils, load_dataset=wrapper)


def _load_with_atomic_cache(load: Method, *args: Any, **kwargs: Any) -> Any:
    if len(args) != 3 or not isinstance(args[2], str) or not _is_auto_resume():
        return load(*args, **kwargs)
    path, labels, directory = args
    if os.path.exists(os.path.join(directory, f"{os.path.basename(path)}.h5")):
        return load(*args, **kwargs)
    os.makedirs(directory, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial.", dir=directory) as temporary:
        dataset = load(path, labels, temporary, **kwargs)
        for file in Path(temporary).iterdir():
            file.replace(Path(directory, file.name))
    return dataset
