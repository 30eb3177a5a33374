"""SpeechBrain's `make_dataloader` and `distributed_loader_specifics`."""

import os
import warnings
from collections.abc import Mapping
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from chainer_compat.loader.sampling.nested_samplers import list_nested_samplers
from chainer_compat.samplers.distributed_wrapper import DistributedSamplerWrapper
from chainer_compat.samplers.reproducible import DEFAULT_SEED, ReproducibleRandomSampler
from chainer_compat.samplers.speechbrain.dynamic_dataset import DynamicItemDataset
from chainer_compat.samplers.speechbrain.interop import find_speechbrain_attribute
from chainer_compat.samplers.speechbrain.padded_batch import PaddedBatch
from chainer_compat.samplers.speechbrain.saveable import SaveableDataLoader
from chainer_compat.samplers.validation import resolve_replicas_and_rank


def make_dataloader(dataset: Any, **loader_kwargs: Any) -> DataLoader[Any]:
    """Return a SaveableDataLoader, or for an IterableDataset a plain DataLoader.

    Args:
        dataset: A DynamicItemDataset, this package's or SpeechBrain's, is collated by PaddedBatch.
        loader_kwargs: DataLoader's arguments. `shuffle=True` becomes a ReproducibleRandomSampler,
            whose `set_epoch` the caller must call for each new order.

    Example:
        >>> dataset = DynamicItemDataset({"utt1": {}, "utt2": {}}, output_keys=["id"])
        >>> next(iter(make_dataloader(dataset, batch_size=2))).id
        ['utt1', 'utt2']
    """
    upstream_class = find_speechbrain_attribute("dataio.dataset", "DynamicItemDataset")
    if isinstance(dataset, (DynamicItemDataset, upstream_class or ())):
        loader_kwargs.setdefault("collate_fn", PaddedBatch)
    if isinstance(dataset, IterableDataset):
        return DataLoader(dataset, **loader_kwargs)
    if loader_kwargs.pop("shuffle", False):
        for name in ("sampler", "batch_sampler"):
            if loader_kwargs.get(name) is not None:
                raise ValueError(f"shuffle=True cannot be combined with a {name}")
        # SpeechBrain's `seed_everything` sets this variable.
        seed = os.environ.get("SB_GLOBAL_SEED", DEFAULT_SEED)
        loader_kwargs["sampler"] = ReproducibleRandomSampler(dataset, seed)
    return SaveableDataLoader(dataset, **loader_kwargs)


def distributed_loader_specifics(
    distributed_launch: bool, rank: int, dataset: Any, loader_kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    """Return a copy of `loader_kwargs` with a sampler that reads only `rank`'s shard of `dataset`.

    If `distributed_launch` is false, the copy is unchanged.

    Example:
        kwargs = distributed_loader_specifics(True, rank, dataset, {"batch_size": 8})
        loader = make_dataloader(dataset, **kwargs)
    """
    kwargs = dict(loader_kwargs)
    if not distributed_launch:
        return kwargs
    if isinstance(dataset, IterableDataset):
        warnings.warn("an IterableDataset must shard itself among the ranks", stacklevel=2)
        return kwargs
    is_batched = kwargs.get("sampler") is None and kwargs.get("batch_sampler") is not None
    name = "batch_sampler" if is_batched else "sampler"
    sampler = kwargs.get(name)
    if any(getattr(member, "num_replicas", 1) > 1 for member in list_nested_samplers(sampler)):
        return kwargs  # Sharding a shard again would drop most of the data.
    num_replicas, rank = resolve_replicas_and_rank(rank=rank)
    shuffle, drop_last = bool(kwargs.get("shuffle")), bool(kwargs.get("drop_last"))
    sampler_class = DistributedSampler if sampler is None else DistributedSamplerWrapper
    source = dataset if sampler is None else sampler
    kwargs[name] = sampler_class(source, num_replicas, rank, shuffle=shuffle, drop_last=drop_last)
    kwargs["shuffle"] = False
    if is_batched:
        kwargs.pop("drop_last", None)  # DataLoader rejects `drop_last` with a batch sampler.
    return kwargs
