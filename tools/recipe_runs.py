"""Run every `./run.sh` line of an ESPnet checkout's integration test under `chainer-compat run`.

The runs use a copy, so the checkout is not modified. It needs `tools/kaldi` and, for
translation, `tools/moses`; Kaldi's programs, sclite, sox, sph2pipe and spm_train must be on PATH.
"""

import argparse
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from rich.console import Console
from rich.table import Table
from rich.text import Text

SCRIPTS = ("ci/test_integration_espnet1.sh", "ci/test_integration.sh")
RESULT_DIRECTORIES = ("data", "dump", "exp", "fbank", "tensorboard")
PYTHON_ENVIRONMENTS = ("activate_python.sh", "venv")


@dataclass
class Step:
    recipe: str
    command: str


def iter_steps(checkout: Path) -> Iterator[Step]:
    """Yield the runs of ESPnet1's recipes, and the removals between them."""
    script = next((checkout / name for name in SCRIPTS if (checkout / name).exists()), None)
    if script is None:
        sys.exit(f"{checkout} has no {' or '.join(SCRIPTS)}")
    recipe = None
    for line in re.sub(r"\\\n", " ", script.read_text()).splitlines():
        command = " ".join(line.split())
        if command.startswith("cd "):
            directory = re.match(r"cd (?:\./)?(egs/\S+)", command)
            recipe = directory and directory[1]
        elif recipe and command.startswith(("./run.sh", "rm -rf ")):
            yield Step(recipe, command)


def copy_checkout(checkout: Path, copy: Path, recipes: set[str]) -> None:
    """Copy the code and these recipes, link to the tools, and lead path.sh to this Python."""

    def list_excluded(directory: str, names: list[str]) -> list[str]:
        relative_path = Path(directory).relative_to(checkout).as_posix()
        if relative_path == ".":
            return [".git", "egs2", "tools"]
        # Recipes link to each other's scripts and configs, so all are copied, without results.
        corpus = [] if relative_path in recipes else ["downloads"]
        return [*RESULT_DIRECTORIES, *corpus] if "run.sh" in names else []

    shutil.copytree(checkout, copy, symlinks=True, ignore=list_excluded)
    (copy / "tools/venv/bin").mkdir(parents=True)
    for tool in (checkout / "tools").iterdir():
        if tool.name not in PYTHON_ENVIRONMENTS:
            (copy / "tools" / tool.name).symlink_to(tool)
    programs, code = shlex.quote(str(Path(sys.executable).parent)), shlex.quote(str(copy))
    activation = f'export PATH={programs}:"$PATH" PYTHONPATH="$PYTHONPATH":{code}\n'
    for name in ("activate_python.sh", "venv/bin/activate"):
        (copy / "tools" / name).write_text(activation)


def run_step(step: Step, copy: Path, log: Path) -> bool:
    script = f". ./path.sh; python=python3; {step.command}"
    command = [sys.executable, "-m", "chainer_compat", "run", "bash", "-c", script]
    with log.open("w") as output:
        streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        return subprocess.run(command, cwd=copy / step.recipe, **streams).returncode == 0


def append_job_logs(recipe: Path, since: float, log: Path) -> None:
    """Append what Kaldi's jobs logged during a failed run, which a later one may remove."""
    with log.open("ab") as output:
        for path in sorted(recipe.glob("*/**/*.log")):
            if path.stat().st_mtime >= since and b"(code 0)" not in (text := path.read_bytes()):
                output.write(b"\n==> " + os.fsencode(path) + b"\n" + text)


def main() -> None:
    parser = argparse.ArgumentParser("tools/recipes", description=__doc__)
    parser.add_argument("checkout", type=Path)
    checkout = parser.parse_args().checkout.resolve()
    selected = list(iter_steps(checkout))
    if not selected or not (checkout / "tools/kaldi").exists():
        sys.exit(f"{checkout} has no tools/kaldi" if selected else "found no ./run.sh line")

    directory = Path(tempfile.mkdtemp(prefix="recipes-"))
    copy_checkout(checkout, directory / "espnet", {step.recipe for step in selected})
    table, failures = Table("Run", "Recipe", "Arguments", "Result", "Seconds"), 0
    for step in selected:
        log, start = directory / f"{table.row_count + 1}.log", time.time()
        passed = run_step(step, directory / "espnet", log)
        if step.command.startswith("./run.sh"):
            options = step.command.removeprefix("./run.sh").replace('--python "${python}"', "")
            result = "passed" if passed else "FAILED"
            cells = (log.stem, step.recipe, options.strip(), result, f"{time.time() - start:.0f}")
            table.add_row(*map(Text, cells))
            print(log, result, file=sys.stderr)
            if not passed:
                append_job_logs(directory / "espnet" / step.recipe, start, log)
                failures += 1
    Console().print(table)
    print(f"{table.row_count - failures} of {table.row_count} runs passed.")
    if failures:
        sys.exit(f"The logs and the copy are in {directory}.")
    shutil.rmtree(directory)


if __name__ == "__main__":
    main()
