"""Which Python and ESPnet a recipe gets, and the problems that prevent it from running."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from chainer_compat.legacy.setup import path_sh
from chainer_compat.legacy.setup.checkout import find_optional_checkout, get_package_directory
from chainer_compat.legacy.setup.doctor.external_programs import (
    find_missing_kaldi,
    find_missing_programs,
    find_unexecutable_scripts,
)
from chainer_compat.legacy.setup.doctor.moved_files import find_moved_files
from chainer_compat.legacy.setup.doctor.problem import Problem
from chainer_compat.legacy.setup.path_sh import Shell

# This must run in any Python that path.sh may select, back to 2.7, and with any release of this
# package: the second entry point is that of 0.2.0. ESPnet prints on import, so stdout is diverted.
_PROBE = """
import json, os, pkgutil, platform, sys
sys.path[:] = [path for path in sys.path if path]
output = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)
report = dict(python=sys.executable, python_version=platform.python_version(), prefix=sys.prefix)
finder_modules = [str(getattr(finder, "__module__", "")) for finder in sys.meta_path]
report["repairs_on"] = any(name.startswith("chainer_compat.") for name in finder_modules)
if sys.argv[1] and sys.version_info >= (3, 11):
    for entry_point in ("doctor.probe:examine_environment", "probe:examine"):
        try:
            examine = pkgutil.resolve_name("chainer_compat.legacy.setup." + entry_point)
        except (ImportError, SyntaxError):
            continue
        report.update(examine(sys.argv[1]))
json.dump(report, output)
output.close()
"""
_JSON_KEYS = {"patches_enabled": "repairs_on", "replaced": "ours", "kept": "yours"}


class Diagnosis(msgspec.Struct, rename=_JSON_KEYS):
    """The report of `doctor`. A field that could not be determined is None."""

    recipe: str | None = None
    python: str | None = None
    python_version: str | None = None
    prefix: str | None = None
    patches_enabled: bool | None = None
    chainer_compat: str | None = None
    espnet: str | None = None
    espnet_version: str | None = None
    options: list[str] = []
    replaced: list[str] = []
    kept: list[str] = []
    definitions: list[dict[str, Any]] = []
    problems: list[Problem] = []


class _Recipe:
    """A `directory` that may have a path.sh, with the checkout around it, if any."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.path_sh = directory / "path.sh"
        self.checkout = checkout = find_optional_checkout(directory)
        scripts = path_sh.list_activation_scripts(checkout, directory) if checkout else []
        self.activation_scripts = scripts
        self.setup_fix = f"chainer-compat setup {checkout}"
        self.is_fixed_by_setup = any(map(path_sh.is_creatable, scripts))

    def suggest_python_fix(self) -> str:
        """Return how to make path.sh select this Python."""
        if self.is_fixed_by_setup:
            return self.setup_fix
        scripts = (s for s in self.activation_scripts if s.name == "activate_python.sh")
        file = next(scripts, self.path_sh)
        return f"add this as the last line of {file}: {path_sh.format_path_export()}"


def diagnose_recipe(directory: Path) -> Diagnosis:
    """Examine the Python that the path.sh in `directory` selects; without one, this Python."""
    recipe = _Recipe(directory)
    if not recipe.path_sh.exists():
        return diagnose_this_python(directory)
    shell = path_sh.source_script(recipe.path_sh, directory)
    diagnosis = _probe_recipe(recipe, shell, task=directory.name.rstrip("0123456789") or "asr")
    diagnosis.recipe = str(directory)
    problems = diagnosis.problems
    problems[:0] = _find_python_problems(diagnosis, recipe)
    problems += find_unexecutable_scripts(directory.glob("run.sh"))
    problems += find_moved_files(directory)
    problems += (kaldi_problems := list(find_missing_kaldi(shell, recipe.checkout)))
    if shell.reached_end:  # Otherwise path.sh has not yet added its directories to PATH.
        problems += find_missing_programs(shell, recipe.checkout, directory)
    if shell.error and (shell.reached_end or not kaldi_problems):
        retry = f"follow that message; to try again, run . ./path.sh in {directory}"
        fix = recipe.setup_fix if recipe.is_fixed_by_setup else retry
        problems.insert(0, Problem(f"path.sh fails: {shell.error}", fix))
    return diagnosis


