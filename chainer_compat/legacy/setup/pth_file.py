"""The .pth file that calls `activate` in every interpreter of this environment."""

import os
import re
import site
import sysconfig
from pathlib import Path

from chainer_compat.legacy.saved_configuration import saved_configuration

HEADER = "# Written by `chainer-compat setup`, and removed by `chainer-compat setup --undo`.\n"
# Python reads .pth files in order, and another may be what makes this package importable.
_FILENAME = "zz-chainer-compat.pth"
# Once this package has been uninstalled, the file does nothing.
_PROGRAM = """\
try: from chainer_compat.legacy.activation import activate
except ImportError: pass
else: activate(**{})"""
# From Python 3.15 on, a .start file of the same name replaces the .pth file's deprecated import
# line. An entry point takes no arguments and must outlive this package, so it is a module of its
# own, which runs that line.
_ENTRY_MODULE = "_chainer_compat_start"
_ENTRY_SOURCE = f"""\
import os


def activate():
    with open(os.path.join(os.path.dirname(__file__), "{_FILENAME}"), "rb") as file:
        exec(file.read(), {{}})
"""


def get_path() -> Path:
    """Return the path of the .pth file, present or not."""
    return _get_writable_directory("purelib") / _FILENAME


def get_release_directory(version: str) -> Path:
    """Return where `setup --espnet` keeps `version`: not on sys.path, and apart from pip's copy."""
    if not re.fullmatch(r"\d[\w.]*", version):
        raise ValueError(f"--espnet takes a version such as 0.9.6 or 202412, not {version!r}")
    return _get_writable_directory("data") / "share" / "chainer-compat" / f"espnet-{version}"


def get_tools_directory() -> Path:
    """Return where `setup --tools` keeps what it downloads, for all checkouts."""
    return _get_writable_directory("data") / "share" / "chainer-compat" / "tools"


def _get_writable_directory(name: str) -> Path:
    """Return sysconfig's path `name`; as in pip, the user's if the environment is read-only."""
    if site.ENABLE_USER_SITE and not os.access(sysconfig.get_path("purelib"), os.W_OK):
        return Path(sysconfig.get_path(name, sysconfig.get_preferred_scheme("user")))
    return Path(sysconfig.get_path(name))


def write_files() -> None:
    """Save `saved_configuration`. Each write is atomic, since jobs may be starting meanwhile."""
    file = get_path()
    file.parent.mkdir(parents=True, exist_ok=True)
    saved_configuration.file = str(file)
    program = _PROGRAM.format(ascii(vars(saved_configuration)))
    write_atomically(file, f"{HEADER}import sys; exec({program!a})\n")
    write_atomically(file.with_name(f"{_ENTRY_MODULE}.py"), HEADER + _ENTRY_SOURCE)
    write_atomically(file.with_suffix(".start"), f"{HEADER}{_ENTRY_MODULE}:activate\n")


def remove_files() -> None:
    """Remove what `write_files` wrote, each file before those that it refers to."""
    file = get_path()
    bytecode = file.parent.glob(f"__pycache__/{_ENTRY_MODULE}.*.pyc")
    module = file.with_name(f"{_ENTRY_MODULE}.py")
    for path in (file.with_suffix(".start"), module, *bytecode, file):
        path.unlink(missing_ok=True)


def write_atomically(file: Path, text: str, mode: int = 0o666) -> None:
    """Replace `file` with `text`. The umask applies to `mode`."""
    temporary_file = file.with_name(f".{file.name}.{os.getpid()}")
    try:
        temporary_file.touch(mode)
        temporary_file.write_bytes(os.fsencode(text))
        temporary_file.replace(file)
    finally:
        temporary_file.unlink(missing_ok=True)
