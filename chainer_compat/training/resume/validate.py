"""The checks that reject a snapshot before the trainer changes. Each raises a ValueError."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from chainer_compat.core.protocols import SupportsCheckState
from chainer_compat.training.snapshot.file_formats import FilePath
from chainer_compat.training.snapshot.reader import Snapshot
from chainer_compat.training.snapshot.schema import TORCH_STATE_KEY
from chainer_compat.training.state import dataset_identity
from chainer_compat.training.state.chainer_state import get_weight_shapes
from chainer_compat.training.state.vocabulary import check_vocabulary
from chainer_compat.training.state.weight_shapes import describe_shape_mismatch
from chainer_compat.training.trainer_protocol import TrainerAdapter

if TYPE_CHECKING:
    from chainer_compat.training.state.torch_state import TorchState


def check_is_file(path: FilePath) -> None:
    """Reject a `path` that is a directory."""
    if os.path.isdir(path):
        example = _suggest_snapshot(Path(path)) or _suggest_snapshot(Path(path, "results"))
        raise ValueError(f"{path} is a directory; resume from a snapshot in it{example}")


def check_is_snapshot(snapshot: Snapshot) -> None:
    """Reject a `snapshot` that holds no trainer."""
    contents = snapshot.contents
    if "loop" in contents:
        raise ValueError(
            f"{snapshot} was written by save_loop and holds no Trainer; resume it with resume_loop"
        )
    missing_keys = [key for key in ("trainer", "model", "optimizer") if key not in contents]
    if not missing_keys or (snapshot.state and not contents):
        return
    example = _suggest_snapshot(snapshot.path.parent) if snapshot.path else ""
    problem = (
        f"is not from torch_snapshot: it lacks {missing_keys[0]!r}" if contents else "is empty"
    )
    raise ValueError(f"{snapshot} {problem}; resume from a snapshot{example}")


def check_backend(
    adapter: TrainerAdapter, snapshot: Snapshot, torch_state: "TorchState | None"
) -> None:
    """Reject a `snapshot` without weights for the trainer's kind of model.

    `torch_state` is None if the trainer has no torch objects.
    """
    has_link_weights = any(key.startswith("updater/model:") for key in snapshot.state)
    if torch_state is None:
        if snapshot.contents and not has_link_weights:
            raise ValueError(
                f"{snapshot} is a snapshot of a torch model, and this trainer has none "
                "(--backend pytorch)"
            )
    elif not snapshot.contents and snapshot.requires_weights and torch_state.needs_saved_weights():
        if has_link_weights and not get_weight_shapes(adapter.updater):
            raise ValueError(
                f"{snapshot} is a snapshot of a Chainer model, and this trainer has a torch model "
                "(--backend chainer)"
            )
        raise ValueError(
            f"{snapshot} holds no weights for the trainer's torch model: extensions.snapshot saves "
            "them only since format version 3. Resume from a file of torch_snapshot. If you load "
            f"the weights yourself, pass ignore_names={TORCH_STATE_KEY!r} to load_npz"
        )


def _suggest_snapshot(directory: Path) -> str:
    paths = filter(Path.is_file, directory.glob("snapshot*"))
    latest = max(paths, key=os.path.getmtime, default=None)
    return f", such as {latest}" if latest else ""


def check_compatibility(adapter: TrainerAdapter, snapshot: Snapshot) -> None:
    """Reject a `snapshot` that does not fit the vocabulary, a Chainer model or an iterator."""
    check_vocabulary(adapter, snapshot)
    if snapshot.ignore_names:  # Only loading shows which keys these filters skip.
        return
    _check_weight_shapes(adapter, snapshot)
    for name, iterator in adapter.get_iterators().items():
        state = snapshot.get_group(f"updater/iterator:{name}")
        if isinstance(iterator, SupportsCheckState) and "format_version" in state:
            iterator.check_state(state)
        # Ranks may have different shards, and the snapshot identifies that of rank 0.
        if adapter.ranks.is_rank_zero and _is_mid_epoch(snapshot, name):
            _check_same_data(adapter, snapshot, name)


def _check_weight_shapes(adapter: TrainerAdapter, snapshot: Snapshot) -> None:
    shapes = get_weight_shapes(adapter.updater)
    saved_shapes = {key: snapshot.state[key].shape for key in shapes if key in snapshot.state}
    if not (snapshot.is_strict and saved_shapes):  # Loading decides whether a key is required.
        shapes = {key: shapes[key] for key in saved_shapes}
    if mismatch := describe_shape_mismatch(saved_shapes, shapes):
        raise ValueError(mismatch.replace("updater/model:", ""))


def _is_mid_epoch(snapshot: Snapshot, iterator_name: str) -> bool:
    group = f"updater/iterator:{iterator_name}"
    if batch_count := len(snapshot.state.get(f"{group}/first_sentences", ())):
        # A language model's update takes `accum_grad` batches, and may cross the epoch's end.
        position = snapshot.get(f"{group}/iteration") % batch_count
        return position >= max(snapshot.metadata.accum_grad, 1)
    # A batch of Chainer's iterators may cross the epoch's end too.
    is_new_epoch = snapshot.get(f"{group}/is_new_epoch")
    return bool(snapshot.get(f"{group}/current_position")) and not is_new_epoch


def _check_same_data(adapter: TrainerAdapter, snapshot: Snapshot, iterator_name: str) -> None:
    saved = snapshot.metadata.training_data.get(iterator_name)
    if saved is None or saved.full_digest is None:  # Then only `check_state` compares the data.
        return
    iterators = {iterator_name: adapter.get_iterators()[iterator_name]}
    current = dataset_identity.identify_datasets(iterators, adapter)
    if change := dataset_identity.describe_change({iterator_name: saved}, current):
        raise ValueError(
            f"the data has changed in the middle of an epoch: {change}; resume with the same "
            "data, or from the end of an epoch"
        )
