"""Running a benchmark's driver on ESPnet 0.9.6, under `chainer-compat run`."""

import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from tests.legacy import recipes


def run_driver(module: str, arguments: Sequence[str], flags: Sequence[str], data: Path) -> None:
    """Run `module` of this package with `run`'s `flags`; raise with its stderr if it fails."""
    driver = [sys.executable, "-m", f"{__package__}.{module}", *arguments]
    output = subprocess.run(
        [*recipes.RUN_COMMAND, *flags, *driver],
        env=recipes.build_environment(data, "0.9.6"),
        capture_output=True,
        text=True,
    )
    if output.returncode:
        raise RuntimeError(output.stderr)
