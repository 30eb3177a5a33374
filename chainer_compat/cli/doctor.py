"""`chainer-compat doctor`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from chainer_compat.cli.output import escape_unprintable, print_json

if TYPE_CHECKING:
    from chainer_compat.legacy.setup.doctor.diagnosis import Diagnosis
    from chainer_compat.legacy.setup.doctor.problem import Problem


def doctor(
    recipe: Annotated[
        Path,
        typer.Argument(
            metavar="RECIPE_DIRECTORY",
            help="The directory with path.sh.",
            exists=True,
            file_okay=False,
        ),
    ] = Path(),
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
) -> None:
    """Report which Python and ESPnet a recipe gets, and a fix for each problem.

    It sources the directory's path.sh, as run.sh would, and imports the trainer in the resulting
    Python. It reads the recipe's scripts and those that they call, without running them, and names
    the package for each missing module. With no path.sh, it examines this Python. The exit status
    is 1 on any problem.

    \b
    Example:
      chainer-compat doctor ~/espnet/egs/librispeech/asr1
    """
    import msgspec

    from chainer_compat.legacy.setup.doctor.diagnosis import diagnose_recipe

    diagnosis = diagnose_recipe(recipe.absolute())
    if as_json:
        print_json(msgspec.to_builtins(diagnosis))
    else:
        print_diagnosis(diagnosis)
        print_problems(diagnosis.problems, "Problems")
    raise typer.Exit(1 if diagnosis.problems else 0)


def print_diagnosis(diagnosis: "Diagnosis") -> None:
    """Print the fields of `diagnosis`, other than its problems, as a table."""
    rows = [("Recipe", diagnosis.recipe)] if diagnosis.recipe else []
    if diagnosis.python_version:
        rows.append(("Python", f"{diagnosis.python_version}, {diagnosis.python}"))
        patches = (
            f"on, chainer-compat {diagnosis.chainer_compat}" if diagnosis.patches_enabled else "off"
        )
        rows.append(("Patches", patches))
    if diagnosis.espnet:
        rows.append(
            ("ESPnet", f"{diagnosis.espnet_version or 'no stated version'}, {diagnosis.espnet}")
        )
        rows.append(("Options", " ".join(diagnosis.options) or "none"))
        rows.append(("Replaced", ", ".join(diagnosis.replaced) or "nothing"))
        rows += [("Kept", description) for description in diagnosis.kept]
    for label, text in rows:
        print(f"{label:<9}{escape_unprintable(text)}")


def print_problems(problems: "list[Problem]", heading: str) -> None:
    """Print each of `problems` with its suggested fix, under `heading`."""
    print(f"\n{heading}:" if problems else "\nNo problems found.")
    for problem in problems:
        print(
            f"- {escape_unprintable(problem.description)}\n  Fix: {escape_unprintable(problem.fix)}"
        )
