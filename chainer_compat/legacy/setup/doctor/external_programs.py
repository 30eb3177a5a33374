"""The programs outside Python that recipes call."""

import os
import re
import shlex
from collections.abc import Iterable, Iterator
from pathlib import Path

from chainer_compat.legacy.setup.doctor.problem import Problem
from chainer_compat.legacy.setup.path_sh import Shell, has_recipes
from chainer_compat.legacy.setup.tools import kaldi
from chainer_compat.legacy.setup.tools.conda_packages import CONDA_PACKAGES

# A program, its purpose, and a pattern for the scripts that need it.
_PROGRAMS = (
    ("copy-feats", "Kaldi's programs", "KALDI_ROOT"),
    ("sclite", "scoring", "sclite"),
    ("sox", "audio, speed perturbation", r"\bsox\b|perturb_data_dir_speed"),
    ("flac", "LibriSpeech's audio", r"\bflac -"),
    ("sph2pipe", "NIST audio", "sph2pipe"),
    ("spm_train", "subwords", "spm_train"),
    ("perl", "Kaldi's scripts", r"\.pl\b|KALDI_ROOT"),
)


def find_missing_kaldi(shell: Shell, checkout: Path | None) -> Iterator[Problem]:
    """Yield a problem if the KALDI_ROOT of `shell` lacks Kaldi's scripts."""
    value = shell.variables.get("KALDI_ROOT", "")
    path = Path(shell.variables.get("PWD", ""), value)
    if not (value and kaldi.find_missing_path(path)):
        return
    # The last component stays unresolved: the fix must not suggest a dangling link's target.
    root = Path(os.path.realpath(path.parent), path.name)
    description = f"Kaldi's scripts are not in {root}"
    if os.path.islink(root) and not os.path.exists(root):
        description += f", which is a dangling link to {os.readlink(root)}"
    if not has_recipes(checkout):
        yield Problem(description, "set KALDI_ROOT in path.sh to a Kaldi checkout")
        return
    fix = f"{_format_setup_command(checkout)}, with --kaldi DIRECTORY if you have a Kaldi checkout"
    if root != Path(os.path.realpath(f"{checkout}/tools"), "kaldi"):
        fix = f"set KALDI_ROOT in path.sh to {checkout}/tools/kaldi, then run {fix}"
    yield Problem(description, fix)


def _format_setup_command(checkout: Path | None) -> str:
    return f"chainer-compat setup {shlex.quote(str(checkout))} --tools"


def find_unexecutable_scripts(scripts: Iterable[Path]) -> Iterator[Problem]:
    """Yield one problem for all `scripts` without the execute permission."""
    # ESPnet 0.9.6 and 0.10 ship LibriSpeech's run.sh without it, and a copy may lose every mode.
    names = [shlex.quote(str(s)) for s in sorted(scripts) if not os.access(s, os.X_OK)]
    if names:
        others = f", nor are {len(names) - 1} more" if len(names) > 1 else ""
        yield Problem(f"{names[0]} is not executable{others}", f"chmod +x {' '.join(names)}")


def find_missing_programs(
    shell: Shell, checkout: Path | None, recipe: Path | None = None
) -> Iterator[Problem]:
    """Yield a problem for each program that `shell` lacks and `recipe`, or any recipe, calls."""
    scripts = _read_scripts(recipe) if recipe else None
    for program, purpose, pattern in _PROGRAMS:
        if shell.find_program(program) or not (scripts is None or re.search(pattern, scripts)):
            continue
        if has_recipes(checkout):
            fix = _format_setup_command(checkout)
        elif package := CONDA_PACKAGES.get(program):
            fix = f"conda install -c conda-forge {shlex.quote(package)}"
        else:
            fix = f"make {program} in Kaldi's tools, and put it on PATH"
        yield Problem(f"{program} ({purpose}) is not on PATH", fix)


def _read_scripts(recipe: Path) -> str:
    files = [f for glob in ("*.sh", "local/*.sh", "local/*.py") for f in recipe.glob(glob)]
    text = "\n".join(file.read_text(errors="replace") for file in files if file.is_file())
    return re.sub(r"(?m)^\s*#.*", "", text)
