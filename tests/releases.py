"""ESPnet's releases from PyPI, kept in the virtual environment but off its path."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from filelock import FileLock

RELEASES_DIRECTORY = Path(os.environ.get("ESPNET_RELEASES") or Path(sys.prefix, "espnet-releases"))


def unpack_once(version, unpack):
    """Return the directory of `version`, calling `unpack(directory)` if no process has yet."""
    directory = RELEASES_DIRECTORY / version
    RELEASES_DIRECTORY.mkdir(exist_ok=True)
    with FileLock(RELEASES_DIRECTORY / f"{version}.lock"):
        if not directory.exists():
            partial_directory = Path(tempfile.mkdtemp(dir=RELEASES_DIRECTORY))
            unpack(partial_directory)
            partial_directory.rename(directory)
    return directory


def install_release(version):
    """Return the directory that contains this release's `espnet` package, installed on demand."""

    def install(directory):
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
        subprocess.run([*pip, "--target", directory, f"espnet=={version}"], check=True)

    return unpack_once(version, install)
