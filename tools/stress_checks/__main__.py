"""Run the named checks, or all of them. Each gets a process of its own and a time limit."""

import argparse
import faulthandler
import importlib
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

CHECKS = (
    *("kills", "stops", "faults", "endurance"),
    *("fuzz_checkpoints", "fuzz_corpus", "fuzz_manifest", "fuzz_state"),
)
# These run a recipe of the ESPnet checkout that --checkout names.
RECIPE_CHECKS = ("resubmissions",)
TIMEOUT_SECONDS = 900
FUZZ_HEADROOM = 2 << 30


def run_in_process(name: str, seed: int, checkout: Path | None) -> None:
    import psutil
    import torch

    # OpenMP's threads do not survive the forks that these checks make.
    torch.set_num_threads(1)
    check = importlib.import_module(f"{__package__}.{name}")
    if name.startswith("fuzz"):
        limit = psutil.Process().memory_info().vms + FUZZ_HEADROOM
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    faulthandler.enable()
    with tempfile.TemporaryDirectory() as directory:
        check.run_check(Path(directory), seed, *[checkout] * (name in RECIPE_CHECKS))


def run_in_subprocess(name: str, seed: int, checkout: Path | None) -> bool:
    print(f"\n# {name}, seed {seed}", flush=True)
    start = time.monotonic()
    command = [sys.executable, "-m", __package__, "--here", "--seed", str(seed), name]
    command += ["--checkout", str(checkout)] if checkout else []
    try:
        limit = TIMEOUT_SECONDS * (2 if name in RECIPE_CHECKS else 1)
        passed = subprocess.run(command, timeout=limit).returncode == 0
    except subprocess.TimeoutExpired:
        passed = False
    print(f"{'passed' if passed else 'FAILED'} in {time.monotonic() - start:.0f} s", flush=True)
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(prog="tools/stress", description=__doc__)
    parser.add_argument(
        "checks", nargs="*", metavar="CHECK", help=", ".join(CHECKS + RECIPE_CHECKS)
    )
    parser.add_argument("--checkout", type=Path, help="an ESPnet checkout with tools/kaldi")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--here", action="store_true", help="run in this process, with no time limit"
    )
    options = parser.parse_args()
    if unknown := set(options.checks) - {*CHECKS, *RECIPE_CHECKS}:
        parser.error(f"no such check: {', '.join(sorted(unknown))}")
    selected = options.checks or CHECKS + RECIPE_CHECKS * bool(options.checkout)
    if not options.checkout and (unsupported := set(selected) & set(RECIPE_CHECKS)):
        parser.error(f"{min(unsupported)} needs --checkout")
    if options.here:
        for name in selected:
            run_in_process(name, options.seed, options.checkout)
    elif failed := [
        name for name in selected if not run_in_subprocess(name, options.seed, options.checkout)
    ]:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
