"""Digests that show whether some definitions in a module's source have been edited.

Two sources have the same digest if those definitions, and the globals that they use, differ only
in comments, docstrings, annotations, formatting and the order of imports.
"""

import ast
import hashlib
from collections.abc import Collection, Iterable, Iterator
from functools import cache, cached_property

_Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
_Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef

# Marks a statement that may bind any name, such as `from x import *`.
_ANY_NAME = "*"
# `is_lazy` is new in Python 3.15. Ignoring it gives the same digest on every Python.
_IGNORED_FIELDS = {"annotation", "ctx", "is_lazy", "kind", "returns", "type_comment"}


class _Statement:
    def __init__(self, node: ast.stmt) -> None:
        self.node = node
        self.bound = _find_bound_names([node])
        self.imports: dict[str, list[str]] = {}
        if isinstance(node, ast.Import | ast.ImportFrom):
            for name, origin in _iter_imported_names(node):
                if origin not in self.imports.setdefault(name, []):
                    self.imports[name].append(origin)
        self.mutated: set[str] = set()
        for child in ast.walk(node):
            match child:
                case ast.Global(names):
                    self.mutated.update(names)
                case ast.Attribute() | ast.Subscript() if not isinstance(child.ctx, ast.Load):
                    self.mutated.add(_get_root_name(child))
                case ast.Call(ast.Name("setattr" | "delattr"), [target, *_]):
                    self.mutated.add(_get_root_name(target))
        if not isinstance(node, _Definition) and {"globals", "exec"} & _find_globals(node):
            self.bound.add(_ANY_NAME)


class Definitions:
    """The top-level statements of one module's `source`.

    A definition is named as in "make_batchset" or, for one method, "Loader.read".
    """

    def __init__(self, source: str | bytes) -> None:
        body = ast.parse(source).body
        self._statements = [_Statement(node) for node in body if not _is_main_block(node)]
        self._get_statements = cache(self._serialize_statements)

    def compute_digest(self, names: Collection[str], ignored: Collection[str] = ()) -> str | None:
        """Return a digest of the definitions `names`, or None if the module has none of them.

        The digest covers the globals that they use, except for those in `ignored`.
        """
        if not any(name.partition(".")[0] in s.bound for name in names for s in self._statements):
            return None
        covered = {*names, *self.find_used_globals(names, ignored)}
        serialized = {name: self._get_statements(name)[0] for name in covered}
        text = ascii(sorted(item for item in serialized.items() if item[1]))
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    def find_used_globals(self, names: Iterable[str], ignored: Collection[str] = ()) -> set[str]:
        """Return the globals that `names` use, transitively, except for those in `ignored`."""
        used, pending = set[str](), set(names)
        while pending:
            added = self._get_statements(pending.pop())[1].difference(used, ignored)
            used |= added
            pending |= added
        return used

    def find_undecorated_names(self) -> set[str]:
        """Return the names that are bound only by a `def` or `class` without decorators."""
        undecorated, others = set(), set()
        for statement in self._statements:
            if isinstance(node := statement.node, _Definition) and not node.decorator_list:
                undecorated.add(node.name)
            else:
                others |= statement.bound
        return undecorated - others

    def _serialize_statements(self, definition: str) -> tuple[list[str], set[str]]:
        """Return the serialized statements that affect `definition`, and the globals they use."""
        name, _, method = definition.partition(".")
        is_local = any(name in s.bound and not s.imports for s in self._statements)
        serialized: list[str] = []
        used: set[str] = set()
        for statement in self._statements:
            node = statement.node
            if name in statement.imports:
                if not set(origins := statement.imports[name]) <= set(serialized[-1:]):
                    serialized += origins
                continue
            if method and isinstance(node, ast.ClassDef) and node.name == name:
                node = _extract_method(node, method)
            elif not self._may_change(statement, name, is_local, is_bound=bool(serialized)):
                continue
            serialized.append(_serialize_node(node))
            used |= _find_globals(node)
        return serialized, used - {name}

    def _may_change(self, statement: _Statement, name: str, is_local: bool, is_bound: bool) -> bool:
        if name in statement.bound or name in statement.mutated:
            return True
        if _ANY_NAME in statement.bound:
            return is_bound or not any(name in s.bound for s in self._statements)
        # A statement that reads a local definition at import time may mutate it. The same is not
        # assumed of an imported name, or any `logging.getLogger()` would count as an edit.
        return is_local and name in self._import_time_reads[statement]

    @cached_property
    def _import_time_reads(self) -> dict[_Statement, set[str]]:
        """The globals that each statement reads at import time, also in the functions it calls."""
        functions = {
            s.node.name: s.node for s in self._statements if isinstance(s.node, ast.FunctionDef)
        }
        reads = {}
        for statement in self._statements:
            nodes = list(_walk_import_time_nodes(statement.node))
            names = {node.id for node in nodes if isinstance(node, ast.Name)}
            called = {node.func for node in nodes if isinstance(node, ast.Call)}
            called.update(*(n.decorator_list for n in nodes if isinstance(n, _Definition)))
            pending = {node.id for node in called if isinstance(node, ast.Name)} & functions.keys()
            while pending:
                added = _find_globals(functions[pending.pop()]) - names
                names |= added
                pending |= added & functions.keys()
            reads[statement] = names
        return reads


