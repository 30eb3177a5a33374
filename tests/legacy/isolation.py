"""Calling a function in a process that has neither imported ESPnet nor called `enable()`."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest


def _preload_modules():
    import torch

    import chainer_compat.corpus
    import chainer_compat.loader  # noqa: F401

    torch.set_num_threads(1)
    torch.optim.SGD([torch.zeros(1)])  # The first optimizer imports much of torch.


def run_in_fork(function, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *args).result()


@pytest.fixture(scope="module")
def run_isolated():
    """Run each call in a fork of one preloaded process, which saves seconds of imports."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _preload_modules) as pool:
        yield lambda function, *args: pool.submit(run_in_fork, function, *args).result()
