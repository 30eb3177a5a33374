"""Run the named checks, or all of them, on the first GPU or else on the CPU."""

import argparse
import importlib
import os
import sys
import tempfile
from pathlib import Path

CHECKS = ("loader", "tasks", "epochs")


def main() -> None:
    parser = argparse.ArgumentParser(prog="tools/gpu", description=__doc__)
    parser.add_argument("checks", nargs="*", metavar="CHECK", help=", ".join(CHECKS))
    parser.add_argument("--match", default="", help="run only the cases that match this regex")
    parser.add_argument("--tiny", action="store_true", help="time tiny models on a tiny corpus")
    options = parser.parse_args()
    if unknown := set(options.checks) - set(CHECKS):
        parser.error(f"no such check: {', '.join(sorted(unknown))}")

    # Otherwise `is_available()` initializes CUDA, and the fork server's children cannot use it.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    import torch

    options.gpu_count = int(torch.cuda.is_available())
    device = torch.cuda.get_device_name() if options.gpu_count else "CPU"
    print(f"{device}, torch {torch.__version__}, Python {sys.version.split()[0]}")
    failures = []
    for name in options.checks or CHECKS:
        print(f"\n# {name}", flush=True)
        with tempfile.TemporaryDirectory() as directory:
            check = importlib.import_module(f"{__package__}.{name}")
            failures += check.run_check(Path(directory), options)
    if failures:
        sys.exit(f"failed: {', '.join(failures)}")


if __name__ == "__main__":
    main()
