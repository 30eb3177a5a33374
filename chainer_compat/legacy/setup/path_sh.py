"""A recipe's path.sh: the scripts that select its Python, and the environment that it sets."""

import contextlib
import itertools
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from chainer_compat.legacy.setup.pth_file import HEADER, write_atomically

# What path.sh sources: from ESPnet 0.9 on, and before.
_ACTIVATION_SCRIPTS = ("tools/activate_python.sh", "tools/venv/bin/activate")
_GENERATED = re.compile(re.escape(HEADER) + r'export PATH=.*:"\$PATH"\n')
_PYTHON_SELECTION = re.compile(
    r"^[^#\n]*(?:activate|conda|venv|PATH=.*(?i:python)).*", re.MULTILINE
)
# path.sh may call `exit`, so a trap reports the environment.
_SOURCE_COMMAND = """
exec 3>&1 >&2
trap 'export KALDI_ROOT; /usr/bin/env -0 >&3' EXIT
. "$1" 3>&-
status=$?
export CHAINER_COMPAT_SOURCED=1
exit $status
"""


def format_path_export() -> str:
    """Return the shell line that puts this interpreter's directory first on PATH."""
    return f'export PATH={shlex.quote(os.path.dirname(sys.executable))}:"$PATH"'


def _read_text(file: Path) -> str:
    return file.read_text(errors="replace") if file.is_file() else ""


def has_recipes(checkout: Path | None) -> bool:
    """Return whether `checkout` has a recipe with a path.sh, as `setup --tools` requires."""
    return checkout is not None and any(checkout.glob("egs/*/*/path.sh"))


def list_representative_recipes(checkout: Path) -> list[Path]:
    """Return one recipe for each way in which the path.sh files of `checkout` select a Python."""
    recipes: dict[tuple[str, ...], Path] = {}
    files = sorted(checkout.glob("egs/*/*/path.sh"), key=lambda f: (f.parent.name != "asr1", f))
    for file in files:
        lines = [line for line in _PYTHON_SELECTION.findall(_read_text(file)) if "echo" not in line]
        recipes.setdefault(tuple(map(str.strip, lines)), file.parent)
    return list(recipes.values())


def list_activation_scripts(checkout: Path, recipe: Path) -> list[Path]:
    """Return the scripts in the tools/ of `checkout` that `recipe` sources, present or not."""
    text = "\n".join(_PYTHON_SELECTION.findall(_read_text(recipe / "path.sh")))
    return [checkout / name for name in _ACTIVATION_SCRIPTS if name in text]


def _list_directories_below_tools(script: Path) -> list[Path]:
    """Return the directories between `script` and tools/, innermost first."""
    return list(itertools.takewhile(lambda directory: directory.name != "tools", script.parents))


def is_creatable(script: Path) -> bool:
    """Return whether tools/ exists, and has neither `script` nor an environment around it."""
    outermost = [script, *_list_directories_below_tools(script)][-1]
    return outermost.parent.is_dir() and not os.path.lexists(outermost)


def write_activation_scripts(checkout: Path) -> Iterator[Path]:
    """Write and yield the scripts that select this Python, unless `checkout` has its own."""
    recipes = list_representative_recipes(checkout)
    required = set().union(*(list_activation_scripts(checkout, recipe) for recipe in recipes))
    for script in (checkout / name for name in _ACTIVATION_SCRIPTS):
        is_generated = script.resolve() == script and _GENERATED.fullmatch(_read_text(script))
        if is_generated or (is_creatable(script) and (script in required or not recipes)):
            script.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(script, f"{HEADER}{format_path_export()}\n")
            yield script


def remove_activation_scripts(checkout: Path) -> Iterator[Path]:
    """Remove and yield the unedited scripts of `checkout` that select this Python."""
    for script in (checkout / name for name in _ACTIVATION_SCRIPTS):
        if _read_text(script) == f"{HEADER}{format_path_export()}\n" and script.resolve() == script:
            script.unlink()
            for directory in _list_directories_below_tools(script):
                with contextlib.suppress(OSError):  # The user has added files.
                    directory.rmdir()
            yield script


@dataclass(frozen=True)
class Shell:
    """The state of a shell that has sourced a script.

    Attributes:
        variables: The exported variables.
        error: The script's last lines of output, if it failed.
        reached_end: False if the script called `exit`, as path.sh does when Kaldi is missing.
    """

    variables: dict[str, str]
    error: str | None = None
    reached_end: bool = True

    def find_program(self, program: str) -> str | None:
        """Return the path of `program` on this shell's PATH, or None."""
        return shutil.which(program, path=self.variables.get("PATH", ""))


def source_script(file: Path, directory: Path) -> Shell:
    """Source `file` in bash, as a run.sh in `directory` would."""
    result = subprocess.run(
        ["bash", "-c", _SOURCE_COMMAND, "./run.sh", file],
        cwd=directory,
        env={**os.environ, "PWD": str(directory)},
        stdin=subprocess.DEVNULL,
        capture_output=True,
    )
    pairs = [os.fsdecode(entry).partition("=") for entry in result.stdout.split(b"\0") if entry]
    variables = {name: value for name, _, value in pairs}
    last_output = " ".join(os.fsdecode(result.stderr).strip().splitlines()[-3:])
    error = (last_output or f"exit status {result.returncode}") if result.returncode else None
    reached_end = variables.pop("CHAINER_COMPAT_SOURCED", None) is not None
    return Shell(variables, error, reached_end)
