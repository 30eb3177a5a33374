"""Pinned memory, and workers that are forked after CUDA has been initialized."""

from argparse import Namespace
from functools import partial
from pathlib import Path

import torch

import chainer_compat as cc
from tests.legacy import recipes
from tools.gpu_checks.cases import run_cases


def run_check(directory: Path, options: Namespace) -> list[str]:
    recipes.write_corpora(directory, [("train", 200)], frames=(200, 400), features=83)
    device = torch.device("cuda" if options.gpu_count else "cpu")
    cases = {
        f"num_workers={count}, pin_memory={pins}": partial(
            compare_batches, directory, device, num_workers=count, pin_memory=pins
        )
        for count in (0, 2)
        for pins in ([False, True] if options.gpu_count else [False])
    }
    return run_cases(cases, options.match)


def make_loader(directory: Path, **loader_options: object) -> cc.ChainerDataLoader:
    batches = cc.make_batchset(cc.load_manifest(directory / "asr_train.json"), batch_size=8)
    load = cc.LoadInputsAndTargets(
        preprocess_conf=str(directory / "specaug.yaml"), preprocess_args={"train": True}
    )
    dataset = cc.TransformDataset(batches, cc.Transform(cc.PadConverter(), load))
    return cc.ChainerDataLoader(dataset, batch_size=None, shuffle=True, seed=1, **loader_options)


def compare_batches(directory: Path, device: torch.device, **loader_options: object) -> None:
    """Asynchronous copies behind a busy device must survive the reuse of the loader's buffers."""
    matrix = torch.ones((4096, 4096) if device.type == "cuda" else (1, 1), device=device)
    copies = []
    with make_loader(directory, **loader_options) as loader:
        while loader.epoch < 3:
            batch = loader.next()
            if loader.pin_memory:
                assert all(tensor.is_pinned() for tensor in batch)
            matrix @ matrix
            copies.append([tensor.to(device, non_blocking=True, copy=True) for tensor in batch])
    with make_loader(directory) as reference:
        for copy in copies:
            pairs = zip(copy, reference.next(), strict=True)
            assert all(torch.equal(actual.cpu(), expected) for actual, expected in pairs)
