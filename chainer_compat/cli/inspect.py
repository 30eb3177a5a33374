"""`chainer-compat inspect`."""

import math
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from chainer_compat.cli.output import escape_unprintable, print_json

if TYPE_CHECKING:
    from chainer_compat.training.resume.summary import SnapshotSummary


def inspect(
    snapshot: Annotated[Path, typer.Argument(help="A torch, NPZ or HDF5 snapshot.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show a snapshot's progress, and whether resuming from it will be exact.

    \b
    Example:
      chainer-compat inspect exp/train/results/snapshot.ep.12
    """
    from chainer_compat.training.resume.summary import summarize_snapshot

    summary = summarize_snapshot(snapshot)
    if as_json:
        # JSON has no NaN, which a diverged run's best loss can be.
        best = {name: v if math.isfinite(v) else None for name, v in summary.best_values.items()}
        print_json({"path": str(snapshot), **asdict(summary), "best_values": best})
        return
    rows = [("snapshot", f"{snapshot} ({summary.format})"), *_make_rows(summary)]
    for name, value in rows:
        print(f"{name:<14}{escape_unprintable('not saved' if value is None else value)}")


def _make_rows(summary: "SnapshotSummary") -> list[tuple[str, object]]:
    position: object = summary.position
    if position == 0:
        position = "0 (between epochs)"
    elif position and summary.epoch_size:
        position = f"{position} of {summary.epoch_size} batches"
    shuffling = {True: "on", False: "off", None: None}[summary.shuffling]
    if summary.epoch is not None and (summary.shuffle_from_epoch or 0) > summary.epoch:
        shuffling = "on from the next epoch"
    best = [("best", f"{name} = {value:.6g}") for name, value in summary.best_values.items()]
    return [
        ("epoch", summary.epoch),
        ("iteration", summary.iteration),
        ("position", position),
        ("shuffling", shuffling),
        *(best or [("best", "none")]),
        ("exact resume", "yes" if summary.exact else f"no: {'; '.join(summary.why_not_exact)}"),
    ]
