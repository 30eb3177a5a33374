"""All behaviour that depends on a snapshot's format version, once the reader has accepted it.

Version 0 is an upstream snapshot, which ESPnet or Chainer wrote without this package. It has no
metadata. snapshot/schema.py marks the fields that versions 2 and 3 added.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import msgspec
import numpy as np

from chainer_compat.core.dataset_digest import DatasetContents
from chainer_compat.core.protocols import PositionOutOfRangeError, SupportsCheckState
from chainer_compat.training.snapshot import schema
from chainer_compat.training.snapshot.reader import Snapshot
from chainer_compat.training.trainer_protocol import TrainerAdapter

_BUDGET_FLAG = "--legacy-budget"
_UPSTREAM_WARNING = (
    "This snapshot was written without chainer-compat. It holds no random states, data order or "
    "accumulated gradients, so the run will not repeat an uninterrupted one bit for bit."
)


@dataclass(frozen=True)
class FormatTraits:
    """The properties of a format version that `migrate_snapshot` cannot compensate for."""

    is_upstream: bool
    # Whether it has `forward_count`, the gradients, the batch order and the random states.
    has_step_state: bool
    # ESPnet may write its snapshot before a best-value trigger sees that epoch's value.
    has_stale_best_values: bool
    # Whether `DatasetIdentity` is strong enough to accept equal data under another path.
    has_full_digests: bool
    warning: str | None


def _get_version(snapshot: Snapshot) -> int:
    return snapshot.get(schema.FORMAT_VERSION_KEY, 0)


def get_format_traits(snapshot: Snapshot) -> FormatTraits:
    version = _get_version(snapshot)
    return FormatTraits(
        is_upstream=version == 0,
        has_step_state=version >= 1,
        has_stale_best_values=version == 0,
        has_full_digests=version >= 3,
        warning=_UPSTREAM_WARNING if version == 0 else None,
    )


def migrate_snapshot(snapshot: Snapshot) -> Snapshot:
    """Return `snapshot` with the metadata that its format version implies but does not store."""
    if (version := _get_version(snapshot)) not in (1, 2):
        return snapshot
    metadata = msgspec.structs.replace(snapshot.metadata, keeps_builtin_ctc=True)
    metadata.uses_espnet_transforms |= version == 1
    return replace(
        snapshot, state={**snapshot.state, schema.METADATA_KEY: np.asarray(metadata.to_json())}
    )


def get_monitored_key(snapshot: Snapshot, extension_name: str) -> str:
    """Return the reported key that an extension's trigger monitored, or "" if it is unknown."""
    if label := snapshot.metadata.labels.get(extension_name):
        return label.monitored_key
    # Version 0 has no labels. The trigger may be averaging the key, or a plot has its best value.
    trigger_group = f"extension_triggers/{extension_name}"
    averaged_keys = json.loads(snapshot.get(f"{trigger_group}/summary/_names", "[]"))
    best_value = snapshot.get(f"{trigger_group}/best_value")
    keys = averaged_keys or [k for k, values in snapshot.history.items() if best_value in values]
    return min(keys, default="", key=lambda key: ("validation" not in key, len(key)))


def match_extension_names(adapter: TrainerAdapter, snapshot: Snapshot) -> dict[str, str]:
    """Map the name of each extension that `snapshot` has state for to its name in `snapshot`."""
    if _get_version(snapshot) == 0:
        return {
            entry.name: entry.name
            for entry in adapter.list_extensions()
            if get_monitored_key(snapshot, entry.name) in ("", entry.label.monitored_key)
        }
    names: dict[str, str] = {}
    for entry in adapter.list_extensions():
        matches = (name for name, label in snapshot.metadata.labels.items() if label == entry.label)
        if saved_name := next((name for name in matches if name not in names.values()), None):
            names[entry.name] = saved_name
    return names


def matches_stop_trigger(snapshot: Snapshot, monitored_key: str) -> bool:
    """Return whether the saved stop trigger monitored `monitored_key`; True for version 0."""
    return _get_version(snapshot) == 0 or snapshot.metadata.stop_trigger_key == monitored_key