def _is_main_block(node: ast.stmt) -> bool:
    match node:
        case ast.If(ast.Compare(ast.Name("__name__"), [ast.Eq()], [ast.Constant("__main__")])):
            return not node.orelse
    return False


def _iter_imported_names(node: ast.Import | ast.ImportFrom) -> Iterator[tuple[str, str]]:
    """Yield each name that the import `node` binds, with the dotted path of its origin."""
    for alias in node.names:
        if isinstance(node, ast.ImportFrom):
            package = "." * node.level + (node.module or "")
            yield alias.asname or alias.name, f"{package}.{alias.name}"
        else:
            origin = alias.name if alias.asname else alias.name.partition(".")[0]
            yield alias.asname or origin, origin


def _get_root_name(node: ast.expr) -> str:
    """Return "a" for `a.b[0].c`."""
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return node.id if isinstance(node, ast.Name) else ""


def _walk_import_time_nodes(node: ast.AST) -> Iterator[ast.AST]:
    """Yield `node` and its descendants, except for the bodies of functions."""
    yield node
    for field, value in ast.iter_fields(node):
        if field not in _IGNORED_FIELDS and not (field == "body" and isinstance(node, _Function)):
            for child in _list_nodes(value):
                yield from _walk_import_time_nodes(child)


def _list_nodes(value: object) -> list[ast.AST]:
    return [v for v in (value if isinstance(value, list) else [value]) if isinstance(v, ast.AST)]


def _find_bound_names(scope: Iterable[ast.AST]) -> set[str]:
    """Return the names that the statements of `scope` bind in that scope."""
    names = set()
    for node in scope:
        if isinstance(node, _Definition):
            names.add(node.name)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            names.update(name for name, _ in _iter_imported_names(node))
        elif isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            names.add(node.id)
        elif not isinstance(node, ast.Lambda):
            names |= _find_bound_names(ast.iter_child_nodes(node))
    return names


def _find_globals(node: ast.AST) -> set[str]:
    """Return the global and built-in names that `node` uses."""
    if isinstance(node, ast.Name):
        return {node.id}
    names: set[str] = set()
    for field, value in ast.iter_fields(node):
        children = [] if field in _IGNORED_FIELDS else _list_nodes(value)
        child_names = set().union(*map(_find_globals, children))
        if field == "body" and isinstance(node, _Function):
            child_names -= {arg.arg for arg in ast.walk(node.args) if isinstance(arg, ast.arg)}
            child_names -= _find_bound_names(children)
        names |= child_names
    return names


def _extract_method(cls: ast.ClassDef, method: str) -> ast.ClassDef:
    """Reduce `cls` to its header, `method`, and the members that are reached through `self`."""
    required, body = {method, "__getattribute__"}, list[ast.stmt]()
    while (members := [node for node in cls.body if required & _find_bound_names([node])]) != body:
        body = members
        for node in (child for member in body for child in ast.walk(member)):
            if isinstance(node, ast.Attribute) and _get_root_name(node) == "self":
                required.add(node.attr)
    return ast.ClassDef(**{**dict(ast.iter_fields(cls)), "body": body})


def _serialize_node(node: object) -> str:
    """Return `node` as text that, unlike `ast.dump`, is the same on every Python version."""
    if isinstance(node, list):
        return f"[{','.join(_serialize_node(item) for item in node if not _is_no_op(item))}]"
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if isinstance(node, ast.JoinedStr):
        return _serialize_f_string(node)
    if not isinstance(node, ast.AST):
        return ascii(node)
    fields = {name: value for name, value in ast.iter_fields(node) if name not in _IGNORED_FIELDS}
    match node:
        case ast.ClassDef(bases=[ast.Name("object")]):
            del fields["bases"]
    serialized = sorted(
        (name, _serialize_node(value)) for name, value in fields.items() if value is not None
    )
    return f"{type(node).__name__}({','.join(f'{n}={v}' for n, v in serialized if v != '[]')})"


def _serialize_f_string(node: ast.JoinedStr) -> str:
    """Join adjacent literals, which Python versions split differently. `f'a'` equals `'a'`."""
    pieces, text = [], ""
    for value in node.values:
        if isinstance(value, ast.Constant):
            text += str(value.value)
        else:
            pieces += [ascii(text), _serialize_node(value)]
            text = ""
    return "+".join([*pieces, ascii(text)])


def _is_no_op(node: object) -> bool:
    is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    return is_docstring or isinstance(node, ast.Pass)
