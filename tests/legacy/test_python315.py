"""The hook under Python 3.15, in a subprocess. It needs only the standard library there."""

import importlib.metadata
import os
import shutil
import subprocess
from pathlib import Path

import pytest

import chainer_compat
from chainer_compat.legacy.known_versions import load_version_tables
from chainer_compat.legacy.replacement.ast_digest import Definitions
from chainer_compat.legacy.replacement.spec import load_replacements
from tests.legacy.test_patches import write_files

PACKAGE = Path(chainer_compat.__file__).parent


@pytest.fixture
def run_python(tmp_path):
    python = shutil.which("python3.15")
    if not python or subprocess.run([python, "-V"], capture_output=True, cwd=tmp_path).returncode:
        pytest.skip("python3.15 is not on PATH")

    def run(*arguments):
        paths = map(str, [PACKAGE / "legacy/startup", PACKAGE.parent, tmp_path])
        variables = {**os.environ, "PYTHONPATH": os.pathsep.join(paths)}
        result = subprocess.run(
            [python, *arguments], cwd=tmp_path, env=variables, capture_output=True, text=True
        )
        assert (result.returncode, result.stderr) == (0, "")
        return result.stdout.split()

    return run


def test_digests_equal_those_of_this_python(run_python):
    distribution, cases = importlib.metadata.distribution("espnet"), []
    for replacement in (r for part in load_version_tables() for r in load_replacements(part)):
        path = distribution.locate_file(replacement.module.replace(".", "/") + ".py")
        if path.exists():  # A module may exist only in old releases.
            cases.append((str(path), replacement.definitions))
    program = f"""
from chainer_compat.legacy.replacement.ast_digest import Definitions
for path, names in {cases!r}:
    print(Definitions(open(path, "rb").read()).compute_digest(names))
print(Definitions("lazy import os\\ndef f(): return os").compute_digest(["f"]))
"""
    expected = [Definitions(Path(path).read_bytes()).compute_digest(names) for path, names in cases]
    expected.append(Definitions("import os\ndef f(): return os").compute_digest(["f"]))
    assert run_python("-c", program) == expected


RECIPE = """
import sys
lazy import torchaudio, wave
lazy from torchaudio.functional import resample
lazy import pkg_resources
lazy from typeguard import check_argument_types
lazy import collections
assert "wave" not in sys.modules and "torchaudio" not in sys.modules
try:
    torchaudio.load
except ImportError:
    print(callable(pkg_resources.get_distribution), check_argument_types(), int("7"))
print(isinstance([], collections.Iterable))
"""


@pytest.mark.parametrize("flags", [(), ("-X", "lazy_imports=all")])
@pytest.mark.parametrize("arguments", [("recipe.py",), ("-c", "import recipe; recipe.sys")])
def test_lazy_imports_of_recipe_stay_lazy_and_get_fallbacks(tmp_path, run_python, flags, arguments):
    missing = "raise ImportError"
    write_files(
        tmp_path, {"torchaudio.py": missing, "pkg_resources.py": missing, "typeguard.py": ""}
    )
    write_files(tmp_path, {"path.sh": "", "recipe.py": RECIPE})
    assert run_python(*flags, *arguments) == ["True", "True", "7", "True"]


def test_lazy_import_of_espnet_counts_as_import(tmp_path, run_python):
    script = """
from chainer_compat.legacy.importing.recipe_detection import uses_espnet
print(uses_espnet(__file__))
lazy import espnet
print(uses_espnet(__file__))
"""
    write_files(tmp_path, {"espnet/__init__.py": "", "script.py": script})
    assert run_python("script.py") == ["False", "True"]


def test_lazily_imported_module_is_patched_on_first_use(tmp_path, run_python):
    script = "lazy import random\nlazy from random import randint\nprint(randint(3, 3.0))"
    write_files(tmp_path, {"path.sh": "", "script.py": script})
    assert run_python("script.py") == ["3"]
