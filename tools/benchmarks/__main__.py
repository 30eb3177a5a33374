"""Run the named suites, or all of them."""

import argparse
import importlib
import logging
import pkgutil
import subprocess
import sys
import tempfile
from pathlib import Path

PREFIX = "bench_"


def main() -> None:
    modules = pkgutil.iter_modules([str(Path(__file__).parent)])
    suites = [m.name.removeprefix(PREFIX) for m in modules if m.name.startswith(PREFIX)]
    parser = argparse.ArgumentParser(prog="tools/bench", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=", ".join(suites))
    selected = parser.parse_args().suites or suites
    if unknown := set(selected) - set(suites):
        parser.error(f"no such suite: {', '.join(sorted(unknown))}")
    if len(selected) > 1:
        # A process each, so that no suite inherits another's heap.
        for suite in selected:
            subprocess.run([sys.executable, "-m", "tools.benchmarks", suite], check=True)
        return
    logging.disable(logging.WARNING)
    print(f"\n# {selected[0]}", flush=True)
    with tempfile.TemporaryDirectory() as directory:
        importlib.import_module(f"tools.benchmarks.{PREFIX}{selected[0]}").run_suite(
            Path(directory)
        )


if __name__ == "__main__":
    main()
