"""The entry point of the .pth file that `chainer-compat setup` writes.

Installed files name `activate` and its keywords, and suppress ImportError: renaming or moving it
would silently disable every patch. Each interpreter imports this module, so keep its imports few.
"""

import os
import stat
import sys

from chainer_compat.legacy.importing.finder import install_import_hook
from chainer_compat.legacy.saved_configuration import saved_configuration

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec


def activate(file: str, **attributes: object) -> None:
    """Make a checkout importable, and install the import hook.

    Args:
        file: The path of the .pth file.
        **attributes: The other attributes of `SavedConfiguration`.
    """
    if saved_configuration.file:  # A virtual environment reads its .pth files twice.
        return
    vars(saved_configuration).update(attributes, file=file)
    if checkout := _select_checkout():
        # After PYTHONPATH and the standard library, but before an ESPnet that pip installed.
        site_directory = os.path.dirname(file)
        index = sys.path.index(site_directory) if site_directory in sys.path else len(sys.path)
        sys.path.insert(index, _create_path_entry(checkout))
    install_import_hook()


def _select_checkout() -> str | None:
    """Return the checkout around the script or the working directory, or else the latest one."""
    for path in (*sys.argv[:1], "."):
        try:
            real_path = os.path.realpath(path, strict=True) if path else ""
        except OSError:  # "-c", "-m", or a working directory that has been deleted.
            continue
        if checkout := _find_enclosing_checkout(real_path):
            return checkout
    return saved_configuration.checkouts[-1] if saved_configuration.checkouts else None


def _find_enclosing_checkout(path: str) -> str | None:
    """Return the innermost checkout, set up or not, that contains the real path `path`."""
    # An environment may lie inside one checkout and serve another.
    if "site-packages" in path or path.startswith(os.path.realpath(sys.prefix) + "/bin/"):
        return None
    child = ""
    while path not in ("", os.sep):
        if path in saved_configuration.checkouts:
            return path
        if os.path.exists(f"{path}/espnet/__init__.py"):
            is_clone = os.path.exists(f"{path}/egs") or os.path.exists(f"{path}/setup.py")
            # In a sticky directory such as /tmp, any user could have created those files.
            if is_clone and not os.stat(path).st_mode & stat.S_ISVTX:
                return path
            if os.path.basename(child) == "espnet":  # A bare package.
                return child
        path, child = os.path.dirname(path), path
    return None


def _create_path_entry(checkout: str) -> str:
    init_file = os.path.join(checkout, "__init__.py")
    if os.path.isdir(os.path.join(checkout, "espnet")) or not os.path.exists(init_file):
        return checkout
    sys.path_importer_cache[init_file] = _BarePackageFinder(init_file)
    return init_file


class _BarePackageFinder:
    """A path entry finder that provides only `espnet`, not the modules beside its directory."""

    def __init__(self, init_file: str) -> None:
        self._init_file = init_file

    def find_spec(self, name: str, target: object = None) -> "ModuleSpec | None":
        if name != "espnet":
            return None
        from importlib.util import spec_from_file_location

        return spec_from_file_location(name, self._init_file)
