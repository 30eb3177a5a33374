"""Identifying an iterator's dataset without running its transform, to detect changed data."""

from collections.abc import Mapping
from typing import Any
from weakref import WeakKeyDictionary

from chainer_compat.core.dataset_digest import (
    DatasetContents,
    compute_dataset_digest,
    unwrap_transforms,
)
from chainer_compat.training.snapshot.schema import DatasetIdentity, FileIdentity
from chainer_compat.training.state import dataset_fingerprints, file_identity
from chainer_compat.training.state.object_graph import compute_checksum, iter_reachable

# By iterator name.
_Identities = Mapping[str, DatasetIdentity]

# The identities that each owner has computed, with their datasets, by `id(dataset)`.
_cache = WeakKeyDictionary[object, dict[int, tuple[Any, DatasetIdentity | None]]]()


def get_dataset(iterator: Any) -> Any:
    """Return the dataset of `iterator`, or None if it exposes none."""
    if (dataset := getattr(iterator, "dataset", None)) is None:  # ESPnet's ChainerDataLoader.
        return getattr(getattr(iterator, "loader", None), "dataset", None)
    return dataset


def identify_datasets(
    iterators: Mapping[str, Any], owner: object = None
) -> dict[str, DatasetIdentity]:
    """Return the identity of the dataset of each of `iterators` that exposes one.

    Calls with the same `owner`, such as a trainer, read each dataset only once.
    """
    cache = {} if owner is None else _cache.setdefault(owner, {})
    identities = {}
    for name, iterator in iterators.items():
        if (dataset := get_dataset(iterator)) is None:
            continue
        if id(dataset) not in cache:
            cache[id(dataset)] = dataset, _identify_dataset(dataset)
        if identity := cache[id(dataset)][1]:
            identities[name] = identity
    return identities


def _identify_dataset(dataset: Any) -> DatasetIdentity | None:
    fingerprint = None
    digest: int | None
    is_conclusive, size = True, 0  # Batching may change the size of a dataset of utterances.
    if indexed := dataset_fingerprints.fingerprint_indexed_batches(unwrap_transforms(dataset)):
        digest, fingerprint = indexed
    elif (digest := compute_dataset_digest(dataset)) is not None:
        utterances = DatasetContents(dataset).iter_utterances()
        fingerprint = dataset_fingerprints.fingerprint_utterances(utterances)
    elif values := dataset_fingerprints.sample_values(dataset):
        is_conclusive = not any(isinstance(value, str) for value in values)
        digest, size = compute_checksum(sorted(map(compute_checksum, values))), _get_size(dataset)
    else:
        return None
    full_digest, sample = fingerprint or (dataset_fingerprints.digest_values(dataset), {})
    files = _identify_config_files(dataset)
    return DatasetIdentity(digest, is_conclusive, size, full_digest, sample, files)


def _get_size(dataset: Any) -> int:
    try:
        return len(dataset)
    except (NotImplementedError, TypeError):  # An iterable dataset.
        return 0


def _identify_config_files(dataset: Any) -> dict[str, FileIdentity]:
    """Identify the files in the config of each `Transformation` of `dataset`, ESPnet's included."""
    configs = [
        value
        for _, (name, value, _) in iter_reachable(dataset)
        if name == "conf" and isinstance(value, dict) and "process" in value
    ]
    paths = dict.fromkeys(file_identity.iter_strings(configs))
    return {path: identity for path in paths if (identity := file_identity.identify_file(path))}


def is_same_data(saved: _Identities, current: _Identities) -> bool | None:
    """Return whether the iterators in both mappings have the same data, or None if unknown."""
    if describe_change(saved, current):
        return False
    names = saved.keys() & current.keys()
    return True if names and all(saved[n].digest == current[n].digest for n in names) else None


def describe_change(saved: _Identities, current: _Identities) -> str | None:
    """Describe the first definite change in the data of an iterator that is in both mappings."""
    names = sorted(saved.keys() & current.keys())
    return next(filter(None, (_compare_identities(saved[n], current[n]) for n in names)), None)


def _compare_identities(old: DatasetIdentity, new: DatasetIdentity) -> str | None:
    has_other_sample = old.digest != new.digest and old.is_conclusive
    if has_other_sample or old.size != new.size or old.full_digest not in (None, new.full_digest):
        return "it has other items, tokens or shapes"
    if old.full_digest is None:  # Then it has no feature sample and no files either.
        return None
    if uttid := dataset_fingerprints.find_changed_features(old.feature_sample, new.feature_sample):
        return f"utterance {uttid} has other feature values"
    if len(old.files) != len(new.files):
        return f"its preprocessing read {list(old.files)} and now reads {list(new.files)}"
    for old_file, (path, new_file) in zip(old.files.values(), new.files.items(), strict=True):
        if not file_identity.is_same_file(old_file, new_file):
            return f"{path} has other contents"
    return None