def get_recorded_budget(snapshot: Snapshot) -> bool | None:
    """Return the `legacy_budget` of the run that wrote `snapshot`, or None if it is unknown."""
    if _get_version(snapshot) == 0:
        return True
    metadata = snapshot.metadata
    if metadata.legacy_budget is None and metadata.run and _BUDGET_FLAG in metadata.run.settings:
        return bool(metadata.run.settings[_BUDGET_FLAG])
    return metadata.legacy_budget


def matches_saved_digest(
    snapshot: Snapshot, state: Mapping[str, Any], batches: Sequence[Any]
) -> bool:
    """Return whether the loader `state` from `snapshot` has the digest of `batches`."""
    if _get_version(snapshot) != 1:
        digest = int(state["contents_digest"])
        return bool(digest) and digest == DatasetContents(batches).compute_ordered_digest()

    from torch.utils.data import DataLoader

    from chainer_compat.loader.sampling.index_source import IndexSource
    from chainer_compat.loader.state.migration import compute_version_1_digest
    from chainer_compat.loader.state.schema import EpochPosition
    from chainer_compat.loader.transform import TransformDataset

    # At the end of an epoch, `order_digest` still describes that epoch.
    epoch = max(int(state["epoch"]) - (not state["current_position"]), 0)
    position = EpochPosition(epoch=epoch, shuffled=int(0 <= state["shuffle_from"] <= epoch))
    dataset = TransformDataset(batches, list)
    indices = IndexSource(DataLoader(dataset)).peek_epoch(int(state["seed"]), position)
    return int(state["order_digest"]) == compute_version_1_digest(indices.digest, dataset)


def matches_version_1_batches(adapter: TrainerAdapter, snapshot: Snapshot) -> bool:
    """Return whether `snapshot` has version 1 and its loaders had the batches of `adapter`'s.

    Version 1 has no `DatasetIdentity`, but each loader state has a digest of its last epoch.
    """
    if _get_version(snapshot) != 1:
        return False
    validation = {
        f"{schema.STATE_GROUP}/{k}": v for k, v in adapter.get_validation_iterators().items()
    }
    training = {f"updater/iterator:{k}": v for k, v in adapter.get_iterators().items()}
    for iterators in (validation, training):
        results = {_matches_state(v, snapshot.get_group(path)) for path, v in iterators.items()}
        if results - {None}:
            return False not in results
    return False


def _matches_state(iterator: Any, state: dict[str, Any]) -> bool | None:
    """Return whether `iterator` has the batches that `state` was saved over, or None if unknown."""
    if "first_sentences" in state and hasattr(iterator, "batch_indices"):
        return set(state["first_sentences"]) == {batch[0] for batch in iterator.batch_indices}
    if not (isinstance(iterator, SupportsCheckState) and state.get("epoch_size")):
        return None
    if not state["current_position"]:  # A loader compares its data only within an epoch.
        state |= {"epoch": max(int(state["epoch"]) - 1, 0), "current_position": 1, "overhang": 0}
    try:
        iterator.check_state(state)
    except PositionOutOfRangeError:  # With one batch per epoch, position 1 does not exist.
        return True
    except ValueError:
        return False
    return True


def list_version_1_inexact_reasons(snapshot: Snapshot) -> list[str]:
    """Return the reasons that later versions record in `inexact_reasons`; [] for those versions."""
    if _get_version(snapshot) != 1:
        return []
    loader, reasons = snapshot.get_group(schema.MAIN_ITERATOR_GROUP), []
    if loader.get("world_size", 1) > 2:
        reasons.append("three or more ranks may sum their first gradients in another order")
    if "cuda0" in snapshot.get_group(schema.RANDOM_STATE_GROUP):
        reasons.append("CUDA was used, perhaps without deterministic algorithms")
    if not loader.keys() & {"seed", "first_sentences"}:
        reasons.append(
            "its iterator is not from chainer-compat, and may not repeat its order or augmentation"
        )
    return reasons
