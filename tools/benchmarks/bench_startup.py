"""How much later a process that does not train starts, once `setup` has been run."""

import resource
import shutil
import site
import subprocess
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

import chainer_compat

LIMIT_MS = 10
ROUNDS = 25
# A script's path decides whether it is recipe code, which activates the library patches.
SCRIPTS = {
    "an empty script": ("other.py", ""),
    "a script that imports NumPy": ("other.py", "import numpy"),
    "a recipe's text tool": ("espnet/utils/text.py", "import argparse, codecs, json, re"),
    "a recipe's JSON tool": ("espnet/utils/merge.py", "import json, espnet.utils.cli_utils"),
    "a recipe's feature tool": (
        "espnet/utils/copy-feats.py",
        "import espnet.transform.transformation, espnet.utils.cli_readers",
    ),
}


def make_environment(directory: Path, checkout: Path) -> Path:
    """Return a Python that finds this one's packages, without an editable install's slow start."""
    venv.create(directory, symlinks=True)
    paths = [Path(chainer_compat.__file__).parents[1], checkout, *site.getsitepackages()]
    own = Path(sysconfig.get_path("purelib", vars={"base": directory}))
    (own / "borrowed.pth").write_text("".join(f"{path}\n" for path in paths))
    return directory / "bin" / "python"


def measure_cpu_milliseconds(python: Path, script: Path) -> float:
    """Starting waits for nothing, and other work on the machine disturbs CPU time far less."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run([python, script], check=True, env={"OMP_NUM_THREADS": "1"})
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return 1000 * (after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime)


def run_suite(directory: Path) -> None:
    checkout = directory / "espnet"
    shutil.copytree(str(metadata.distribution("espnet").locate_file("espnet")), checkout / "espnet")
    (checkout / "utils").mkdir()
    plain, activated = (make_environment(directory / name, checkout) for name in ("plain", "ours"))
    setup = [activated, "-m", "chainer_compat", "setup", checkout]
    subprocess.run(setup, check=True, capture_output=True)
    for case, (name, source) in SCRIPTS.items():
        (script := directory / name).write_text(source)
        times: dict[Path, list[float]] = {plain: [], activated: []}
        for python in [plain, activated] * ROUNDS:
            times[python].append(measure_cpu_milliseconds(python, script))
        before, after = min(times[plain]), min(times[activated])
        verdict = "met" if after - before <= LIMIT_MS else "MISSED"
        print(
            f"{f'start of {case}':<52} ours {after:.1f} ms | without {before:.1f} ms | "
            f"{after - before:+.1f} ms, target {LIMIT_MS} ms {verdict}"
        )
