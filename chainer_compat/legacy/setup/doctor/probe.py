"""The part of `doctor` that runs in the recipe's own Python."""

import contextlib
import importlib
import importlib.util
import os
import re
import shlex
import sys
from collections.abc import Container
from pathlib import Path
from typing import Any

import msgspec

import chainer_compat
from chainer_compat.legacy.importing.recipe_detection import read_espnet_version
from chainer_compat.legacy.known_versions import list_replaceable_modules
from chainer_compat.legacy.options import format_active_flags
from chainer_compat.legacy.replacement import install
from chainer_compat.legacy.replacement.ast_digest import Definitions
from chainer_compat.legacy.replacement.selection import select_replacements, summarize_decisions
from chainer_compat.legacy.saved_configuration import saved_configuration
from chainer_compat.legacy.setup.doctor import distributions
from chainer_compat.legacy.setup.doctor.missing_modules import find_missing_modules
from chainer_compat.legacy.setup.doctor.problem import Problem
from chainer_compat.legacy.setup.installer import MIN_TORCH_VERSION

_SETUP_COMMAND = f"{shlex.quote(sys.executable)} -m chainer_compat setup"
_BACKEND_IMPORT = re.compile(r"(?m)^\s*from (espnet\.\w+\.pytorch_backend\S+) import train")


def examine_environment(task: str) -> dict[str, Any]:
    """Import the trainer of `task`, such as "asr", and scan the recipe in the working directory.

    Returns:
        Some fields of a `Diagnosis`, under their JSON keys.
    """
    chainer_compat.enable()
    recipe = Path.cwd()
    is_recipe = any((recipe / name).exists() for name in ("path.sh", "run.sh"))
    missing = find_missing_modules(recipe, {**os.environ, "PWD": str(recipe)}) if is_recipe else {}
    report: dict[str, Any] = {"chainer_compat": chainer_compat.__version__}
    if (spec := importlib.util.find_spec("espnet")) and spec.origin:
        package = Path(spec.origin).parent
        problems = [] if recipe.is_relative_to(package.parent) else _report_absent_checkouts()
        problems += _find_import_problems(_list_trainer_modules(package, task), reported=missing)
        report |= {"espnet": str(package), "espnet_version": read_espnet_version(package)}
        report |= _report_replacements(package)
    else:
        missing.pop("espnet", None)
        problems = _report_absent_checkouts()
        problems.append(Problem("ESPnet cannot be imported", f"{_SETUP_COMMAND} CHECKOUT"))
    problems += _report_missing_modules(missing)
    if (torch := sys.modules.get("torch")) and torch.__version__ < MIN_TORCH_VERSION:
        description = f"torch {torch.__version__} is older than {MIN_TORCH_VERSION}"
        fix = distributions.format_install_command("--upgrade", "torch")
        problems.append(Problem(description, fix))
    return report | {"options": format_active_flags(), "problems": msgspec.to_builtins(problems)}


def _report_absent_checkouts() -> list[Problem]:
    """Report the checkout that programs outside any checkout get, if it no longer exists."""
    absent = [path for path in saved_configuration.checkouts[-1:] if not Path(path).exists()]
    fix = f"{_SETUP_COMMAND} NEW_LOCATION"
    return [Problem(f"{path}, which was set up, no longer exists", fix) for path in absent]


def _report_missing_modules(importers: dict[str, Path]) -> list[Problem]:
    """Return one problem for all the modules that one command installs."""
    descriptions: dict[str, list[str]] = {}
    for module, importer in importers.items():
        description = f"{module} (imported by {os.path.relpath(importer)})"
        descriptions.setdefault(distributions.suggest_installation(module), []).append(description)
    return [
        Problem(f"no module named {', '.join(modules)}", fix)
        for fix, modules in descriptions.items()
    ]


def _list_trainer_modules(package: Path, task: str) -> list[str]:
    """Return the trainer of `task`, and the backends that it imports only when it runs."""
    for program in (f"{task}_train", "asr_train"):
        if (file := package / "bin" / f"{program}.py").exists():
            source = file.read_text(errors="replace")
            modules = _BACKEND_IMPORT.findall(source)
            present = [module for module in modules if _get_source_path(module, package).exists()]
            return [f"espnet.bin.{program}", *present]
    return ["espnet"]


def _find_import_problems(modules: list[str], reported: Container[str]) -> list[Problem]:
    """Import `modules` up to the first failure. A missing module in `reported` is left out."""
    for module in modules:
        try:
            importlib.import_module(module)
        except Exception as error:
            description = f"import {module} fails with {type(error).__name__}: {error}"
            missing = (error.name or "") if isinstance(error, ModuleNotFoundError) else ""
            if missing and "." not in missing:
                fix = distributions.suggest_installation(missing)
            else:
                fix = f"get the traceback with {sys.executable} -c 'import {module}'"
            return [] if missing in reported else [Problem(description, fix)]
    return []


def _report_replacements(package: Path) -> dict[str, Any]:
    """Report the active decisions for imported modules, and decide from the source for others."""
    decisions = install.list_decisions()
    for module in list_replaceable_modules():
        if module not in sys.modules and (file := _get_source_path(module, package)).exists():
            # If the trainer needs a module that is broken, that has been reported.
            with contextlib.suppress(ImportError, SyntaxError):
                decisions += select_replacements(module, Definitions(file.read_bytes()))
    decisions.sort(key=lambda decision: decision.part)
    replaced, kept = summarize_decisions(decisions)
    rows = [
        {
            "part": decision.part,
            "module": decision.replacement.module,
            "definition": decision.title,
            "kept_because": decision.kept_because,
        }
        for decision in decisions
    ]
    return {"ours": replaced, "yours": kept, "definitions": rows}


def _get_source_path(module: str, package: Path) -> Path:
    return package.parent / f"{module.replace('.', '/')}.py"