def diagnose_this_python(directory: Path) -> Diagnosis:
    """Examine this interpreter, with `directory` as the working directory."""
    recipe = _Recipe(directory)
    diagnosis = _probe_python(sys.executable, recipe, Shell(dict(os.environ)), task="asr")
    diagnosis.problems[:0] = _find_python_problems(diagnosis, recipe)
    return diagnosis


def find_checkout_problems(checkout: Path | None) -> list[Problem]:
    """Report the recipes of `checkout` that get another Python, and the missing programs."""
    problems, shells = [], []
    for recipe in map(_Recipe, path_sh.list_representative_recipes(checkout) if checkout else ()):
        shells.append(path_sh.source_script(recipe.path_sh, recipe.directory))
        diagnosis = _probe_recipe(recipe, shells[-1], task="")
        if diagnosis.prefix and not os.path.samefile(diagnosis.prefix, sys.prefix):
            description = f"{recipe.path_sh} leads to another Python, {diagnosis.python}"
            problems.append(Problem(description, recipe.suggest_python_fix()))
        problems += diagnosis.problems
    shell = shells[0] if shells else Shell(dict(os.environ))
    if checkout and not shell.reached_end:
        shell = _add_espnet_programs(shell, checkout)
    first_by_fix = {problem.fix: problem for problem in reversed(problems)}
    return [
        *reversed(first_by_fix.values()),
        *find_unexecutable_scripts(checkout.glob("egs/*/*/run.sh") if checkout else ()),
        *find_missing_kaldi(shell, checkout),
        *find_missing_programs(shell, checkout),
    ]


def _probe_recipe(recipe: _Recipe, shell: Shell, task: str) -> Diagnosis:
    if not shell.reached_end:  # Find the Python that path.sh would have selected.
        script = next(filter(Path.exists, recipe.activation_scripts), None)
        if not (script and recipe.checkout):
            return Diagnosis()
        shell = path_sh.source_script(script, recipe.directory)
        shell = _add_espnet_programs(shell, recipe.checkout)
    if python := shell.find_program("python3"):
        return _probe_python(python, recipe, shell, task)
    problem = Problem(f"{recipe.path_sh} leaves no python3 on PATH", recipe.suggest_python_fix())
    return Diagnosis(problems=[problem])


def _add_espnet_programs(shell: Shell, checkout: Path) -> Shell:
    """Return `shell` with the directories that path.sh adds to PATH when it runs to its end."""
    directories = [shell.variables.get("PATH", ""), f"{checkout}/utils", f"{checkout}/espnet/bin"]
    return Shell({**shell.variables, "PATH": os.pathsep.join(directories)})


def _probe_python(python: str, recipe: _Recipe, shell: Shell, task: str) -> Diagnosis:
    """Run `_PROBE` in `python`. With an empty `task`, it only identifies the interpreter."""
    command, directory = [python, "-c", _PROBE, task], recipe.directory
    try:
        result = subprocess.run(command, cwd=directory, env=shell.variables, capture_output=True)
        return msgspec.convert(json.loads(result.stdout.splitlines()[-1]), Diagnosis)
    except OSError as error:
        cause = error.strerror
    except (IndexError, ValueError):
        lines = os.fsdecode(result.stderr).strip().splitlines()
        cause = lines[-1] if lines else f"exit status {result.returncode}"
    problem = Problem(f"{python} fails: {cause}", recipe.suggest_python_fix())
    return Diagnosis(python=python, problems=[problem])


def _find_python_problems(diagnosis: Diagnosis, recipe: _Recipe) -> Iterator[Problem]:
    checkout, espnet = recipe.checkout, diagnosis.espnet
    if diagnosis.prefix is None:
        missing_scripts = (script for script in recipe.activation_scripts if not script.exists())
        yield from (Problem(f"{script} is missing", recipe.setup_fix) for script in missing_scripts)
    elif diagnosis.chainer_compat is None:
        description = f"path.sh leads to Python {diagnosis.python_version} without chainer-compat"
        yield Problem(f"{description}, {diagnosis.python}", recipe.suggest_python_fix())
    else:
        fix = f"{diagnosis.python} -m chainer_compat setup {checkout or 'CHECKOUT'}"
        if not diagnosis.patches_enabled:
            yield Problem("the patches are disabled in this Python", fix)
        if checkout and espnet and not os.path.samefile(espnet, get_package_directory(checkout)):
            description = f"the recipe is in {checkout}, but gets the ESPnet in {espnet}"
            yield Problem(description, f"{fix}, and remove any other ESPnet from PYTHONPATH")
