"""The start of an `--auto-resume` job: lock the output directory, choose a snapshot, resume."""

import contextlib
import hashlib
import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from chainer_compat.training.auto_resume import latest_snapshot, run_identity
from chainer_compat.training.output.directory_lock import DirectoryLock
from chainer_compat.training.save import SnapshotWriter
from chainer_compat.training.snapshot.reader import Snapshot
from chainer_compat.training.snapshot.schema import ITERATION_KEY, WRITTEN_AT_KEY, RunIdentity
from chainer_compat.training.state.vocabulary import check_vocabulary

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class AutoResumeJob:
    """The program that runs the trainer.

    Attributes:
        snapshot_interval: The maximum number of seconds between two snapshots.
        settings: The flags and the configs' contents, as JSON-serializable values.
        acquire_lock: Locks the output directory. Returns None if a parent process has the lock.
        model_configs: The previous and the current `model.json`, for snapshots without settings.
    """

    snapshot_interval: float
    settings: dict[str, Any]
    acquire_lock: Callable[[], DirectoryLock | None]
    model_configs: run_identity.SettingsPair


def start_auto_resume(
    job: AutoResumeJob,
    writer: SnapshotWriter,
    explicit_snapshot: Snapshot | None,
    resume: Callable[[Snapshot], None],
) -> None:
    """Resume every rank from the latest snapshot, or raise a ValueError on every rank.

    Args:
        job: The running program.
        writer: Receives the lock and the run's identity.
        explicit_snapshot: The snapshot that the recipe has already loaded, as with `--resume`. It
            has no `state` if it was a file of weights.
        resume: Loads a snapshot.
    """
    adapter, snapshot, message = writer.adapter, None, None
    is_new_run = not (explicit_snapshot and explicit_snapshot.state)
    run = run_identity.describe_run(writer, job.settings, include_optimizer=is_new_run)
    if explicit_snapshot:
        run.initial_snapshot = _get_relative_name(explicit_snapshot, adapter.trainer.out)
    try:
        if adapter.ranks.is_rank_zero:
            writer.output.lock = job.acquire_lock()
            run.initial_digest = _compute_digest(explicit_snapshot)
            snapshot = _choose_snapshot(job, writer, run, is_new_run)
        else:  # The broadcast replaces this message unless it times out.
            message = "timed out waiting for rank 0 to choose a snapshot; submit the job again"
    except ValueError as error:
        message = str(error)
    except (MemoryError, OSError) as error:
        message = (
            f"cannot look for the newest snapshot in {adapter.trainer.out}: "
            f"{str(error) or type(error).__name__}. No file was changed; submit the job again "
            "when the cause is fixed"
        )
    path, message = adapter.ranks.broadcast_values([snapshot and str(snapshot.path), message])
    if message:
        raise ValueError(message)
    if path:
        snapshot = snapshot or Snapshot.read(path)
        resume(snapshot)
        logger.warning("Resuming from %s, iteration %d.", path, adapter.updater.iteration)
        if snapshot.metadata.run and not explicit_snapshot:
            run.initial_snapshot = snapshot.metadata.run.initial_snapshot
            run.initial_digest = snapshot.metadata.run.initial_digest
    writer.run_identity = run


def _get_relative_name(snapshot: Snapshot, output_directory: str) -> str:
    """Return a name for `snapshot` that survives a move of the experiments' parent directory."""
    if snapshot.path is None:  # A fork's own `torch_resume` has read the file.
        return f"iteration {snapshot.get(ITERATION_KEY, 0)}"
    path = snapshot.path.parent.resolve() / snapshot.path.name
    return os.path.relpath(path, Path(output_directory).resolve())


def _compute_digest(snapshot: Snapshot | None) -> str:
    if not (snapshot and snapshot.path):
        return ""
    with contextlib.suppress(FileNotFoundError), snapshot.path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
    return ""


def _has_same_origin(saved: RunIdentity, run: RunIdentity) -> bool:
    is_same_file = bool(run.initial_digest) and saved.initial_digest == run.initial_digest
    return is_same_file or saved.initial_snapshot == run.initial_snapshot


def _choose_snapshot(
    job: AutoResumeJob, writer: SnapshotWriter, run: RunIdentity, is_new_run: bool
) -> Snapshot | None:
    adapter, explicit_name = writer.adapter, run.initial_snapshot
    snapshot = latest_snapshot.read_latest_snapshot(latest_snapshot.find_snapshot_files(adapter))
    if snapshot is None:
        if not explicit_name and (trained := latest_snapshot.find_trained_models(adapter)):
            names = ", ".join(path.name for path in trained[:3]) + (", ..." if trained[3:] else "")
            raise ValueError(
                f"{adapter.trainer.out} holds the results of earlier training ({names}), "
                "but no snapshot that --auto-resume can resume from. Give a snapshot to --resume, "
                "or start from iteration 0 in another output directory (--tag)"
            )
        return None
    writer.advance_timestamp(snapshot.get(WRITTEN_AT_KEY, 0.0))
    saved = snapshot.metadata.run
    if explicit_name and not (saved and _has_same_origin(saved, run)):
        if not is_new_run:
            return None  # This is the first job with that `--resume`.
        _check_same_weights(job, snapshot)
    if explicit_name == _get_relative_name(snapshot, adapter.trainer.out):
        return None  # `--resume` names the latest snapshot, which accepts changed settings.
    check_vocabulary(adapter, snapshot)
    run_identity.check_same_experiment(snapshot, run, job.model_configs)
    return snapshot


def _check_same_weights(job: AutoResumeJob, snapshot: Snapshot) -> None:
    """Raise a ValueError unless the run of `snapshot` had the same `--resume` as `job`.

    `snapshot` does not show that if its job had no `--auto-resume`, but `model.json` does.
    """
    saved, current = (config.get("--resume") for config in job.model_configs)
    if not saved or saved != current:
        raise ValueError(
            f"{snapshot} is from a run that did not start from the weights that --resume names. "
            "Choose another output directory (--tag), or omit --resume to continue that run"
        )
