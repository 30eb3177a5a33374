"""The imports that Python source code cannot run without, read from its syntax tree."""

import ast
import os
import re
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

_CATCHES_IMPORT_ERROR = re.compile(r"\b(ImportError|ModuleNotFoundError|(Base)?Exception)\b")
# A condition like this chooses the imports that suit the interpreter, or those that are installed.
_TESTS_ENVIRONMENT = re.compile(
    r"TYPE_CHECKING|(?i:version|platform|available|\bhas_|\bhave_)|\bPY[23]\b|os\.name|find_spec"
)
_PYTHON2_SHEBANG = re.compile(rb"#!.*python2")
_PYTHON2_MODULES = re.compile(
    r"ConfigParser|HTMLParser|Queue|StringIO|__builtin__|cPickle|cStringIO|urllib2|urlparse"
)


@dataclass(frozen=True)
class Import:
    """`from <level dots><module> import <names>`, or with no `names`, `import <module>`."""

    module: str
    names: tuple[str, ...] = ()
    level: int = 0


def parse_python3(source: bytes) -> ast.Module | None:
    """Return the syntax tree of `source`, or None if it is not a Python 3 program."""
    if _PYTHON2_SHEBANG.match(source):
        return None
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source)
    except (SyntaxError, ValueError, RecursionError):
        return None
    imports = iter_required_imports(tree.body, in_functions=False)
    is_python2 = any(_PYTHON2_MODULES.fullmatch(statement.module) for statement in imports)
    return None if is_python2 else tree


def iter_required_imports(nodes: Iterable[ast.AST], in_functions: bool) -> Iterator[Import]:
    """Yield the imports in `nodes` whose failure would stop the program.

    Args:
        nodes: The statements to search, recursively.
        in_functions: Include the imports in function bodies, which run only when called.
    """
    for node in nodes:
        children: Iterable[ast.AST] = ()
        match node:
            case ast.Import():
                yield from (Import(alias.name) for alias in node.names)
            case ast.ImportFrom():
                yield Import(node.module or "", tuple(a.name for a in node.names), node.level)
            case ast.FunctionDef() | ast.AsyncFunctionDef() if not in_functions:
                pass
            case ast.If() if _TESTS_ENVIRONMENT.search(ast.unparse(node.test)):
                pass
            case ast.Try() if any(map(_tolerates_import_error, node.handlers)):
                children = node.finalbody
            case ast.With() if any(map(_names_import_error, node.items)):
                pass
            case ast.ExceptHandler() | ast.expr():
                pass
            case _:
                children = ast.iter_child_nodes(node)
        yield from iter_required_imports(children, in_functions)


def _names_import_error(node: ast.AST) -> bool:
    return bool(_CATCHES_IMPORT_ERROR.search(ast.unparse(node)))


def _tolerates_import_error(handler: ast.ExceptHandler) -> bool:
    catches = handler.type is None or _names_import_error(handler.type)
    stops = any(re.match(r"raise\b|(sys\.)?exit\(", ast.unparse(line)) for line in handler.body)
    return catches and not stops


def iter_sys_path_additions(tree: ast.Module) -> Iterator[str]:
    """Yield the literal part of each path that the program adds to `sys.path`."""
    for node in ast.walk(tree):
        match node:
            case ast.Call(ast.Attribute(ast.Attribute(ast.Name("sys"), "path")), [*_, argument]):
                literals = [
                    part
                    for part in ast.walk(argument)
                    if isinstance(part, ast.Constant) and isinstance(part.value, str)
                ]
                literals.sort(key=lambda part: (part.lineno, part.col_offset))
                path = os.sep.join(str(part.value) for part in literals)
                yield path if isinstance(argument, ast.Constant) else path.lstrip(os.sep)
