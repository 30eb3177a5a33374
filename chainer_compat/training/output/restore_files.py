"""Restoring the log and the best models from a snapshot, with backups of the replaced files."""

import json
import logging
import math
import os
import shutil
from functools import partial
from pathlib import Path
from typing import Any

from chainer_compat.training.output.atomic_write import write_atomically
from chainer_compat.training.output.backups import FileBackups
from chainer_compat.training.snapshot.reader import Snapshot
from chainer_compat.training.trainer_protocol import ComponentAdapter, TrainerAdapter

logger = logging.getLogger(__name__)

_ESPNET_BEST_MODELS = ("model.acc.best", "model.loss.best", "rnnlm.model.best")
_NEWER_BEST_MODEL_WARNING = (
    "%s is newer than the snapshot, which holds no best models. If the recipe rolls back to it, "
    "the run will differ from an uninterrupted one."
)
_MISSING_BEST_MODEL_WARNING = (
    "The weights of %s at the time of %s are neither in that file nor in %s. It will be the best "
    "model of the remaining epochs. To keep the earlier one, copy either file beside the snapshot "
    "and resume again."
)


def get_best_model_paths(adapter: TrainerAdapter) -> dict[str, Path]:
    """Return ESPnet's best-model files, and those of extensions whose trigger monitors a value."""
    labels = [entry.label for entry in adapter.list_extensions()]
    names = [label.filename for label in labels if label.monitored_key and label.filename]
    return {name: Path(adapter.trainer.out, name) for name in (*_ESPNET_BEST_MODELS, *names)}


def is_original_output_directory(adapter: TrainerAdapter, snapshot: Snapshot) -> bool:
    """Return whether `trainer.out` is the directory of the run that wrote `snapshot`."""
    directory = Path(adapter.trainer.out)
    if snapshot.path and snapshot.path.parent.resolve() != directory.resolve():
        return False
    # A new directory into which the snapshot was copied has no log and no best model.
    paths = [
        directory / name
        for entry in adapter.list_extensions()
        if entry.label.monitored_key or entry.extension.get_log_entries()
        if (name := entry.label.filename) and "{" not in name
    ]
    return not paths or any(map(os.path.exists, [*paths, *get_best_model_paths(adapter).values()]))


def restore_output_files(
    adapter: TrainerAdapter, snapshot: Snapshot, keeps_scores: bool
) -> FileBackups:
    """Restore the log from `snapshot`, and also the best models if `keeps_scores`."""
    directory = Path(adapter.trainer.out)
    extensions = adapter.list_extension_adapters()
    is_dated = keeps_scores and snapshot.path is not None and snapshot.path.exists()
    backups = FileBackups(
        directory, os.path.getmtime(str(snapshot.path)) if is_dated else -math.inf
    )
    if not adapter.ranks.is_rank_zero and not any(extension.filename for extension in extensions):
        return backups
    is_log_ahead = False
    for extension in extensions:
        is_log_ahead |= _restore_log(extension, directory, backups)
    for extension in extensions:
        if is_log_ahead and extension.is_plot:
            backups.back_up_file(directory / extension.filename)
    saved: dict[str, Any] | None = None if keeps_scores else {}
    missing = set()
    if keeps_scores and snapshot.contents.get("best_models") is not None:
        from chainer_compat.training.output import best_model_references, best_models

        saved, release = best_model_references.read_best_models(snapshot, directory)
        for name, reference in snapshot.contents.get(
            best_model_references.REFERENCES_KEY, {}
        ).items():
            if name not in (saved or ()):
                logger.warning(_MISSING_BEST_MODEL_WARNING, name, snapshot, reference["source"])
                _reset_best_value(adapter, name)
                missing.add(name)
    for name, path in get_best_model_paths(adapter).items():
        if saved and name in saved:
            best_models.restore_best_model(path, saved[name], release, backups)
        elif os.path.lexists(path):
            # The file stays until training improves on the snapshot's best value.
            if is_log_ahead or name in missing or backups.is_newer_than_snapshot(path):
                backups.back_up_file(path)
            if saved is None and is_log_ahead and backups.is_newer_than_snapshot(path):
                logger.warning(_NEWER_BEST_MODEL_WARNING, path)
        elif saved is None and snapshot.path and (snapshot.path.parent / name).is_file():
            # The best values are kept, so this run might never write a best model.
            write_atomically(path, partial(shutil.copyfile, snapshot.path.parent / name))
        backups.exclude_file(path)
    return backups


def _reset_best_value(adapter: TrainerAdapter, filename: str) -> None:
    """Make the next validation write the best model `filename`, or link it for a language model."""
    for entry in adapter.list_extensions():
        if entry.label.filename == filename:
            entry.trigger.reset_scores()
        elif filename == "rnnlm.model.best" and entry.extension.monitored_key:
            entry.extension.reset_scores()


def _restore_log(extension: ComponentAdapter, directory: Path, backups: FileBackups) -> bool:
    """Return whether the log file had entries that the snapshot lacks."""
    entries, template = extension.get_log_entries(), extension.filename
    if entries is None or not template or ("{" in template and not entries):
        return False
    path = directory / (template.format(**entries[-1]) if entries else template)
    text = json.dumps(entries, indent=4)
    stored_text = path.read_text(errors="replace") if path.is_file() else ""
    is_ahead = not text.startswith(stored_text.rstrip("\n]"))
    if is_ahead:
        backups.back_up_file(path)
    if text != stored_text and (entries or is_ahead):
        write_atomically(path, lambda temporary: temporary.write_text(text))
    return is_ahead
