"""Loading a file of weights into a new trainer, and protecting the files of earlier runs."""

import logging
import math
import os
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from chainer_compat.training.output.atomic_write import find_trained_files
from chainer_compat.training.output.backups import FileBackups
from chainer_compat.training.resume.fine_tuning import backends
from chainer_compat.training.resume.fine_tuning.transfer import WeightTransfer, plan_transfer
from chainer_compat.training.snapshot.reader import Snapshot
from chainer_compat.training.state.object_graph import is_tensor
from chainer_compat.training.trainer_protocol import TrainerAdapter

if TYPE_CHECKING:
    from chainer_compat.training.state.torch_state import TorchState

logger = logging.getLogger(__name__)

_MAX_LISTED_TOKENS = 50


def holds_only_weights(snapshot: Snapshot) -> bool:
    """Return whether `snapshot` is a model's state, as opposed to a trainer's."""
    if contents := snapshot.contents:
        if any(key in contents for key in ("loop", "optimizer")):
            return False
        # The second form is an NPZ or HDF5 file of a torch module.
        has_weights = any(map(is_tensor, contents.values())) or contents.keys() == {
            "model",
            "trainer",
        }
        return has_weights and not snapshot.get_group("updater")
    # Every Trainer stores the elapsed time under this key, even if its updater stores nothing.
    has_trainer = bool(snapshot.get_group("updater")) or "_snapshot_elapsed_time" in snapshot.state
    return bool(snapshot.state) and not has_trainer


class FineTuning:
    """Loads `weights` into the model of `adapter`, and leaves all other state as initialized.

    Attributes:
        source: `weights` without its tensors, which are not kept in memory.

    Raises:
        ValueError: `weights` does not fit the model or would be overwritten. Nothing has changed.
    """

    def __init__(
        self, adapter: TrainerAdapter, weights: Snapshot, torch_state: "TorchState | None"
    ) -> None:
        self._adapter = adapter
        self.source = Snapshot({}, weights.path)
        try:
            _check_is_new_run(adapter, weights.path)
            backend = backends.select_backend(adapter, weights, torch_state)
            transfer = plan_transfer(backend, adapter.describe_model(backend.model), weights.path)
        except ValueError as error:
            raise ValueError(f"cannot fine-tune from {weights}: {error}") from error.__cause__
        backend.load_weights(transfer.weights)
        self._report = _format_report(self.source, transfer, backend.other_models)

    def finish(self) -> Callable[[], FileBackups]:
        """Log the report, and return the function that clears the output directory.

        It is not called if `--auto-resume` has found the new run's own snapshot in the meantime.
        """
        if self._adapter.ranks.is_rank_zero:
            for line in self._report:
                logger.warning("%s", line)
        return self._move_earlier_results

    def _move_earlier_results(self) -> FileBackups:
        """Move them to `replaced.N`, since a recipe would average them with this run's models."""
        directory = Path(self._adapter.trainer.out)
        backups = FileBackups(directory, -math.inf)
        if self._adapter.ranks.is_rank_zero:
            names = (extension.filename for extension in self._adapter.list_extension_adapters())
            paths = {*find_trained_files(directory), *(directory / name for name in names if name)}
            files = sorted(filter(Path.is_file, paths))
            for path in files:
                backups.back_up_before_write(path, is_numbered=True)
            for path in files:
                path.unlink(missing_ok=True)
        return backups


def _check_is_new_run(adapter: TrainerAdapter, path: Path | None) -> None:
    if iteration := adapter.updater.iteration:
        raise ValueError(f"a new run needs a new trainer, and this one is at iteration {iteration}")
    directory = adapter.trainer.out
    parents = (path.parent, path.resolve().parent) if path and os.path.isdir(directory) else ()
    if any(parent.samefile(directory) for parent in parents):
        raise ValueError(
            f"it is in the output directory {directory}, where the new run would overwrite it or "
            "the model.json that describes it. Choose another output directory (--tag), or give "
            "--resume a snapshot to continue the old run"
        )


def _format_report(
    source: Snapshot, transfer: WeightTransfer, other_models: Sequence[str]
) -> list[str]:
    remapped = {name for remapping in transfer.remappings for name in remapping.tensor_names}
    loaded = [name for name in transfer.weights if name not in {*remapped, *transfer.kept_names}]
    initialized = [*other_models]
    if transfer.kept_names:
        initialized.append(_format_groups(transfer.kept_names))
    lines = [
        f"Fine-tuning: a new run starts from the weights of {source}, with a fresh optimizer and "
        "this command's learning rate.",
        f"Loaded {len(loaded)} of {len(transfer.weights)} tensors: {_format_groups(loaded)}.",
    ]
    for remapping in transfer.remappings:
        name, tokens = remapping.vocabulary_name, remapping.new_tokens
        lines.append(
            f"Remapped {remapping.row_count} rows by their tokens in the {name}: "
            f"{', '.join(remapping.tensor_names)}."
        )
        if tokens:
            listed = " ".join(
                tokens[:_MAX_LISTED_TOKENS] + ["..."][: len(tokens[_MAX_LISTED_TOKENS:])]
            )
            initialized.append(f"the rows of {len(tokens)} new tokens in the {name} ({listed})")
    lines.append(f"Left as initialized: {'; '.join(initialized) or 'nothing'}.")
    return lines + transfer.warnings


def _format_groups(names: Sequence[str]) -> str:
    """Count `names` by their top-level module, as in "encoder (30), ctc (2)"."""
    groups = [name.replace("/", ".").partition(".")[0] for name in names]
    counts = Counter(groups)
    labels = (
        name if counts[g] == 1 else f"{g} ({counts[g]})"
        for name, g in zip(names, groups, strict=True)
    )
    return ", ".join(dict.fromkeys(labels))
