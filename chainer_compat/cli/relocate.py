"""`chainer-compat relocate`."""

import os
import sys
from collections import Counter
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from chainer_compat.cli.output import escape_unprintable

if TYPE_CHECKING:
    from chainer_compat.legacy.setup.relocation.rewriting import FileReport
    from chainer_compat.legacy.setup.relocation.tree import Progress
    from chainer_compat.training.auto_resume.moves import Move


def relocate(
    directory: Annotated[
        Path,
        typer.Argument(
            metavar="DIRECTORY", help="The moved recipe or checkout.", exists=True, file_okay=False
        ),
    ],
    old: Annotated[
        str | None,
        typer.Option("--from", metavar="OLD", help="The old prefix. By default it is inferred."),
    ] = None,
    new: Annotated[
        str | None,
        typer.Option("--to", metavar="NEW", help="What replaces OLD. The default is DIRECTORY."),
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Report, and write nothing.")] = False,
) -> None:
    """Rewrite the dead paths in a moved experiment's manifests, scp files, configs and links.

    A path changes only if it does not exist and its new target does; other dead paths are listed.
    The originals are kept in DIRECTORY/before-relocate.N. It is safe to interrupt and to repeat.
    The exit status is 1 if a dead path remains or a file could not be rewritten.

    \b
    Examples:
      chainer-compat relocate ~/espnet/egs/librispeech/asr1
      chainer-compat relocate . --from /export/corpora --to /data/corpora
    """
    from chainer_compat.legacy.setup.relocation.inference import infer_move
    from chainer_compat.legacy.setup.relocation.rewriting import Relocator
    from chainer_compat.legacy.setup.relocation.tree import Progress

    root, progress, totals = os.path.realpath(directory), Progress(), Counter[str]()
    move, evidence = _parse_move(old, new, root), None
    with _show_progress(progress):
        if not move and (evidence := infer_move(root, progress)):
            move = evidence.move
        if move:
            _print_line(f"From {move.old} to {move.new}")
        relocator = Relocator(root, move, dry_run, progress)
        for report in relocator.iter_reports(evidence.source if evidence else None):
            _print_report(report, root, dry_run)
            totals.update(rewritten=report.rewritten_count, files=bool(report.rewritten_count))
            totals.update(live=report.live_count, dead=report.dead_count, failed=bool(report.error))
    _print_summary(totals, dry_run, relocator.backup_directory)
    raise typer.Exit(1 if totals["dead"] or totals["failed"] else 0)


def _parse_move(old: str | None, new: str | None, root: str) -> "Move | None":
    from chainer_compat.training.auto_resume.moves import Move

    if old is None:
        if new is not None:
            raise ValueError("--to needs --from, the prefix that it replaces")
        return None
    if not os.path.isabs(old):
        raise ValueError(f"--from must be an absolute path, not {old!r}")
    if not os.path.exists(new := root if new is None else new):
        raise ValueError(f"--to must exist, but {new!r} does not")
    return Move(os.path.normpath(old), os.path.abspath(new))


def _show_progress(progress: "Progress") -> AbstractContextManager[object]:
    from rich.console import Console
    from rich.live import Live

    if not sys.stderr.isatty():
        return nullcontext()
    return Live(
        console=Console(stderr=True, soft_wrap=True, highlight=False),
        get_renderable=lambda: (
            f"{progress.action}: {progress.file_count:,} files, {progress.path_count:,} paths"
        ),
        redirect_stdout=sys.stdout.isatty(),
        transient=True,
    )


def _print_line(text: str) -> None:
    print(escape_unprintable(text), flush=True)


def _format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _print_report(report: "FileReport", root: str, dry_run: bool) -> None:
    lines = []
    if report.rewritten_count:
        verb = "would rewrite" if dry_run else "rewrote"
        lines.append(f"{verb} {_format_count(report.rewritten_count, 'path')}")
    if report.live_count:
        lines.append(f"kept {_format_count(report.live_count, 'path')} to the old location")
    for path, count in report.dead_groups.values():
        lines.append(f"not found: {path}" + (f" ({count:,} paths like this)" if count > 1 else ""))
    if unlisted := report.dead_count - sum(count for _, count in report.dead_groups.values()):
        lines.append(f"not found: {_format_count(unlisted, 'more path')}")
    if report.outside_target:
        lines.append(f"link not followed: {report.outside_target} is outside DIRECTORY")
    if report.is_binary:
        lines.append("skipped: the file is binary or UTF-16")
    if report.error:
        lines.append(f"left unchanged: {report.error}")
    for line in lines:
        _print_line(f"  {os.path.relpath(report.path, root)}: {line}")


def _print_summary(totals: Counter[str], dry_run: bool, backup_directory: Path | None) -> None:
    paths, files = (
        _format_count(totals["rewritten"], "path"),
        _format_count(totals["files"], "file"),
    )
    if totals["rewritten"]:
        _print_line(f"{'Would rewrite' if dry_run else 'Rewrote'} {paths} in {files}.")
    else:
        _print_line("No path was rewritten.")
    if backup_directory:
        _print_line(f"The originals are in {backup_directory}.")
    if count := totals["live"]:
        _print_line(
            f"The old location still exists, and is read through {_format_count(count, 'path')}. "
            "To use this copy instead, rename the old directory and repeat the command."
        )
    if count := totals["dead"]:
        _print_line(
            f"{_format_count(count, 'path')} not found. For files that were moved elsewhere, "
            "repeat the command with --from OLD --to NEW."
        )
    if count := totals["failed"]:
        _print_line(f"{_format_count(count, 'file')} could not be read or written.")
