"""Support for loader states of format version 1."""

from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec.structs import replace
from torch.utils.data import IterableDataset, Subset

from chainer_compat.loader.digests import compute_digest
from chainer_compat.loader.state.schema import EpochPosition, SavedLoaderState
from chainer_compat.loader.transform import TransformDataset

_SAMPLED_ITEM_COUNT = 32
VERSION_1_KEYS = [
    *("epoch", "current_position", "seed", "shuffle_from", "passes", "rank", "world_size"),
    *("overhang", "shards", "kept_sorted", "stream_workers", "data_size", "epoch_size"),
    *("order_digest", "sampler_state"),
]


def migrate_fields(fields: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    """Return `fields` with every key of the current format, which `defaults` has."""
    if fields.get("format_version") != 1:
        return fields
    shuffle_from, epoch = (msgspec.convert(fields[key], int) for key in ("shuffle_from", "epoch"))
    return defaults | fields | {"shuffled": int(0 <= shuffle_from <= epoch)}


def convert_epochs_to_loops(saved: SavedLoaderState, in_pass: bool) -> SavedLoaderState:
    """Convert a SaveableDataLoader's state that counts `for` loops as epochs."""
    position = saved.training
    loop = position if position.current_position else None
    if loop is None and in_pass:  # Saved inside the loop, after its last batch.
        loop = EpochPosition(current_position=1, epoch_size=1)
    state = replace(saved.state, loop_count=position.epoch + (position.current_position > 0))
    training = EpochPosition(data_size=position.data_size)
    return replace(saved, state=state, training=training, loop=loop)


def has_same_digests(saved: EpochPosition, current: EpochPosition, dataset: Any) -> bool:
    """Compare the digests as the version of `saved` defines them. Version 1 has only one."""
    if not saved.contents_digest:
        return saved.order_digest == compute_version_1_digest(current.order_digest, dataset)
    same_order = saved.order_digest == current.order_digest
    return same_order and saved.contents_digest == current.contents_digest


def compute_version_1_digest(order_digest: int, dataset: Any) -> int:
    """Combine the current format's `order_digest` with a sample of the batches of `dataset`."""
    if isinstance(dataset, IterableDataset):
        return order_digest
    return compute_digest(order_digest, _compute_sampled_digest(dataset))


def _compute_sampled_digest(dataset: Any) -> int:
    if isinstance(dataset, Subset):
        indices = _sample_items(dataset.indices)
        return compute_digest(indices, _compute_sampled_digest(dataset.dataset))
    if not isinstance(dataset, TransformDataset) or not isinstance(dataset.data, Sequence):
        return 0
    utterance_ids = [
        [entry[0] for entry in batch if type(entry) is tuple and entry and type(entry[0]) is str]
        for batch in _sample_items(dataset.data)
        if isinstance(batch, list)
    ]
    return compute_digest(ascii(utterance_ids))


def _sample_items(items: Sequence[Any]) -> list[Any]:
    return [items[i] for i in range(0, len(items), max(1, len(items) // _SAMPLED_ITEM_COUNT))]
