"""Which torch version a recipe's code was written for.

The sources are, in order: `--torch-version`, the checkout's old environment, and the version that
its ESPnet release installed by default.
"""

import functools
import os
import re
import sys
from pathlib import Path
from typing import NamedTuple

from chainer_compat.legacy.importing.recipe_detection import (
    LATEST_YEAR,
    find_package,
    read_espnet_version,
    read_package_year,
    uses_espnet,
)
from chainer_compat.legacy.options import TORCH_VERSION
from chainer_compat.legacy.patches.old_environment import find_torch_version
from chainer_compat.legacy.replacement.ast_digest import Definitions

_DEFAULT_VERSIONS = {2020: (1, 4), 2021: (1, 9), 2022: (1, 13)}
_RELEASE_BEFORE_0_9 = re.compile(r"0\.[5-8]\.")  # These installed torch 1.0.
_FILE_ADDED_IN_0_9_5 = "nets/pytorch_backend/conformer/argument.py"
# The AST digest of each function of ESPnet 0.9.5 to 0.9.10 that divides integer tensors. This one
# does so for the multi-speaker model's --report-cer and --report-wer.
_UPSTREAM_DIVISIONS = {"PIT.min_pit_sample": "6c4d7487329dddd1"}


class TorchTarget(NamedTuple):
    """The torch version that some code was written for.

    Attributes:
        version: The (major, minor) version.
        is_ambiguous: Whether `version` is only the default of a release that also supported 1.7.
    """

    version: tuple[int, int]
    is_ambiguous: bool = False


_CURRENT_TARGET = TorchTarget((LATEST_YEAR, 0))


def get_torch_target(filename: str) -> TorchTarget:
    """Return the target of `filename`. Code that does not use ESPnet targets the current torch."""
    if not uses_espnet(filename):
        return _CURRENT_TARGET
    return _find_target(find_package(filename), os.environ.get(TORCH_VERSION.variable))


def get_caller_target(depth: int) -> TorchTarget:
    """Return the target of the code `depth` frames above the function that calls this one."""
    return get_torch_target(sys._getframe(depth + 1).f_code.co_filename)


@functools.cache
def is_upstream_division(filename: str, name: str) -> bool:
    """Return whether the function `name` is unedited, and so ran on both torch 1.4 and 1.7."""
    if (digest := _UPSTREAM_DIVISIONS.get(name)) is None:
        return False
    return Definitions(Path(filename).read_bytes()).compute_digest([name]) == digest


@functools.cache
def _find_target(package: str | None, option_text: str | None) -> TorchTarget:
    """`option_text` is only a cache key, since `enable` can change the option."""
    if version := TORCH_VERSION.get() or (package and find_torch_version(os.path.dirname(package))):
        return TorchTarget(version)
    if not package or (year := read_package_year(package)) not in _DEFAULT_VERSIONS:
        return _CURRENT_TARGET
    is_ambiguous = year == 2020 and _is_ambiguous(Path(package))
    if not is_ambiguous and _RELEASE_BEFORE_0_9.match(read_espnet_version(package) or ""):
        return TorchTarget((1, 0))
    return TorchTarget(_DEFAULT_VERSIONS[year], is_ambiguous)


def _is_ambiguous(package: Path) -> bool:
    """Return whether `package` is ESPnet 0.9.5 to 0.9.10, which supported torch 1.4 and 1.7."""
    # 0.9.5 and 0.9.6 have no version.txt, and a fork's setup.py may state a version of its own.
    if release := re.match(r"\W*0\.(\d+)\.(\d+)", read_espnet_version(package) or ""):
        is_stated = (9, 5) <= (int(release[1]), int(release[2])) <= (9, 10)
        if is_stated or (package / "version.txt").exists():
            return is_stated
    return (package / _FILE_ADDED_IN_0_9_5).exists()
