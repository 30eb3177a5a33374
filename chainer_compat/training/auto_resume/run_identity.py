"""Describing a run, and comparing it with the run that wrote a snapshot."""

import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from chainer_compat.training.auto_resume.moves import find_moves
from chainer_compat.training.auto_resume.settings_diff import describe_differences, identify_files
from chainer_compat.training.resume.budget import describe_budget_change
from chainer_compat.training.resume.migration import get_format_traits
from chainer_compat.training.save import SnapshotWriter
from chainer_compat.training.snapshot.reader import Snapshot
from chainer_compat.training.snapshot.schema import MAIN_ITERATOR_GROUP, RunIdentity
from chainer_compat.training.state import chainer_state, dataset_identity

logger = logging.getLogger(__name__)

type SettingsPair = tuple[Mapping[str, Any], Mapping[str, Any]]

_DATA_FLAGS = {
    "training": re.compile(r"--train-(json|label)"),
    "validation": re.compile(r"--(valid|dev)-(json|label)"),
}


def describe_run(
    writer: SnapshotWriter, settings: Mapping[str, Any], include_optimizer: bool
) -> RunIdentity:
    """Return the identity of a run with `settings` and the datasets of `writer`'s trainer."""
    adapter = writer.adapter
    run = RunIdentity(
        dict(settings),
        dataset_identity.identify_datasets(adapter.get_iterators(), adapter),
        dataset_identity.identify_datasets(adapter.get_validation_iterators(), adapter),
        files=identify_files(settings),
    )
    # The program's source may set these values. An explicit resume has overwritten them.
    if include_optimizer:
        values = chainer_state.get_hyperparameters(adapter.updater)
        if writer.has_torch_model():
            values = writer.torch_state.get_optimizer_settings()
        run.settings |= {f"the optimizer's {name}": value for name, value in values.items()}
    return run


def check_same_experiment(
    snapshot: Snapshot, run: RunIdentity, model_configs: SettingsPair
) -> None:
    """Raise a ValueError if `snapshot` was written with other settings or data than `run` has.

    If `snapshot` has no settings, the two `model_configs` are compared instead.
    """
    saved_run = snapshot.metadata.run
    saved, current = (saved_run.settings, run.settings) if saved_run else model_configs
    has_full_digests, data_changes = get_format_traits(snapshot).has_full_digests, []
    for kind, flag in _DATA_FLAGS.items():
        old, new = (getattr(side, f"{kind}_data") for side in (saved_run or snapshot.metadata, run))
        if change := dataset_identity.describe_change(old, new):
            data_changes.append(f"the {kind} data has changed ({change})")
        elif has_full_digests and dataset_identity.is_same_data(old, new):  # It may have moved.
            current = {name: value for name, value in current.items() if not flag.fullmatch(name)}
    epoch = snapshot.get(f"{MAIN_ITERATOR_GROUP}/epoch", 0)
    files = saved_run.files if saved_run else {}, run.files
    moves = find_moves(Path(), snapshot.path or Path())
    changes = describe_differences(saved, current, epoch, files, moves)
    changes += describe_budget_change(snapshot) + data_changes
    if changes:
        more = f" (and {len(changes) - 3} more)" if changes[3:] else ""
        raise ValueError(
            f"{snapshot} is from another experiment: {'; '.join(changes[:3])}{more}. Choose another"
            " output directory (--tag), or give that snapshot to --resume to accept the change"
        )
    if not saved:
        logger.warning("%s has no stored settings to compare with the current ones.", snapshot)
