"""Installing Chainer and what ESPnet1 imports, changing as few installed packages as possible."""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import Version

from chainer_compat.legacy.setup.commands import run_command

CHAINER_VERSION = "7.8.1"
# Before this version, a crafted file can run code under torch.load(weights_only=True).
MIN_TORCH_VERSION = "2.10"
CHAINER_DEPENDENCIES = ("filelock", "protobuf", "setuptools", "six", "typing_extensions")
# Chainer's setup.py needs an older setuptools than torch allows.
BUILD_CONSTRAINT = "setuptools<82"

# What ESPnet1's trainers, decoders and feature tools import, besides this package's dependencies.
ESPNET_IMPORTS = (
    "configargparse",
    "editdistance",
    "humanfriendly",
    "kaldiio",
    "librosa",
    "matplotlib",
    "nara_wpe",
    "nltk",
    "pillow",
    "pytorch_wpe",
    "resampy",
    "scipy",
    "sentencepiece",
    "tensorboard",
    "tensorboardX",
    "torch_complex",
    "tqdm",
    "typeguard",
)
# Without these, a resolver avoids numba's limit on NumPy by backtracking to releases that
# declare no limit, and that cannot be built or imported.
_NUMBA = "numba>=0.63"
_MIN_VERSIONS = (_NUMBA, "librosa>=0.11", "resampy>=0.4.3")
# Where numba has no wheel for a NumPy, pip would try to build each older one in turn.
_WHEELS_ONLY = ("--only-binary", "numba", "--only-binary", "llvmlite")


def install_chainer() -> list[str]:
    """Install what is missing of torch, Chainer and its dependencies, and return their names."""
    check_torch_version()
    added = _install_requirements([f"torch>={MIN_TORCH_VERSION}", *CHAINER_DEPENDENCIES])
    if _get_installed_version("chainer") != CHAINER_VERSION:
        _build_chainer()
        added.append("chainer")
    return added


def check_torch_version() -> None:
    """Raise an OSError if the installed torch is older than `MIN_TORCH_VERSION`.

    The upgrade is left to the user, since the build of torch must match their CUDA driver.
    """
    version = _get_installed_version("torch")
    if version and Version(version).release < Version(MIN_TORCH_VERSION).release:
        raise OSError(
            f"torch {version} is installed, but {MIN_TORCH_VERSION} or later is required: in older "
            "versions a model file can run code despite weights_only=True. Install a build for "
            f"your CUDA driver, such as with `{' '.join(_build_install_command())} --upgrade torch`"
        )


def check_chainer() -> None:
    """Raise an OSError unless a new interpreter can import Chainer after `enable()`."""
    check = "import chainer_compat; chainer_compat.enable(); import chainer"
    run_command([sys.executable, "-c", check], "importing Chainer")


def install_espnet_imports() -> list[str]:
    """Install or upgrade what ESPnet1 imports; return the names of the missing packages."""
    return _install_requirements([*_MIN_VERSIONS, *ESPNET_IMPORTS])


def install_release(version: str, directory: Path) -> None:
    """Unpack ESPnet `version` into `directory`, without the old NumPy and torch it requires."""
    directory.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=directory.parent) as temporary_directory:
        target = Path(temporary_directory, "release")
        arguments = ["--no-deps", "--target", str(target), f"espnet=={version}"]
        run_command(_build_install_command(*arguments), f"getting ESPnet {version}")
        if not (target / "espnet" / "asr").is_dir():
            raise ValueError(f"the release {version} of ESPnet does not contain ESPnet1")
        target.rename(directory)


