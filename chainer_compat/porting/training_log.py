"""The log, the validation scores and the best models of a plain training loop."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, SupportsFloat

import torch

from chainer_compat.training.output.best_model_references import read_best_models
from chainer_compat.training.output.best_models import collect_best_models
from chainer_compat.training.snapshot.reader import Snapshot
from chainer_compat.training.snapshot.schema import ITERATION_KEY, MAIN_ITERATOR_GROUP
from chainer_compat.training.state.object_graph import map_leaves
from chainer_compat.training.state.torch_modules import copy_to_cpu, get_model_weights

BEST_MODEL_FILENAMES = {
    "validation/main/acc": "model.acc.best",
    "validation/main/loss": "model.loss.best",
}
_SCORE_PREFIX = "validation/"


class TrainingLog:
    """What Chainer's `LogReport` and ESPnet's best-model extensions record, for `save_loop`.

    A key that starts with "validation/" is a score. As in ESPnet, a higher score is better if its
    key contains "acc", and a lower score otherwise.

    Args:
        model: The model whose weights are copied when a score improves.

    Attributes:
        entries: The contents of the file `log`, by which `average_checkpoints.py` selects epochs.
        scores: Each score's value at every validation.
        validated_epoch: The epoch of the latest validation, or 0.
        best_weights: The weights at the best "validation/main/acc" and "validation/main/loss".

    Example:
        >>> log = TrainingLog(torch.nn.Linear(2, 2))
        >>> for epoch, loss in enumerate([3.0, 1.0, 2.0], start=1):
        ...     log.add_entry(epoch, 100 * epoch, {"validation/main/loss": loss})
        >>> log.get_best_index("validation/main/loss")
        1
    """

    def __init__(self, model: torch.nn.Module) -> None:
        self.entries: list[dict[str, Any]] = []
        self.scores: dict[str, list[float]] = {}
        self.validated_epoch = 0
        self.best_weights: dict[str, dict[str, Any]] = {}
        self._model = model

    def add_entry(self, epoch: int, iteration: int, values: Mapping[str, SupportsFloat]) -> None:
        """Append `values`, such as {"validation/main/acc": 0.9}, and update the best weights."""
        entry = {key: float(value) for key, value in values.items()}
        self.entries.append({**entry, "epoch": int(epoch), "iteration": int(iteration)})
        for key in filter(_is_score, entry):
            self.validated_epoch = int(epoch)
            scores = self.scores.setdefault(key, [])
            scores.append(entry[key])
            if key in BEST_MODEL_FILENAMES and self.get_best_index(key) == len(scores) - 1:
                self.best_weights[key] = map_leaves(copy_to_cpu, get_model_weights(self._model))

    def get_best_index(self, key: str) -> int | None:
        """Return the index of the first best value in `scores[key]`, or None if all are NaN."""
        scores = self.scores.get(key, [])
        indices = [index for index, score in enumerate(scores) if not math.isnan(score)]
        return (max if "acc" in key else min)(indices, key=scores.__getitem__, default=None)


def capture_log(log: TrainingLog) -> dict[str, Any]:
    """Return the state of `log` without its weights, which a snapshot has under "best_models"."""
    return {"entries": log.entries, "scores": log.scores, "validated_epoch": log.validated_epoch}


def restore_log(log: TrainingLog, snapshot: Snapshot, directory: Path) -> None:
    """Replace the state of `log` with that of `snapshot`, which is a file in `directory`."""
    state = snapshot.contents.get("loop", {}).get("log") or _convert_trainer_log(snapshot)
    log.entries, log.scores = state["entries"], state["scores"]
    log.validated_epoch = state["validated_epoch"]
    files, _ = read_best_models(snapshot, directory)
    if files is None:  # ESPnet's snapshots have none.
        paths = {name: directory / name for name in BEST_MODEL_FILENAMES.values()}
        files, _ = collect_best_models(paths, snapshot.contents["model"])
    log.best_weights = {
        key: map_leaves(copy_to_cpu, files[name]["weights"])
        for key, name in BEST_MODEL_FILENAMES.items()
        if name in files
    }


def _convert_trainer_log(snapshot: Snapshot) -> dict[str, Any]:
    """Return the `LogReport` and `PlotReport` state of `snapshot` in the form of `capture_log`."""
    epoch = snapshot.get(f"{MAIN_ITERATOR_GROUP}/epoch")
    is_epoch_end = not snapshot.get(f"{MAIN_ITERATOR_GROUP}/current_position")
    if is_epoch_end and snapshot.metadata.pending_iteration:
        epoch = max(epoch - 1, 0)  # The job was stopped before this epoch's validation had ended.
    log_keys = (k for k in snapshot.state if k.startswith("extensions/") and k.endswith("/_log"))
    report = Snapshot(snapshot.get_group(next(log_keys, "").removesuffix("/_log")))
    entries = json.loads(report.get("_log", "[]"))
    # ESPnet logs every 100 iterations, so the latest scores are usually still being summed.
    pending = {}
    for index, key in enumerate(json.loads(report.get("_summary/_names", "[]"))):
        total, count = (report.get(f"_summary/_summaries/{index}/{n}") for n in ("_x", "_n"))
        if count:
            pending[key] = total / count
    if pending:
        entries.append({**pending, "epoch": epoch, "iteration": snapshot.get(ITERATION_KEY)})
    scores: dict[str, list[float]] = {}
    for entry in entries:
        for key in filter(_is_score, entry):
            scores.setdefault(key, []).append(entry[key])
    # An entry may be the mean of several short epochs, whereas a plot has each epoch's value.
    scores |= {key: values for key, values in snapshot.history.items() if _is_score(key)}
    return {"entries": entries, "scores": scores, "validated_epoch": epoch}


def _is_score(key: str) -> bool:
    return key.startswith(_SCORE_PREFIX)
