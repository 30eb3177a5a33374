"""The samplers of S3PRL, neural_sp and SpeechBrain, and SpeechBrain's loading helpers."""

from chainer_compat.samplers.concat import ConcatDatasetBatchSampler
from chainer_compat.samplers.custom_batch import CustomBatchSampler
from chainer_compat.samplers.distributed_wrapper import DistributedSamplerWrapper
from chainer_compat.samplers.length_sorted import SortedBucketingSampler, SortedSliceSampler
from chainer_compat.samplers.reproducible import ReproducibleRandomSampler
from chainer_compat.samplers.speechbrain.dataloader import (
    distributed_loader_specifics,
    make_dataloader,
)
from chainer_compat.samplers.speechbrain.dynamic_dataset import DynamicItemDataset
from chainer_compat.samplers.speechbrain.padded_batch import PaddedBatch, PaddedData
from chainer_compat.samplers.speechbrain.saveable import SaveableDataLoader
from chainer_compat.samplers.subsets import SubsetsBatchSampler, SubsetSequentialSampler

__all__ = [
    "ConcatDatasetBatchSampler",
    "CustomBatchSampler",
    "DistributedSamplerWrapper",
    "DynamicItemDataset",
    "PaddedBatch",
    "PaddedData",
    "ReproducibleRandomSampler",
    "SaveableDataLoader",
    "SortedBucketingSampler",
    "SortedSliceSampler",
    "SubsetSequentialSampler",
    "SubsetsBatchSampler",
    "distributed_loader_specifics",
    "make_dataloader",
]
