"""The keys and the metadata of a snapshot. docs/snapshots.md describes the format.

Stored keys never change. `_STORED_NAMES` maps each field whose key differs from its name.
"""

import json
from typing import Any

import msgspec

FORMAT_VERSION = 3

# Keys that Chainer's own `Trainer.serialize` writes.
ITERATION_KEY = "updater/iteration"
MAIN_ITERATOR_GROUP = "updater/iterator:main"
WEIGHT_PREFIXES = ("updater/model:", "updater/optimizer:")

# The group of all keys that this package adds.
STATE_GROUP = "chainer_compat"
FORMAT_VERSION_KEY = f"{STATE_GROUP}/format_version"
METADATA_KEY = f"{STATE_GROUP}/notes"
RANDOM_STATE_GROUP = f"{STATE_GROUP}/random"
# Only in NPZ and HDF5 files: the bytes of a torch file with a torch snapshot's other entries.
TORCH_STATE_KEY = f"{STATE_GROUP}/torch"
# Unix time. It exceeds that of every snapshot that the run found in its output directory.
WRITTEN_AT_KEY = f"{STATE_GROUP}/written_at"

# The reason for an inexact resume if `SnapshotMetadata.is_final` is False.
NOT_FINAL_REASON = "it was written before all extensions of its iteration had run"

_STORED_NAMES = {
    "inexact_reasons": "doubts",
    "filename": "writes",
    "initial_optimizer_settings": "first_settings",
    "initial_snapshot": "origin",
    "is_final": "settled",
    "monitored_key": "watches",
    "pending_extensions": "waiting",
    "pending_iteration": "unfinished",
    "previous_progress": "previous",
    "shifted_attribute": "shifts",
    "stop_trigger_key": "stop_trigger_watches",
    "triggered_extension": "due",
    "uses_espnet_transforms": "has_espnets_steps",
}

# For each output of an utterance, the tokens by id. An unknown token is "".
type TokenLists = list[list[str]]


class ExtensionLabel(msgspec.Struct, frozen=True, rename=_STORED_NAMES):
    """Identifies an extension across runs, in which `PlotReport_1` can become `PlotReport`."""

    kind: str
    monitored_key: str = ""
    filename: str = ""
    shifted_attribute: str = ""


class FileIdentity(msgspec.Struct, frozen=True, omit_defaults=True):
    """Identifies a file that a config names. Only CMVN statistics have more than `digest`."""

    digest: int
    means: list[float] = []
    deviations: list[float] = []
    # The minimum number of frames behind any of `means` and `deviations`.
    frame_count: float = 0


class DatasetIdentity(msgspec.Struct, frozen=True):
    """Identifies a dataset."""

    # Covers all utterance ids and a few transcripts, or evenly spaced items.
    digest: int
    # False if `digest` covers text that may be a path, which changes when files are moved.
    is_conclusive: bool
    size: int

    # Since version 3. It covers every utterance's tokens and shapes, or every item.
    full_digest: int | None = None
    # See `FeatureSample` in state/dataset_fingerprints.py.
    feature_sample: dict[str, list[float]] = {}
    # The files that the preprocessing config names, by path, in the config's order.
    files: dict[str, FileIdentity] = {}


class RunIdentity(msgspec.Struct, rename=_STORED_NAMES):
    """The values that two jobs with `--auto-resume` share if they are the same experiment."""

    settings: dict[str, Any]
    training_data: dict[str, DatasetIdentity]
    validation_data: dict[str, DatasetIdentity]
    # The argument of `--resume`, relative to the output directory.
    initial_snapshot: str = ""
    # Since version 3. The files that `settings` names, by path.
    files: dict[str, FileIdentity] = {}
    # The SHA-256 of the file that `initial_snapshot` names, which identifies it after a move.
    initial_digest: str = ""


class UpdaterProgress(msgspec.Struct, frozen=True):
    """The counters of an updater that triggers read."""

    iteration: int
    epoch_detail: float


class ReportedValue(msgspec.Struct, frozen=True):
    """A reported scalar. `dtype` is the NumPy or torch dtype's name, or "" for a Python number."""

    value: int | float
    dtype: str


class PendingIteration(msgspec.Struct, rename=_STORED_NAMES):
    """The remainder of an iteration: an extension whose trigger had fired, and those after it."""

    triggered_extension: str
    priority: float
    pending_extensions: list[str]
    # The progress at which the triggers of `pending_extensions` were last called.
    previous_progress: UpdaterProgress
    # Each value, followed by its weight if it has one.
    observation: dict[str, list[ReportedValue]]


class SnapshotMetadata(msgspec.Struct, rename=_STORED_NAMES):
    """Describes the run that wrote a snapshot. It is stored as JSON under `METADATA_KEY`."""

    labels: dict[str, ExtensionLabel] = {}
    stop_trigger_key: str = ""
    # The values for the stop trigger, which is called after the snapshot is written.
    observation: dict[str, float] = {}
    # The number of batches with accumulated gradients, and the number per optimizer step.
    forward_count: int = 0
    accum_grad: int = 0
    # The initial and the current value of each changed hyperparameter of Chainer's optimizers.
    hyperparameters: dict[str, tuple[float, float]] = {}
    # Whether nothing later in the iteration could change the state.
    is_final: bool = False

    # Since version 2. The extensions whose triggers had not been called yet in the iteration.
    pending_extensions: list[str] = []
    validation_data: dict[str, DatasetIdentity] = {}
    training_data: dict[str, DatasetIdentity] = {}
    # The settings of the main torch optimizer, as the first run's recipe set them.
    initial_optimizer_settings: dict[str, float] = {}
    # The batch size that the state of recurrent links belongs to.
    batch_size: int = 0
    gradient_order: list[int] = []
    inexact_reasons: list[str] = []
    run: RunIdentity | None = None
    pending_iteration: PendingIteration | None = None
    uses_espnet_transforms: bool = False

    # Since version 3. The argument of `make_batchset`, or None in an earlier version.
    legacy_budget: bool | None = None
    token_lists: TokenLists = []
    # Whether the run began with format version 1 or 2. See state/ctc_scale.py.
    keeps_builtin_ctc: bool = False

    def to_json(self) -> str:
        return json.dumps(msgspec.to_builtins(self))  # msgspec would write NaN as null.
