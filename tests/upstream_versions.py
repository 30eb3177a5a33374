"""The source of each upstream version that a part's table names."""

import os
import subprocess

import pytest

from chainer_compat.legacy.known_versions import load_version_tables
from tests.releases import install_release, unpack_once

# A clone of ESPnet. Without it, the versions that no release has are not compared.
HISTORY_VARIABLE = "ESPNET_HISTORY"

PYPI_VERSIONS = """
    0.6.0 0.6.0.post1 0.6.1 0.6.2 0.6.3 0.7.0 0.8.0 0.9.0 0.9.1 0.9.2 0.9.3 0.9.4 0.9.5 0.9.6 0.9.7
    0.9.9 0.9.10 0.10.0 0.10.1 0.10.2 0.10.3 0.10.4 0.10.5 0.10.6 202204 202205 202207 202209 202211
    202301 202304 202308 202310 202402 202412 202506 202509 202511
""".split()  # noqa: SIM905


def list_upstream_versions(part):
    """Return the names of the versions in the table of `part`, to parametrize a test with."""
    by_title = [
        titles for module in load_version_tables()[part].values() for titles in module.values()
    ]
    return sorted({version for versions in by_title for version in versions.values()})


def get_upstream_tree(version):
    """Return a directory for PYTHONPATH with the `espnet` of the release or commit `version`."""
    if version in PYPI_VERSIONS:
        return install_release(version)
    if HISTORY_VARIABLE not in os.environ:
        pytest.skip(f"no release has this version; set {HISTORY_VARIABLE} to a clone of ESPnet")

    def extract_commit(directory):
        git = ["git", "-C", os.environ[HISTORY_VARIABLE], "archive", version, "espnet"]
        subprocess.run(["tar", "-xC", directory], input=subprocess.check_output(git), check=True)

    return unpack_once(version, extract_commit)
