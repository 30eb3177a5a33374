"""`chainer-compat setup`."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer

from chainer_compat.cli.doctor import print_diagnosis, print_problems
from chainer_compat.cli.options import add_shared_options
from chainer_compat.cli.output import escape_unprintable
from chainer_compat.legacy.options import to_variables
from chainer_compat.legacy.saved_configuration import saved_configuration


@add_shared_options
def setup(
    checkout: Annotated[
        Path | None,
        typer.Argument(metavar="CHECKOUT", help="A clone of ESPnet, or a copy of its package."),
    ] = None,
    espnet: Annotated[
        str | None, typer.Option(metavar="VERSION", help="Use a release from PyPI instead.")
    ] = None,
    tools: Annotated[
        bool,
        typer.Option("--tools", help="Install what is missing of Kaldi, sclite, sox and others."),
    ] = False,
    kaldi: Annotated[
        Path | None,
        typer.Option(metavar="DIRECTORY", help="Use this Kaldi checkout instead of cloning one."),
    ] = None,
    undo: Annotated[
        bool, typer.Option("--undo", help="Reverse setup for CHECKOUT, or else entirely.")
    ] = False,
    **options: object,
) -> None:
    """Make a checkout's recipes run in this environment, with a plain ./run.sh.

    This installs Chainer and what ESPnet1 imports. torch keeps its version, and so does NumPy if
    numba supports it. It makes the checkout importable, enables the patches in every Python of
    this environment, and makes path.sh select this Python. With --tools it also installs the
    programs that recipes call, from conda-forge. It overwrites no user file, and is safe to repeat.

    The flags that it shares with `run` are saved until you change them.

    \b
    Example:
      chainer-compat setup ~/espnet --tools
      chainer-compat setup --espnet 0.9.6 --auto-resume
    """
    from chainer_compat.legacy.setup import pth_file, workflow
    from chainer_compat.legacy.setup.checkout import find_checkout, find_optional_checkout

    variables = to_variables(options)
    if checkout and espnet:
        raise ValueError("give a checkout or --espnet, not both")
    directory = pth_file.get_release_directory(espnet).resolve() if espnet else checkout
    if undo and variables:
        raise ValueError("--undo takes none of the flags that setup saves")
    if undo and (tools or kaldi):
        raise ValueError("--undo reverses --tools and --kaldi too, and takes neither")
    if undo:
        _print_lines(workflow.undo_setup(directory))
        return
    directory = find_checkout(checkout) if checkout else directory
    kaldi = kaldi.expanduser().resolve() if kaldi else None
    if tools or kaldi:
        directory = directory or find_optional_checkout(Path()) or _get_latest_checkout()
        workflow.check_tools_arguments(directory, kaldi)
    _print_lines(workflow.set_up_environment(directory, espnet, variables))
    if directory := _get_latest_checkout():
        _print_lines(workflow.set_up_checkout(directory, tools, kaldi))
    _print_report(directory)


def _get_latest_checkout() -> Path | None:
    return Path(saved_configuration.checkouts[-1]) if saved_configuration.checkouts else None


def _print_report(checkout: Path | None) -> None:
    from chainer_compat.legacy.setup.doctor import diagnosis

    directory = checkout if checkout and checkout.exists() else Path("/")
    report = diagnosis.diagnose_this_python(directory)
    print_diagnosis(report)
    print_problems(report.problems + diagnosis.find_checkout_problems(checkout), "Still to do")


def _print_lines(lines: Iterable[str]) -> None:
    for line in lines:
        print(escape_unprintable(line), flush=True)
