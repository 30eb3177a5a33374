"""Building a sampler and iterating one epoch, beside S3PRL's and SpeechBrain's own code."""

from collections import deque
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from chainer_compat import samplers
from tests.samplers.originals import load_s3prl, load_speechbrain
from tools.benchmarks.harness import compare_times, measure_median_seconds

# Takes the module that holds the classes, and the items' lengths.
SamplerFactory = Callable[[Any, list[int]], Iterable[Any]]

BATCH_SIZE = 32
MAX_LENGTH = 1500


def make_slice_factory(**options: bool) -> SamplerFactory:
    return lambda module, lengths: module.SortedSliceSampler(
        lengths, BATCH_SIZE, MAX_LENGTH, **options
    )


def make_bucketing_factory(**options: bool) -> SamplerFactory:
    return lambda module, lengths: module.SortedBucketingSampler(
        lengths, BATCH_SIZE, MAX_LENGTH, **options
    )


def make_random_factory(**options: bool) -> SamplerFactory:
    return lambda module, lengths: module.ReproducibleRandomSampler(lengths, **options)


def make_concat_sampler(module: Any, lengths: list[int]) -> Iterable[Any]:
    parts = [module.ReproducibleRandomSampler(range(len(lengths) * n // 4)) for n in (1, 3)]
    return module.ConcatDatasetBatchSampler(parts, [BATCH_SIZE // 4, BATCH_SIZE * 3 // 4])


def make_distributed_wrapper(module: Any, lengths: list[int]) -> Iterable[Any]:
    return module.DistributedSamplerWrapper(lengths, num_replicas=4, rank=1)


def make_custom_factory(**options: Any) -> SamplerFactory:
    return lambda module, lengths: module.CustomBatchSampler(
        {"xlen": lengths, "ylen": lengths}, **options
    )


def make_discourse_sampler(module: Any, lengths: list[int]) -> Iterable[Any]:
    turns = np.arange(len(lengths)) % 20
    table = {"n_prev_utt": turns, "n_utt_in_session": np.full_like(turns, 20)}
    return module.CustomBatchSampler(table, batch_size=BATCH_SIZE, discourse_aware=True)


def make_subsets_sampler(module: Any, lengths: list[int]) -> Iterable[Any]:
    return module.SubsetsBatchSampler(np.arange(len(lengths)).reshape(-1, 100), BATCH_SIZE)


SLICES = {
    "slice": make_slice_factory(),
    "slice, shuffled inside": make_slice_factory(in_batch_shuffle=True),
}
BUCKETS = {
    "bucketing": make_bucketing_factory(),
    "bucketing, shuffled": make_bucketing_factory(shuffle=True),
    "bucketing, shuffled inside too": make_bucketing_factory(shuffle=True, in_batch_shuffle=True),
}
SPEECHBRAIN = {
    "random": make_random_factory(),
    "random, with replacement": make_random_factory(replacement=True),
    "concat": make_concat_sampler,
    "distributed wrapper": make_distributed_wrapper,
}
WITHOUT_PEER = {
    "custom, dynamic": make_custom_factory(batch_size=BATCH_SIZE, dynamic_batching=True),
    "custom, frames, shuffled": make_custom_factory(
        batch_size=30_000, batch_size_type="frame", shuffle_bucket=True
    ),
    "custom, past sort_stop_epoch": make_custom_factory(batch_size=BATCH_SIZE, sort_stop_epoch=0),
    "custom, long-form": make_custom_factory(longform_max_n_frames=4000),
    "custom, discourse": make_discourse_sampler,
    "subsets of 100": make_subsets_sampler,
    "subset, sequential": lambda module, lengths: module.SubsetSequentialSampler(lengths),
}


def draw_lengths(count: int) -> list[int]:
    return np.random.default_rng(count).integers(100, 2000, count).tolist()


def make_epoch_runner(
    build: SamplerFactory, module: Any, lengths: list[int], times: int = 1
) -> Callable[[], object]:
    # Not list(), which asks for len() too: S3PRL would pay for a second pass.
    return lambda: [deque(build(module, lengths), maxlen=0) for _ in range(times)]


def compare_with_peer(
    peer: str,
    cases: dict[str, SamplerFactory],
    count: int,
    min_ratio: float,
    rounds: int = 5,
    times: int = 1,
) -> None:
    modules = {
        "ours": samplers,
        peer: {"S3PRL": load_s3prl, "SpeechBrain": load_speechbrain}[peer](),
    }
    lengths = draw_lengths(count)
    for name, build in cases.items():
        contenders = {
            contender: make_epoch_runner(build, module, lengths, times)
            for contender, module in modules.items()
        }
        repeats = f", {times} times" if times > 1 else ""
        compare_times(f"{name}, {count:,} items{repeats}", contenders, min_ratio, rounds)


def time_scaling(cases: dict[str, SamplerFactory]) -> None:
    tables = {f"{count:,}": draw_lengths(count) for count in (10_000, 100_000, 1_000_000)}
    for name, build in cases.items():
        function = {
            size: make_epoch_runner(build, samplers, lengths) for size, lengths in tables.items()
        }
        cells = [
            f"{size}: {seconds / len(tables[size]) * 1e9:.0f}"
            for size, seconds in measure_median_seconds(function, rounds=3).items()
        ]
        print(f"{name + ', ns an item':<52} {' | '.join(cells)}", flush=True)


def make_loader_factory(name: str, shape: tuple[int, ...], scale: int) -> SamplerFactory:
    signal = torch.rand(2000 * scale, *shape)

    def build(module: Any, lengths: list[int]) -> Iterable[Any]:
        dataset = module.DynamicItemDataset({f"u{i}": {"n": n} for i, n in enumerate(lengths)})
        dataset.add_dynamic_item(lambda n: signal[: n * scale], "n", name)
        dataset.add_dynamic_item(lambda n: torch.arange(n // 20), "n", "tokens")
        dataset.set_output_keys(["id", "n", name, "tokens"])
        return module.make_dataloader(dataset, batch_size=BATCH_SIZE, shuffle=True)

    return build


def run_suite(directory: Path) -> None:
    # One small epoch is over in a tenth of a millisecond, too soon to time alone.
    compare_with_peer("S3PRL", SLICES | BUCKETS, 1000, min_ratio=2, times=50)
    compare_with_peer("S3PRL", {"slice": make_slice_factory()}, 50_000, min_ratio=100, rounds=1)
    for count in (50_000, 1_000_000):
        compare_with_peer("S3PRL", BUCKETS, count, min_ratio=2, rounds=3)
    compare_with_peer("SpeechBrain", SPEECHBRAIN, 1000, min_ratio=1, times=50)
    compare_with_peer("SpeechBrain", SPEECHBRAIN, 1_000_000, min_ratio=1)
    loaders = {
        "make_dataloader, features": make_loader_factory("feats", (80,), scale=1),
        "make_dataloader, audio": make_loader_factory("wav", (), scale=160),
        "make_dataloader, short vectors": make_loader_factory("pitch", (), scale=1),
    }
    compare_with_peer("SpeechBrain", loaders, 640, min_ratio=1)
    time_scaling(SLICES | BUCKETS | SPEECHBRAIN | WITHOUT_PEER)
