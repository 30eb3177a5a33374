"""The modules that a recipe's programs import and that this Python lacks. Nothing is run."""

import os
import sys
from collections.abc import Iterator, Mapping
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from pathlib import Path

from chainer_compat.legacy.importing.recipe_detection import is_library
from chainer_compat.legacy.setup.doctor.python_imports import (
    Import,
    iter_required_imports,
    iter_sys_path_additions,
    parse_python3,
)
from chainer_compat.legacy.setup.doctor.script_graph import build_script_graph


def find_missing_modules(recipe: Path, variables: Mapping[str, str]) -> dict[str, Path]:
    """Return each missing module, with the first file that imports it.

    Args:
        recipe: The directory with run.sh.
        variables: The environment after the recipe's path.sh has been sourced.
    """
    graph = build_script_graph(recipe, variables)
    scanner = _ImportScanner(recipe, graph.python_path)
    for script in graph.python_scripts:
        scanner.scan_file(script, Path(os.path.realpath(script)).parent, is_script=True)
    for path, source in graph.snippets:
        scanner.scan_source(source.encode(), path, recipe, is_script=True)
    return scanner.missing


class _ImportScanner:
    """Follows imports through ESPnet's and the recipe's modules, but not through libraries."""

    def __init__(self, recipe: Path, python_path: list[Path]) -> None:
        self.missing: dict[str, Path] = {}
        self._recipe = recipe
        self._python_path = python_path
        self._visited: set[tuple[str, bool]] = set()

    def scan_file(self, path: Path, script_directory: Path, is_script: bool) -> None:
        if (key := (os.path.realpath(path), is_script)) not in self._visited:
            self._visited.add(key)
            if os.access(path, os.R_OK):
                self.scan_source(path.read_bytes(), path, script_directory, is_script)

    def scan_source(
        self, source: bytes, path: Path, script_directory: Path, is_script: bool
    ) -> None:
        """Record what `source` lacks. `script_directory` is the program's `sys.path[0]`."""
        if (tree := parse_python3(source)) is None:
            return
        # An addition may be relative to the working directory, or computed from `__file__`.
        bases = [self._recipe, script_directory, script_directory.parent]
        self._python_path += [base / p for p in iter_sys_path_additions(tree) for base in bases]
        search_path = [script_directory, *dict.fromkeys(self._python_path)]
        # A library's functions import what only some options need, such as kenlm.
        for statement in iter_required_imports(tree.body, in_functions=is_script):
            # The import hook provides pkg_resources, and defers torchaudio's error to its use.
            package = statement.module.partition(".")[0]
            if package == "pkg_resources" or (package == "torchaudio" and not is_script):
                continue
            for spec in self._iter_imported_specs(statement, path, search_path):
                if _is_recipe_source(spec):
                    self.scan_file(Path(str(spec.origin)), script_directory, is_script=False)

    def _iter_imported_specs(
        self, statement: Import, importer: Path, search_path: list[Path]
    ) -> Iterator[ModuleSpec]:
        """Yield the spec of each module that `statement` loads, or record the missing one."""
        names = statement.module.split(".") if statement.module else []
        locations = [str(importer.parents[min(statement.level, len(importer.parents)) - 1])]
        for index, name in enumerate(names):
            if index or statement.level:
                spec = PathFinder.find_spec(name, locations)
            else:
                spec = _find_top_level(name, search_path)
            if spec is None:
                if not statement.level:
                    self.missing.setdefault(".".join(names[: index + 1]), importer)
                return
            yield spec
            locations = list(spec.submodule_search_locations or ())
            # A library may create its submodules at run time, as six.moves is.
            if not locations or is_library(locations[0] + os.sep):
                return
        yield from filter(None, (PathFinder.find_spec(name, locations) for name in statement.names))


def _find_top_level(name: str, search_path: list[Path]) -> ModuleSpec | None:
    if name in sys.stdlib_module_names or name == "__main__":
        return ModuleSpec(name, None)
    local = PathFinder.find_spec(name, [str(path) for path in search_path])
    if local and local.origin:  # A bare directory is only the last resort, as in `import`.
        return local
    if name in sys.modules:
        return sys.modules[name].__spec__ or ModuleSpec(name, None)
    return find_spec(name) or local


def _is_recipe_source(spec: ModuleSpec) -> bool:
    return bool(spec.origin and spec.origin.endswith(".py") and not is_library(spec.origin))
