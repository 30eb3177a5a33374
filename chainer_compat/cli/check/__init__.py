"""`chainer-compat check`: read every feature of a corpus and list the errors."""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TextIO

import typer

from chainer_compat.cli.output import escape_unprintable, print_json

if TYPE_CHECKING:
    from rich.console import Console

    from chainer_compat.cli.check.errors import ErrorRecord, UtteranceChecker
    from chainer_compat.cli.check.model import ModelRequirements


def check_corpus(
    manifest: Annotated[Path, typer.Argument(metavar="DATA.json", help="An ESPnet1 manifest.")],
    configs: Annotated[
        list[Path] | None,
        typer.Option(
            *("--config", "--config2", "--config3"),
            help="Also check against this training config's model. Later ones override it.",
            metavar="FILE",
        ),
    ] = None,
    task: Annotated[
        str | None,
        typer.Option(help="asr, st, mt, tts or vc. Default: that of --config, else asr."),
    ] = None,
    jobs: Annotated[int, typer.Option("--jobs", "-j", help="Number of reader processes.")] = 1,
    vocab_size: Annotated[
        int | None, typer.Option(help="Vocabulary size; overrides each text's shape[1].")
    ] = None,
    preprocess_conf: Annotated[
        Path | None,
        typer.Option(help="Also run this preprocessing config, and accept its output shapes."),
    ] = None,
    allow_commands: Annotated[
        bool, typer.Option("--allow-commands", help="Run each feat of the form 'command |'.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
) -> None:
    """Read every feature of a corpus and list the errors.

    Reports missing and corrupt files, shapes that differ from the manifest, NaN and infinite
    values, empty targets, token ids outside the vocabulary, and utterances whose width or
    vocabulary differs from the majority. With --config, also reports utterances that are too short
    for the encoder or for CTC, and inputs and outputs that the converter cannot take. The exit
    status is 1 if there are errors. Run the command from the training job's working directory.

    \b
    Example:
      chainer-compat check dump/train/deltafalse/data.json --config conf/train.yaml --jobs 4
    """
    from chainer_compat.cli.check.errors import UtteranceChecker
    from chainer_compat.corpus import load_manifest
    from chainer_compat.preprocess import Transformation

    for option, value in (("--jobs", jobs), ("--vocab-size", vocab_size)):
        if value is not None and value < 1:
            raise ValueError(f"{option} must be 1 or more, not {value}")
    if task and not configs:
        raise ValueError("--task needs --config")
    model = _read_requirements(configs, task) if configs else None
    utterances = load_manifest(manifest)
    if not utterances:
        raise ValueError(f"{manifest} lists no utterances")
    try:
        preprocessing = Transformation(preprocess_conf) if preprocess_conf else None
    except Exception as error:  # A user-defined transform can raise any exception.
        raise ValueError(f"cannot use {preprocess_conf}: {error!r}") from error

    checker = UtteranceChecker(utterances, allow_commands, vocab_size, preprocessing, model)
    groups = _collect_errors(checker, jobs)
    invalid_count = len({record.utterance for records in groups.values() for record in records})
    if as_json:
        details = {
            cause: [{"utterance": record.utterance, "detail": record.detail} for record in records]
            for cause, records in groups.items()
        }
        report = {"manifest": str(manifest), "working_directory": os.getcwd()}
        counts = {"utterances": len(utterances), "faulty_utterances": invalid_count}
        print_json({**report, **counts, "faults": details})
    else:
        _print_report(groups, invalid_count, len(utterances))
    if invalid_count:
        raise typer.Exit(1)


def _read_requirements(configs: list[Path], task: str | None) -> "ModelRequirements":
    from chainer_compat.cli.batches.configs import merge_configs
    from chainer_compat.cli.check.model import make_requirements

    settings, names = merge_configs(configs), ", ".join(map(str, configs))
    try:
        model = make_requirements(settings | ({"task": task} if task else {}))
    except (TypeError, ValueError) as error:
        raise ValueError(f"{names}: {error}") from None
    if None in model.encoders:
        message = (
            f"the subsampling of the encoder in {names} is unknown, so lengths are not checked"
        )
        print(f"warning: {escape_unprintable(message)}", file=sys.stderr)
    return model


def _create_console(file: TextIO) -> "Console":
    """Return a console that prints text literally, and uses colour only on a terminal."""
    from rich.console import Console

    literal: dict[str, Any] = {"markup": False, "emoji": False, "highlight": False}
    return Console(file=file, force_terminal=file.isatty(), soft_wrap=True, **literal)


def _collect_errors(checker: "UtteranceChecker", jobs: int) -> dict[str, list["ErrorRecord"]]:
    from rich.progress import MofNCompleteColumn, Progress

    from chainer_compat.cli.check.errors import iter_error_chunks

    groups: dict[str, list[ErrorRecord]] = {}
    console = _create_console(sys.stderr)
    with Progress(
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        console=console,
        auto_refresh=False,  # The refresh thread would be running when the workers fork.
        transient=True,
        disable=not console.is_terminal,
    ) as progress:
        task = progress.add_task("Checking", total=len(checker.utterances))
        for count, records in iter_error_chunks(checker, jobs):
            for record in records:
                groups.setdefault(record.cause, []).append(record)
            progress.update(task, advance=count, refresh=True)
    return groups


def _print_report(groups: dict[str, list["ErrorRecord"]], invalid_count: int, total: int) -> None:
    from chainer_compat.cli.check.report import find_relocation_hint, format_records

    console = _create_console(sys.stdout)
    for cause, records in groups.items():
        console.print(f"{cause} ({len(records):,})", style="bold red")
        for line in format_records(records):
            print(escape_unprintable(f"  {line}"))
        print()
    if hint := find_relocation_hint(groups):
        print(escape_unprintable(hint))
    if invalid_count:
        counts = ", ".join(f"{cause} ({len(records):,})" for cause, records in groups.items())
        summary = f"Errors in {invalid_count:,} of {total:,} utterances: {counts}"
        console.print(summary, style="bold")
    else:
        console.print(f"No errors in {total:,} utterances.", style="green")
