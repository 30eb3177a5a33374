"""`chainer-compat demo`."""

import contextlib
import dataclasses
import importlib
import importlib.util
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from chainer_compat.cli.output import print_json


def demo(
    out: Annotated[
        Path | None, typer.Option(help="Keep the corpus and snapshots in this new directory.")
    ] = None,
    plain: Annotated[
        bool, typer.Option("--plain", help="Use a plain PyTorch loop instead of Chainer.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
) -> None:
    """Train a small model, stop it mid-epoch, resume it, and compare with an uninterrupted run.

    Example: chainer-compat demo --out demo
    """
    if out is not None:
        out.mkdir(parents=True, exist_ok=True)
        if any(out.iterdir()):
            raise ValueError(f"{out} is not empty; give --out a new directory")

    from chainer_compat.demo.comparison import compare_runs

    with_chainer = not plain and importlib.util.find_spec("chainer") is not None
    recipe = importlib.import_module(
        f"chainer_compat.demo.{'with_chainer' if with_chainer else 'without_chainer'}"
    )
    with tempfile.TemporaryDirectory() if out is None else contextlib.nullcontext(out) as directory:
        result = compare_runs(recipe.train_model, Path(directory))

    if as_json:
        print_json({"chainer": with_chainer, **dataclasses.asdict(result)})
    else:
        if not with_chainer and not plain:
            print("Chainer is not installed; `chainer-compat install-chainer` installs it.")
        loop = "under Chainer's Trainer" if with_chainer else "in a plain PyTorch loop"
        print(f"Trained {loop}, with SpecAugment, on a compressed ark and HDF5 features.")
        print(
            f"Stopped at epoch {result.stopped_at_epoch:.2f}; resumed from {result.resumed_from}."
        )
        print("Loss by epoch:", ", ".join(f"{loss:.3f}" for loss in result.epoch_losses))
        for name, equal in (("Losses", result.losses_equal), ("Weights", result.weights_equal)):
            verdict = "equal an uninterrupted run's, bit for bit" if equal else "DIFFER on resuming"
            print(f"{name} {verdict}.")
    if not result.passed:
        raise typer.Exit(1)
