"""A deferred call of one of ESPnet's plot reports, and the file that stores it until it is drawn.

A job file is one line of JSON, followed by the arrays in NumPy's format. It holds no code: the
trainer's own report draws it, in this run or a resumed one.
"""

import copy
import dataclasses
import json
import os
import shutil
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Self

import numpy as np

from chainer_compat.training.output.atomic_write import write_atomically

# The methods that return what a report plots. ESPnet's run the model.
_GETTERS = ("get_attention_weights", "get_ctc_probs", "get_curves")
_SEQUENCES: dict[str, type] = {"list": list, "tuple": tuple}


@dataclasses.dataclass(frozen=True)
class PlotJob:
    """One call of a report's `method`.

    Attributes:
        report_key: Identifies the report across runs; see `get_report_key`.
        step: TensorBoard's step, or None if `method` writes image files.
        submitted_at: The time of the call, which is also the wall time of its TensorBoard events.
    """

    report_key: str
    method: str
    epoch: int
    iteration: int
    step: int | None
    submitted_at: float

    def write(self, path: Path, weights: Any) -> None:
        """Store this job at `path`, or raise a TypeError if `weights` are not plain host data."""
        arrays: list[np.ndarray] = []
        header = json.dumps([dataclasses.asdict(self), _encode_weights(weights, arrays)])
        path.parent.mkdir(exist_ok=True)
        temporary = path.with_suffix(".partial")
        with temporary.open("wb") as file:  # Without fsync, for which the trainer would wait.
            file.write(header.encode() + b"\n")
            for array in arrays:
                np.save(file, array, allow_pickle=False)
        temporary.replace(path)

    @classmethod
    def read(cls, path: Path) -> tuple[Self, Any]:
        """Return the job at `path` and its weights."""
        with path.open("rb") as file:
            fields, structure = json.loads(file.readline())
            return cls(**fields), _decode_weights(structure, file)


def get_report_key(report: Any, output_directory: str) -> str:
    """Return the directory of `report`, relative to `output_directory`, and its utterance IDs."""
    return json.dumps([os.path.relpath(report.outdir, output_directory), *dict(report.data)])


def compute_weights(report: Any) -> Any:
    """Run the model's forward pass for `report`, and return what it plots."""
    return next(getattr(report, name) for name in _GETTERS if hasattr(report, name))()


def copy_with_weights(report: Any, weights: Any) -> Any:
    """Return a copy of `report` that plots `weights` and does not run the model."""
    report = copy.copy(report)
    vars(report).update(dict.fromkeys(_GETTERS, lambda: weights))
    return report


def draw_job(path: Path, report: Any, summary_writer: Any) -> None:
    """Draw the job at `path` in its staging directory, and move the files to `report.outdir`.

    Events stay in the staging directory, in a file written by the class of `summary_writer`.
    """
    (job, weights), staging = PlotJob.read(path), get_staging_directory(path)
    destination, report = Path(report.outdir), copy_with_weights(report, weights)
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir()
    report.outdir = str(staging)
    if job.step is not None:
        with type(summary_writer)(str(staging)) as writer:
            add_figure = partial(writer.add_figure, walltime=job.submitted_at)
            getattr(report, job.method)(SimpleNamespace(add_figure=add_figure), job.step)
        return
    getattr(report, job.method)(SimpleNamespace(updater=job))
    for source in sorted(filter(Path.is_file, staging.rglob("*"))):
        write_atomically(destination / source.relative_to(staging), partial(shutil.move, source))


def get_staging_directory(path: Path) -> Path:
    return path.with_suffix(".staging")


def remove_job(path: Path) -> None:
    shutil.rmtree(get_staging_directory(path), ignore_errors=True)
    path.unlink(missing_ok=True)


def _encode_weights(value: Any, arrays: list[np.ndarray]) -> Any:
    """Return the structure of `value` as JSON data, and append its arrays to `arrays`."""
    if type(value) is np.ndarray and not value.dtype.hasobject:
        arrays.append(value)
        return None
    if isinstance(value, str):
        return value
    if isinstance(value, dict):
        return ["dict", *(_encode_weights(item, arrays) for item in value.items())]
    if type(value) in _SEQUENCES.values():
        return [type(value).__name__, *(_encode_weights(item, arrays) for item in value)]
    raise TypeError(f"weights must be NumPy arrays, got {type(value).__name__}")


def _decode_weights(structure: Any, file: Any) -> Any:
    if structure is None:
        return np.lib.format.read_array(file, allow_pickle=False)
    if isinstance(structure, str):
        return structure
    items: Iterable[Any] = [_decode_weights(item, file) for item in structure[1:]]
    return {**_SEQUENCES, "dict": dict}[structure[0]](items)
