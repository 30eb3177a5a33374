"""Chainer's `PlotReport`, divided so that the plot queue can draw its curves."""

import copy
import os
from types import SimpleNamespace
from typing import Any

import numpy as np


def is_plain_report(report: Any) -> bool:
    """Return whether `report` is a `PlotReport` that only Chainer's own code draws."""
    from chainer.training.extensions import PlotReport

    return (
        type(report) is PlotReport
        and report._postprocess is None
        and report._x_key in ("epoch", "iteration")
        and report._y_keys is not None
        and not {"epoch", "iteration"} & set(report._y_keys)
        and isinstance(report._file_name, str)
        and not os.path.dirname(report._file_name)
    )


class CurvePlot:
    """Draws a `PlotReport`, and has the attributes of ESPnet's reports that `plot_jobs` uses.

    Attributes:
        outdir: The directory of the image.
        data: The key that identifies this plot in `outdir`.
    """

    def __init__(self, report: Any, output_directory: str) -> None:
        self.report, self.outdir, self.data = report, output_directory, {report._file_name: None}

    def record_values(self, trainer: Any) -> bool:
        """Update `report` as its own call would, and return whether that call would draw."""
        report, observation = self.report, trainer.observation
        report._summary.add({key: observation[key] for key in report._y_keys if key in observation})
        if not report._trigger(trainer):
            return False
        position = getattr(trainer.updater, report._x_key)
        means = report._summary.compute_mean()
        for key in filter(means.__contains__, report._y_keys):
            report._data[key].append((position, float(means[key])))
        report._init_summary()
        return True

    def get_curves(self) -> dict[str, np.ndarray]:
        return {key: np.array(points) for key, points in self.report._data.items()}

    def draw_curves(self, trainer: Any) -> None:
        """Have Chainer draw `get_curves()` in `outdir`, with a copy that receives no new value."""
        report = copy.copy(self.report)
        report._data = self.get_curves()
        report._init_summary()
        context = {"observation": {}, "is_before_training": True, "out": self.outdir}
        report(SimpleNamespace(updater=trainer.updater, **context))
