"""The figure of `chainer-compat batches --plot`."""

import math
import warnings
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, StrMethodFormatter

from chainer_compat.cli.batches.statistics import BatchCost, BatchStatistics

DATA_COLOR, PADDING_COLOR, LIMIT_COLOR = "#3a76af", "#f5a742", "#c0282d"
MAX_BARS = 60


def save_plot(statistics: BatchStatistics, title: str, path: Path) -> None:
    costs, kwargs = statistics.select_costs(), statistics.batchset_kwargs
    figure = Figure(figsize=(11, 5.4 + 2.6 * len(costs)), dpi=110, layout="constrained")
    figure.suptitle(title, parse_math=False)
    grid = figure.add_gridspec(len(costs) + 2, 2, height_ratios=[4, *[5] * len(costs), 3])

    by_length = statistics.count == "seq" and not statistics.is_shuffled
    for cell, side, column, (name, limit) in (
        (grid[0, 0], "Input", statistics.inputs, ("maxlen-in", kwargs["max_length_in"])),
        (grid[0, 1], "Output", statistics.outputs, ("maxlen-out", kwargs["max_length_out"])),
    ):
        axes = figure.add_subplot(cell)
        _draw_lengths(axes, side, column.lengths)
        if by_length and 0 < limit <= column.lengths.max():
            axes.axvline(limit, color=LIMIT_COLOR, linestyle="--", label=f"{name} {limit:,}")
            axes.legend(loc="upper right")

    for row, cost in enumerate(costs, 1):
        _draw_cost(figure.add_subplot(grid[row, :]), cost)
    axes = figure.add_subplot(grid[-1, :])
    _fill_per_batch(axes, statistics.plan.sizes, DATA_COLOR)
    if statistics.count == "seq":
        _draw_limit(axes, "batch size", kwargs["batch_size"])
        _add_legend(axes)
    _label_axes(axes, "Utterances per batch", "batch, in the order made", "utterances")
    figure.align_ylabels()

    # The title holds a path, whose characters the font may lack; that warning is not useful.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(path, format=path.suffix[1:] or "png")


def _draw_lengths(axes: Axes, side: str, lengths: np.ndarray) -> None:
    shortest, longest = int(lengths.min()), int(lengths.max())
    # The bar width is an integer, so that every bar covers the same number of lengths.
    width = math.ceil((longest - shortest + 1) / MAX_BARS)
    edges = np.arange(shortest, longest + width + 1, width) - 0.5
    counts, _ = np.histogram(lengths, edges)
    axes.stairs(counts, edges, fill=True, color=DATA_COLOR)
    # Mark the longest utterance: it decides peak memory, and its bar is too low to see.
    axes.plot(longest, 0, "^", color="black", clip_on=False)
    title = f"{side} lengths: median {np.median(lengths):,.0f}, longest {longest:,} (▲)"
    _label_axes(axes, title, "frames or tokens", "utterances")


def _draw_cost(axes: Axes, cost: BatchCost) -> None:
    _fill_per_batch(axes, cost.padded, PADDING_COLOR, f"padding ({cost.padding:.1%})")
    _fill_per_batch(axes, cost.unpadded, DATA_COLOR, "data")
    if cost.budget:
        _draw_limit(axes, "budget", cost.budget)
    if cost.budget and (over := np.flatnonzero(cost.padded > cost.budget)).size:
        label = f"{over.size:,} over budget"
        axes.plot(over, cost.padded[over], "o", color=LIMIT_COLOR, ms=4, clip_on=False, label=label)
    else:
        largest = cost.padded.argmax()
        label = f"largest {cost.padded[largest]:,.0f}"
        axes.plot(largest, cost.padded[largest], "v", color="black", clip_on=False, label=label)
    _add_legend(axes)
    _label_axes(axes, f"Padded {cost.unit} per batch", "", cost.unit)


def _draw_limit(axes: Axes, name: str, limit: int) -> None:
    axes.axhline(limit, color=LIMIT_COLOR, linestyle="--", label=f"{name} {limit:,}")


def _add_legend(axes: Axes) -> None:
    axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=4, frameon=False, borderaxespad=0)


def _fill_per_batch(axes: Axes, heights: np.ndarray, color: str, label: str = "") -> None:
    edges = np.arange(len(heights) + 1) - 0.5
    axes.fill_between(edges, np.append(heights, 0), step="post", color=color, lw=0, label=label)
    axes.set_xlim(edges[0], edges[-1])


def _label_axes(axes: Axes, title: str, xlabel: str, ylabel: str) -> None:
    axes.set_title(title, loc="left", fontsize=11)
    axes.set(xlabel=xlabel, ylabel=ylabel, ylim=(0, None))
    axes.spines[["top", "right"]].set_visible(False)
    for axis, ticks in ((axes.xaxis, 8), (axes.yaxis, 5)):
        axis.set_major_locator(MaxNLocator(ticks, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
        axis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
