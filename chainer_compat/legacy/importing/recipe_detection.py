"""Detecting a recipe's own files, their ESPnet version, and the year of their libraries.

ESPnet up to 0.9 counts as 2020, and installed torch 1.4. ESPnet 0.10 counts as 2021, and installed
torch 1.9. Later releases are named after their year.
"""

import os
import sys

LATEST_YEAR = 9999

_PACKAGES = ("espnet", "espnet2")
_CHECKOUT_DIRECTORIES = (*_PACKAGES, "utils", "egs")
_SITE_DIRECTORIES = ("site-packages", "dist-packages")
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
# A project that only vendors the `espnet` package has no marker, but may have a `utils` of its own.
_CHECKOUT_MARKERS = ("egs", "utils/data2json.sh")

# The `espnet` directory that a file belongs with, or None for the importable one; and whether the
# file is in one of a checkout's `_CHECKOUT_DIRECTORIES`.
_Location = tuple[str | None, bool]
_locations: dict[str, _Location | None] = {}
_package_years: dict[str, int] = {}


def is_recipe(filename: str) -> bool:
    """Return whether `filename` is recipe code.

    Recipe code is ESPnet's packages; a checkout's `utils`, `egs` and top-level scripts; and any
    directory that has a `path.sh`, with its `local` subdirectory.
    """
    return _find_location(filename) is not None


def uses_espnet(filename: str) -> bool:
    """Return whether `filename` is recipe code that gets the results of old libraries.

    A checkout's own `utils` and `egs` always do. Other recipe code does only in a process that
    imports ESPnet.
    """
    if (location := _get_location(filename)) is None:
        return False
    lazy_modules = getattr(sys, "lazy_modules", ())  # Python 3.15
    return location[1] or any(name in sys.modules or name in lazy_modules for name in _PACKAGES)


def find_package(filename: str) -> str | None:
    """Return the `espnet` directory that the recipe file `filename` belongs with, if any."""
    location = _get_location(filename)
    return (location[0] or _find_importable_package()) if location else None


def get_target_year(filename: str) -> int | None:
    """Return the year that `filename` was written for, or None if it is not recipe code."""
    if _get_location(filename) is None:
        return None
    return read_package_year(package) if (package := find_package(filename)) else LATEST_YEAR


def is_old_recipe(filename: str, until: int) -> bool:
    """Return whether `filename` is recipe code for the libraries of year `until` or earlier."""
    return (get_target_year(filename) or LATEST_YEAR) <= until


def is_old_caller(until: int, depth: int = 1) -> bool:
    """Return whether `uses_espnet` and `is_old_recipe` hold `depth` frames above the caller.

    A wrapper that `wrap_method` installed passes `depth=2`, since `wrap_method` adds a frame.
    """
    filename = sys._getframe(depth + 1).f_code.co_filename
    return uses_espnet(filename) and is_old_recipe(filename, until)


def is_library(filename: str) -> bool:
    """Return whether `filename` is in the standard library or an installed package except ESPnet.

    This function runs on every import, so it does no I/O.
    """
    for directory in _SITE_DIRECTORIES:
        _, separator, relative_path = filename.rpartition(directory + os.sep)
        if separator:
            return relative_path.partition(os.sep)[0] not in _PACKAGES
    return filename.startswith(_STANDARD_LIBRARY)


def _get_location(filename: str) -> _Location | None:
    if filename not in _locations:
        _locations[filename] = _find_location(filename)
    return _locations[filename]


def _find_location(filename: str) -> _Location | None:
    if filename.startswith("<") or is_library(filename):
        return None
    names = os.path.realpath(filename).split(os.sep)[:-1]
    roots = [names[:depth] for depth, name in enumerate(names) if name in _CHECKOUT_DIRECTORIES]
    for root in [names, *reversed(roots)]:
        if _path_exists(*root, "espnet", "__init__.py"):
            is_checkout = any(_path_exists(*root, marker) for marker in _CHECKOUT_MARKERS)
            return os.sep.join([*root, "espnet"]), is_checkout and root != names
    recipe = names[: names.index("local", -2)] if "local" in names[-2:] else names
    return (None, False) if _path_exists(*recipe, "path.sh") else None


def _find_importable_package() -> str | None:
    if module := sys.modules.get("espnet"):
        origin = getattr(module, "__file__", None)
    else:
        from importlib.util import find_spec

        spec = find_spec("espnet")
        origin = spec.origin if spec else None
    return os.path.dirname(origin) if origin else None


def read_package_year(package: str) -> int:
    """Return the year of the ESPnet release in the directory `package`."""
    if package not in _package_years:
        _package_years[package] = _parse_year(package)
    return _package_years[package]


def _parse_year(package: str) -> int:
    if (version := _read_text(package, "version.txt")) is None:  # Added in 0.9.7.
        return 2020
    if version.startswith("0."):
        return 2021 if version.startswith("0.1") else 2020
    return int(version[:4]) if version[:4].isdecimal() else LATEST_YEAR


def read_espnet_version(package: str | os.PathLike[str]) -> str | None:
    """Return the version in the version.txt, setup.py or dist-info of the directory `package`."""
    import glob
    import re

    if words := (_read_text(package, "version.txt") or "").split():
        return words[0]
    root = os.path.dirname(os.path.normpath(package)) or os.curdir
    if match := re.search(r"""\bversion\s*=\s*["']([^"']+)""", _read_text(root, "setup.py") or ""):
        return match[1]
    names = glob.glob("espnet-*.dist-info", root_dir=root)
    return names[0].removeprefix("espnet-").removesuffix(".dist-info") if names else None


def describe_espnet(package: str | os.PathLike[str]) -> str:
    return f"ESPnet {read_espnet_version(package) or 'of no stated version'} from {package}"


def _read_text(directory: str | os.PathLike[str], name: str) -> str | None:
    if not os.path.isfile(path := os.path.join(directory, name)):
        return None
    with open(path, "rb") as file:
        return file.read().decode(errors="replace").removeprefix("\ufeff").strip()


def _path_exists(*names: str) -> bool:
    return os.path.exists(os.sep.join(names))
