"""Write each part's table of upstream versions, from ESPnet's releases and its git history.

A version is named after the oldest release that has it, or else the oldest commit. With --diff,
each is shown beside the one most like it, to show what the replacement has to handle.
"""

import argparse
import ast
import difflib
import functools
import json
import os
import pkgutil
import subprocess
from pathlib import Path

import chainer_compat
from chainer_compat.legacy import parts
from chainer_compat.legacy.replacement.ast_digest import Definitions
from chainer_compat.legacy.replacement.spec import load_replacements
from tests.releases import install_release
from tests.upstream_versions import HISTORY_VARIABLE, PYPI_VERSIONS

OLDEST_TAG = "v.0.6.0"


@functools.cache
def collect_sources(module, history):
    """Return each text that a module has had, with the name of its first release or commit."""

    def run_git(*arguments, check=True):
        return subprocess.run(["git", "-C", history, *arguments], capture_output=True, check=check)

    file, found = module.replace(".", "/") + ".py", {}
    for version in PYPI_VERSIONS:
        if (path := install_release(version) / file).exists():
            found.setdefault(path.read_bytes(), version)
    span = ["--full-history", "--reverse", f"{OLDEST_TAG}..HEAD", "--", file]
    commits = run_git("rev-list", "-1", OLDEST_TAG).stdout + run_git("rev-list", *span).stdout
    for commit in commits.decode().split():
        if source := run_git("show", f"{commit}:{file}", check=False).stdout:
            found.setdefault(source, commit[:9])
    return found


@functools.cache
def parse_definitions(source):
    try:
        return Definitions(source)
    except SyntaxError:  # A few commits hold the marks of a merge conflict.
        return Definitions("")


def collect_upstream_versions(replacement, history):
    """Return the name and a source of each version, by its digest."""
    versions = {}
    for source, name in collect_sources(replacement.module, history).items():
        if digest := replacement.compute_digest(parse_definitions(source)):
            versions.setdefault(digest, (name, source))
    return versions


def get_code_lines(source, definitions):
    used = {name.partition(".")[0] for name in definitions} | parse_definitions(
        source
    ).find_used_globals(definitions)
    tree = ast.parse(source)
    tree.body = [n for n in tree.body if not hasattr(n, "name") or n.name in used]
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(
            node
        ):
            node.body[0] = ast.Pass()
    return ast.unparse(tree).splitlines()


def print_differences(versions, definitions):
    earlier = {}
    for name, source in versions.values():
        lines = get_code_lines(source, definitions)
        differences = [
            list(difflib.unified_diff(old, lines, old_name, name, n=0, lineterm=""))
            for old_name, old in earlier.items()
        ]
        print(*min(differences, key=len, default=[]), sep="\n")
        earlier[name] = lines


def write_table(part, history, show_differences):
    table = {}
    for first in load_replacements(part):
        for replacement in first.iter_with_fallbacks():
            versions = collect_upstream_versions(replacement, history)
            names = {digest: name for digest, (name, _) in versions.items()}
            table.setdefault(replacement.module, {})[replacement.title] = names
            print(f"{part}: {replacement.module}.{replacement.title}:", *names.values())
            if show_differences:
                print_differences(versions, replacement.definitions)
    path = Path(parts.__file__).with_name(f"{part}.json")
    path.write_text(json.dumps(table, indent=2) + "\n")


def main():
    known = [module.name for module in pkgutil.iter_modules(parts.__path__)]
    parser = argparse.ArgumentParser("tools/known_versions", description=__doc__)
    parser.add_argument("parts", nargs="*", default=known, help=f"default: {' '.join(known)}")
    parser.add_argument(
        "--history",
        default=os.environ.get(HISTORY_VARIABLE),
        required=HISTORY_VARIABLE not in os.environ,
        help=f"a clone of ESPnet (default: ${HISTORY_VARIABLE})",
    )
    parser.add_argument("--diff", action="store_true", help="show how the versions differ")
    arguments = parser.parse_args()
    chainer_compat.enable()  # A part may import Chainer.
    for part in arguments.parts:
        write_table(part, arguments.history, arguments.diff)


if __name__ == "__main__":
    main()
