"""The transducer loss beside `log_softmax` alone, each with its backward pass."""

import multiprocessing
import resource
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import torch

from chainer_compat.legacy.fallbacks.warprnnt_pytorch import rnnt_loss
from tools.benchmarks.harness import compare_times, report_costs

# Utterances, frames, labels and vocabulary.
SIZES = ((16, 400, 60, 500), (32, 150, 120, 50), (4, 50, 10, 30))


def run_transducer_loss(acts: torch.Tensor) -> object:
    batch, frames, positions, vocabulary = acts.shape
    labels = torch.randint(1, vocabulary, (batch, positions - 1))
    lengths = (torch.full((batch,), length) for length in (frames, positions - 1))
    return torch.autograd.grad(rnnt_loss(acts, labels, *lengths, fastemit_lambda=0.001), acts)


def run_log_softmax(acts: torch.Tensor) -> object:
    # The logits serve as the incoming gradient, so the peer allocates none.
    return torch.autograd.grad(acts.log_softmax(3), acts, acts.detach())


CONTENDERS = {"ours": run_transducer_loss, "log_softmax": run_log_softmax}


def make_logits(batch: int, frames: int, labels: int, vocabulary: int) -> torch.Tensor:
    return torch.randn(batch, frames, labels + 1, vocabulary, requires_grad=True)


def measure_peak_megabytes(name: str) -> float:
    """Return how much the contender `name` raises the peak memory beyond the logits."""
    acts = make_logits(*SIZES[0])
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    CONTENDERS[name](acts)
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024


def run_suite(directory: Path) -> None:
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        peaks = dict(zip(CONTENDERS, pool.map(measure_peak_megabytes, CONTENDERS), strict=True))
    report_costs("peak memory, 16 x 400 x 60 x 500", peaks, "MB", min_ratio=1 / 3)
    for size in SIZES:
        acts = make_logits(*size)
        function = {name: partial(contender, acts) for name, contender in CONTENDERS.items()}
        compare_times(
            " x ".join(map(str, size)), function, min_ratio=1 / 3 if size == SIZES[0] else None
        )
