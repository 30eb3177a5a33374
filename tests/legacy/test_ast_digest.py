"""What counts as an edit of a definition."""

import ast
import importlib.metadata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from chainer_compat.legacy.known_versions import load_version_tables
from chainer_compat.legacy.replacement.ast_digest import Definitions
from chainer_compat.legacy.replacement.spec import load_replacements

UPSTREAM = '''
import logging
import numpy as np

LIMIT = 3


def helper(x):
    return np.abs(x)[:LIMIT]


def unrelated():
    return 1


class Loader(object):
    def read(self, path):
        """Read."""
        return helper(self._open(f"{path}.ark"))

    def _open(self, path):
        return path

    def assemble(self):
        logging.info("two words")
'''


def compute_digest(source, name="Loader"):
    return Definitions(source).compute_digest([name])


def edit_source(old, new):
    assert old in UPSTREAM
    return UPSTREAM.replace(old, new) if old else UPSTREAM + new


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"""Read."""', "# A comment."),
        ('"two words"', "\n'two ' u'words',\n"),
        ('"two words"', 'f"two words"'),
        ('f"{path}.ark"', 'f"{path}" ".ark"'),
        ("Loader(object)", "Loader"),
        ("def helper(x):", "def helper(x: np.ndarray) -> list:"),
        ("import logging\nimport numpy as np", "import numpy as np, os\nimport logging"),
        ("\n", "\r\n"),
        ("return 1", "return 2"),
        ("", "def extra():\n    return helper(1)"),
        ("", "logger = logging.getLogger(__name__)"),
        ("", "if __name__ == '__main__':\n    LIMIT = 4"),
    ],
)
def test_digest_ignores_cosmetic_and_unrelated_changes(old, new):
    assert compute_digest(edit_source(old, new)) == compute_digest(UPSTREAM)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("LIMIT = 3", "LIMIT = 3.0"),
        ("np.abs(x)", "np.abs(x)[::2]"),
        ("import numpy as np", "import cupy as np"),
        ("def helper", "@cache\ndef helper"),
        ("Loader(object)", "Loader(Base)"),
        ("", "    def extra(self): return 1"),
        ("", "LIMIT += 1"),
        ("", "from custom import helper"),
        ("", "from custom import *"),
        ("", "try:\n    from custom import helper\nexcept ImportError:\n    pass"),
        ("", "Loader.read = unrelated"),
        ("", "setattr(Loader, 'read', unrelated)"),
        ("", "patch(Loader)"),
        ("", "np.abs = unrelated"),
        ("", "globals()['helper'] = unrelated"),
        ("", "def set_limit(n):\n    global LIMIT\n    LIMIT = n"),
        ("", "def install():\n    patch(Loader)\ninstall()"),
        ("", "class Loader(Loader):\n    size = 1"),
    ],
)
def test_digest_changes_when_definition_or_used_global_changes(old, new):
    assert compute_digest(edit_source(old, new)) != compute_digest(UPSTREAM)


def test_method_digest_covers_only_reachable_code():
    expected = compute_digest(UPSTREAM, "Loader.read")
    assert compute_digest(edit_source("two words", "three"), "Loader.read") == expected
    assert compute_digest(edit_source("return path", "return path[1:]"), "Loader.read") != expected
    assert compute_digest(edit_source("LIMIT = 3", "LIMIT = 4"), "Loader.read") != expected
    assert compute_digest(UPSTREAM, "Absent") is None


def test_digest_skips_ignored_globals():
    digests = [
        Definitions(s).compute_digest(["Loader"], ["LIMIT"])
        for s in (UPSTREAM, edit_source("= 3", "= 4"))
    ]
    assert digests[0] == digests[1]


def read_espnet_source(module):
    file = module.replace(".", "/") + ".py"
    return importlib.metadata.distribution("espnet").locate_file(file).read_text()


@pytest.mark.parametrize("part", load_version_tables())
def test_version_tables_match_installed_release_in_any_formatting(part):
    """The tables were written on one Python, so on any other this also shows that they agree."""
    for first in load_replacements(part):
        for replacement in first.iter_with_fallbacks():
            if replacement.module == "espnet.nets.chainer_backend.transformer.plot":
                continue  # ESPnet removed it after 0.9.7.
            source = read_espnet_source(replacement.module)
            for text in (source, ast.unparse(ast.parse(source))):
                digest = replacement.compute_digest(Definitions(text))
                assert digest in load_version_tables()[part][replacement.module][replacement.title]


@settings(max_examples=25)
@given(st.data())
def test_batching_digest_changes_with_any_integer_literal(data):
    (replacement,) = load_replacements("batching")
    tree = ast.parse(source := read_espnet_source(replacement.module))
    numbers = [n for n in ast.walk(tree) if isinstance(n, ast.Constant) and type(n.value) is int]
    data.draw(st.sampled_from(numbers)).value += 1
    changed = replacement.compute_digest(Definitions(ast.unparse(tree)))
    assert changed != replacement.compute_digest(Definitions(source))
