"""`chainer-compat batches`: report the sizes and padding of a recipe's batches."""

import dataclasses
import inspect
import random
import sys
import warnings
from importlib.util import find_spec
from inspect import Parameter
from pathlib import Path
from typing import Annotated, Any

import typer

from chainer_compat.cli.batches.settings import BatchSettings, make_option
from chainer_compat.cli.output import escape_unprintable, print_json

_REPORT_TEMPLATE = (
    "Settings         {description}\n"
    "Utterances       {utterances:,}\n"
    "Batches          {batches:,}\n"
    "Batch sizes      {batch_sizes[min]:,} to {batch_sizes[max]:,}, "
    "median {batch_sizes[median]:,g}, mean {batch_sizes[mean]:,.1f}\n"
    "Lost to padding  {padding[input]:.1%} of input frames, "
    "{padding[output]:.1%} of output frames\n"
    "Largest batch    {largest_batch[utterances]:,} utterance(s), "
    "padded to {largest_batch[frames_in]:,} input frames, "
    "{largest_batch[frames_out]:,} output frames, {largest_batch[bins]:,} bins\n"
    "  its longest    {longest}"
)
_BUDGET_TEMPLATE = (
    "Budget           {budget:,} {unit}: {mean_use:.0%} used on average, "
    "{batches_over:,} batch(es) over"
)
_CONFIG_HELP = "An ESPnet training config. Later ones, and then flags, override it."
_CONFIG_FLAG = make_option("--config", "--config2", "--config3", help=_CONFIG_HELP, metavar="FILE")


def _add_setting_options(command: Any) -> Any:
    """Replace `**flags` in the signature that typer reads with an option for each setting."""
    signature = inspect.signature(command)
    *parameters, _ = signature.parameters.values()
    for field in dataclasses.fields(BatchSettings):
        hint: Any = Annotated[field.type | None, field.metadata["flag"]]  # type: ignore[operator]
        flag = Parameter(field.name, Parameter.KEYWORD_ONLY, default=None, annotation=hint)
        parameters.append(flag)
    command.__signature__ = signature.replace(parameters=parameters)
    return command


@_add_setting_options
def report_batches(
    data: Annotated[Path, typer.Argument(metavar="DATA.json", help="An ESPnet manifest.")],
    config: Annotated[list[Path] | None, _CONFIG_FLAG] = None,
    plot: Annotated[
        Path | None, make_option(help="Draw the lengths and each batch's cost.", metavar="FILE.png")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
    **flags: Any,
) -> None:
    """Show the batches that a recipe's settings make of a corpus.

    \b
    Examples:
      chainer-compat batches data.json --batch-size 32 --maxlen-in 800
      chainer-compat batches data.json --config conf/train.yaml --plot batches.png
    """
    import numpy as np

    from chainer_compat.cli.batches.configs import read_settings
    from chainer_compat.cli.batches.statistics import BatchStatistics
    from chainer_compat.corpus.manifest import load_manifest

    if plot and plot.suffix.lower() not in ("", ".png", ".pdf", ".svg"):
        raise ValueError(f"--plot takes a .png, .pdf or .svg file, not {plot}")
    if plot and not find_spec("matplotlib"):
        raise ImportError("--plot needs matplotlib: pip install 'chainer-compat[plot]'")
    settings = read_settings(config or [], flags)
    manifest = load_manifest(data)
    if not manifest:
        raise ValueError(f"{data} has no utterances")

    random.seed(settings.seed)
    np.random.seed(settings.seed)
    with warnings.catch_warnings(record=True, action="always") as caught:
        statistics = BatchStatistics(manifest, settings)
    messages = _describe_ignored_caps(settings, statistics.count)
    for message in messages + [str(warning.message) for warning in caught]:
        print(f"warning: {escape_unprintable(message)}", file=sys.stderr)

    report = statistics.make_report()
    description = f"{settings.task}, {statistics.describe_settings()}"
    if plot:
        from chainer_compat.cli.batches.plot import save_plot

        save_plot(statistics, f"{escape_unprintable(Path(*data.parts[-3:]))}\n{description}", plot)
    if as_json:
        print_json(report)
        return
    longest = escape_unprintable(report["largest_batch"]["longest_utterance"])
    print(_REPORT_TEMPLATE.format(**report, description=description, longest=longest))
    for budget in report["budgets"]:
        print(_BUDGET_TEMPLATE.format_map(budget))


def _describe_ignored_caps(settings: BatchSettings, count: str) -> list[str]:
    """Return a warning for each unused cap. As in ESPnet, batch-size overrides the caps."""
    caps = {"bin": settings.batch_bins, "frame": any(settings.frame_caps)}
    return [
        f"the cap on {name}s has no effect, since the count is {count}; add --batch-count {name}"
        for name, is_set in caps.items()
        if is_set and name != count and settings.batch_count == "auto"
    ]
