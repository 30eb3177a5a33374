"""The command line's entry point."""

import sys
from typing import Annotated

import typer

from chainer_compat import __version__
from chainer_compat.cli import (
    batches,
    check,
    demo,
    doctor,
    inspect,
    install_chainer,
    relocate,
    run,
    setup,
)
from chainer_compat.cli.output import print_error

app = typer.Typer(
    help="Run Chainer-era speech recipes on today's PyTorch.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

app.command("setup", short_help="Make a checkout's recipes run in this environment.")(setup.setup)
app.command("doctor", short_help="Show a recipe's patches and problems.")(doctor.doctor)
app.command("install-chainer", short_help="Install Chainer into this environment.")(
    install_chainer.install_chainer
)
app.command(
    "run", short_help="Run an old recipe unchanged.", context_settings=run.CONTEXT_SETTINGS
)(run.run)
app.command("demo", short_help="Train, stop and resume a small model.")(demo.demo)
app.command("check", short_help="Read every feature of a corpus and list the errors.")(
    check.check_corpus
)
app.command("batches", short_help="Show the batches that a recipe's settings give.")(
    batches.report_batches
)
app.command("inspect", short_help="Show a snapshot's progress and contents.")(inspect.inspect)
app.command("relocate", short_help="Rewrite the paths in a moved experiment.")(relocate.relocate)


def _print_version(requested: bool) -> None:
    if requested:
        print(f"chainer-compat {__version__}")
        raise typer.Exit


@app.callback()
def _declare_options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    pass


def main() -> None:
    """Run the CLI. A usage or input error prints one line and exits with status 2."""
    try:
        sys.exit(app(sys.argv[1:] or ["--help"], "chainer-compat", standalone_mode=False))
    except typer.TyperException as error:
        message = error.format_message()
    except (ImportError, OSError, ValueError) as error:
        message = str(error)
    print_error(message)
    sys.exit(2)