def _install_requirements(requirements: list[str]) -> list[str]:
    """Satisfy `requirements` in one resolution, and return the names of those that were missing.

    torch keeps its version. NumPy does too, unless no numba supports it.
    """
    if _are_satisfied(requirements):
        return []
    before = _get_installed_versions()
    names = {Requirement(requirement).name for requirement in requirements}
    missing = sorted(name for name in names if _get_installed_version(name) is None)
    must_move_numpy = _NUMBA in requirements and not _can_install(_NUMBA, _make_pins("numpy"))
    pins = _make_pins("torch") if must_move_numpy else _make_pins("torch", "numpy")
    # A resolver ignores installed packages that it is not given, and could break this one.
    own_requirements = [str(requirement) for requirement in _get_dependencies("chainer-compat")]
    with _write_constraints(*pins) as uri:
        arguments = [*_WHEELS_ONLY, "--constraint", uri, *requirements, *own_requirements]
        run_command(_build_install_command(*arguments), "installing packages")
    after = _get_installed_versions()
    for name, version in sorted(before.items()):
        if after.get(name, version) != version:
            reason = f", since no numba supports {version}" if name == "numpy" else ""
            print(f"Changed {name} from {version} to {after[name]}{reason}.", flush=True)
    return missing


def _are_satisfied(requirements: Iterable[str]) -> bool:
    """Return whether `requirements` and their transitive dependencies are installed and agree."""
    pending = [Requirement(requirement) for requirement in requirements]
    visited = {"torch"}  # Builds for conda and clusters get torch's dependencies in other ways.
    while pending:
        requirement = pending.pop()
        version = _get_installed_version(requirement.name)
        if version is None or not requirement.specifier.contains(version, prereleases=True):
            return False
        if requirement.name not in visited:
            visited.add(requirement.name)
            pending += _get_dependencies(requirement.name)
    return True


def _get_dependencies(name: str) -> list[Requirement]:
    """Return what the distribution `name` requires without extras; nothing if it is missing."""
    texts = metadata.requires(name) if _get_installed_version(name) else None
    requirements = map(Requirement, texts or ())
    return [r for r in requirements if r.marker is None or r.marker.evaluate({"extra": ""})]


def _can_install(requirement: str, pins: list[str]) -> bool:
    with _write_constraints(*pins) as uri:
        arguments = [*_WHEELS_ONLY, "--dry-run", "--constraint", uri, requirement]
        result = subprocess.run(_build_install_command(*arguments), capture_output=True)
        return result.returncode == 0


def _make_pins(*names: str) -> list[str]:
    return [f"{name}=={version}" for name in names if (version := _get_installed_version(name))]


def _build_chainer() -> None:
    # The constraint binds only the isolated build: with --no-deps nothing else is installed.
    command = _build_install_command("--no-deps", f"chainer=={CHAINER_VERSION}")
    with _write_constraints(BUILD_CONSTRAINT) as uri:
        if find_spec("pip"):
            # Old pip passes the first variable on to builds and new pip the second. Without
            # --use-pep517, old pip may build with the environment's own setuptools.
            variables = {"PIP_CONSTRAINT": uri, "PIP_BUILD_CONSTRAINT": uri}
            run_command([*command, "--use-pep517"], "installing Chainer", variables)
        else:
            run_command([*command, "--build-constraints", uri], "installing Chainer")


@contextmanager
def _write_constraints(*lines: str) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as directory:
        (file := Path(directory, "constraints.txt")).write_text("\n".join(lines))
        yield file.as_uri()  # Both installers would split a path at its spaces.


def _build_install_command(*arguments: str) -> list[str]:
    if find_spec("pip"):
        return [sys.executable, "-m", "pip", "install", *arguments]
    scripts = os.path.dirname(sys.executable)
    # `uv run` names its own binary in UV.
    uv = os.environ.get("UV") or shutil.which("uv") or shutil.which("uv", path=scripts)
    if uv is None:
        raise OSError(f"found neither pip nor uv; get pip with `{sys.executable} -m ensurepip`")
    return [uv, "pip", "install", "--python", sys.executable, *arguments]


def _get_installed_version(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def _get_installed_versions() -> dict[str, str]:
    """Return the version of each distribution. Of two with one name, the first on sys.path wins."""
    distributions = reversed(list(metadata.distributions()))
    return {distribution.name: distribution.version for distribution in distributions}
