"""Finding the `espnet` package in what a user calls their checkout."""

from pathlib import Path


def find_checkout(path: Path) -> Path:
    """Return the checkout that is or contains `path`; for a bare package, the package itself."""
    directory = path.expanduser().resolve()
    if not directory.is_dir():
        raise NotADirectoryError(f"{path} is not a directory")
    if _is_package(directory):
        # The parent may be a home directory, which must not be on every interpreter's sys.path.
        in_checkout = any((directory.parent / name).exists() for name in ("setup.py", "egs"))
        return directory.parent if in_checkout else directory
    if _is_package(directory / "espnet"):
        return directory
    for ancestor in directory.parents:
        if ancestor.name == "egs" and _is_package(ancestor.parent / "espnet"):
            return ancestor.parent
    raise FileNotFoundError(f"{path} is no checkout of ESPnet1: it has no espnet/__init__.py")


def find_optional_checkout(path: Path) -> Path | None:
    """Return `find_checkout(path)`, or None if `path` is in no checkout."""
    try:
        return find_checkout(path)
    except FileNotFoundError:
        return None


def get_package_directory(checkout: Path) -> Path:
    """Return the directory of the `espnet` package in `checkout`."""
    return checkout if _is_package(checkout) else checkout / "espnet"


def _is_package(directory: Path) -> bool:
    is_nested = (directory / "espnet" / "__init__.py").exists()
    return directory.name == "espnet" and (directory / "__init__.py").exists() and not is_nested
