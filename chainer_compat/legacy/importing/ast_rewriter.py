"""Rewriting a recipe's syntax trees to call `runtime_helpers`. No file on disk is changed.

`float(x)`, `np.array(rows)` and `tensor[indices]` reject arguments that they used to accept, and
cannot be wrapped for a single caller. The fallbacks for `pkg_resources` and `torchaudio` must be
invisible to other packages. Line numbers are preserved, so tracebacks stay correct.
"""

import ast
import re
from collections.abc import Iterator
from types import CodeType
from typing import Any

from chainer_compat.legacy.importing.recipe_detection import is_old_recipe

_OPTIONAL_PACKAGES = ("pkg_resources", "torchaudio")
_TAKES_NUMBER = re.compile(
    r"(?:(?:np|numpy)\.)?(?:int|float)|math\.(?:is|log|exp|sqrt|ceil|floor)\w*"
)
_MAKES_ARRAY = re.compile(r"(?:np|numpy|(?:self\.)?xp)\.(?:array|asarray|[hv]?stack)")
_CALLS = f"(?:{_TAKES_NUMBER.pattern}|{_MAKES_ARRAY.pattern}|map|getiterator)"
# ESPnet 0.6.0 and 0.6.1 assert `--ngpu 1`, and cite this bug of torch 1.2, which is fixed.
_FIXED_BUG = "pytorch/issues/21108"
_TYPE_CHECKS = ("check_argument_types", "check_return_type")
_KEYWORDS = "|".join([*_OPTIONAL_PACKAGES, _FIXED_BUG, *_TYPE_CHECKS])
_REWRITE_PATTERN = re.compile(rf"\b(?:{_CALLS} *\(|{_KEYWORDS})".encode())

_HELPERS = "_chainer_compat_helpers"
_IMPORT_HELPERS = f"from chainer_compat.legacy.importing import runtime_helpers as {_HELPERS}"


def may_need_rewrite(source: bytes, path: str) -> bool:
    return _REWRITE_PATTERN.search(source) is not None or _uses_old_torch(source, path)


def _uses_old_torch(source: bytes, path: str) -> bool:
    return b"torch" in source and is_old_recipe(path, until=2022)


def compile_rewritten(
    source: bytes, path: str, preamble: str = "", module: ast.Module | None = None
) -> CodeType:
    """Rewrite and compile `source`, the content of `path`, with the statement `preamble` first.

    `module` is the syntax tree of `source`, if the caller has already parsed and edited it.
    """
    module = module or ast.parse(source, path)
    nodes = list(_iter_rewritable_nodes(module))
    _rewrite_nodes(nodes)
    if _uses_old_torch(source, path):
        _rewrite_subscripts(nodes)
        _rewrite_views(nodes)
    module.body = [part for node in module.body for part in _rewrite_import(node)]
    start = next((i for i, node in enumerate(module.body) if not _must_be_first(node)), None)
    if start is not None:
        module.body[start:start] = _parse_at(f"{_IMPORT_HELPERS}; {preamble}", module.body[start])
    return compile(module, path, "exec", dont_inherit=True)


def _iter_rewritable_nodes(module: ast.Module) -> Iterator[ast.AST]:
    pending: list[ast.AST] = [module]
    while pending:
        node = pending.pop()
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and _is_jit_compiled(node):
            continue
        annotation = getattr(node, "annotation", None) or getattr(node, "returns", None)
        pending.extend(child for child in ast.iter_child_nodes(node) if child is not annotation)
        yield node


def _rewrite_nodes(nodes: list[ast.AST]) -> None:
    for node in nodes:
        if isinstance(node, ast.Attribute) and node.attr == "getiterator":
            node.attr = "iter"  # ElementTree's old name, on a type that cannot be patched.
        if isinstance(node, ast.Assert) and node.msg and _FIXED_BUG in ast.unparse(node.msg):
            node.test = ast.copy_location(ast.Constant(True), node.test)
        if isinstance(node, ast.Call) and node.args and not isinstance(node.args[0], ast.Starred):
            _rewrite_call(node)


def _rewrite_call(call: ast.Call) -> None:
    """Wrap the `x` of `float(x)` in `to_number`, and pass `np.array(x)` to `make_array`."""
    callee, (first, *others) = _get_dotted_name(call.func), call.args
    if _TAKES_NUMBER.fullmatch(callee):
        number = ast.Call(_load_helper("to_number", call), [first], [])
        call.args[0] = ast.copy_location(number, call)
    elif callee == "map" and len(others) == 1 and _TAKES_NUMBER.fullmatch(_get_dotted_name(first)):
        numbers = ast.Call(call.func, [_load_helper("to_number", call), *others], [])
        call.args[1] = ast.copy_location(numbers, call)
    elif _MAKES_ARRAY.fullmatch(callee):
        call.func, call.args = _load_helper("make_array", call), [call.func, *call.args]


def _rewrite_subscripts(nodes: list[ast.AST]) -> None:
    """Rewrite `x[ids]` to `to_indexable(x)[ids]`, except for loop indices such as `x[t - 1]`."""
    loops = [node.target for node in nodes if isinstance(node, ast.For | ast.comprehension)]
    counters = {name.id for loop in loops for name in ast.walk(loop) if isinstance(name, ast.Name)}

    def may_be_tensor(index: ast.expr) -> bool:
        match index:
            case ast.Name(name):
                return name not in counters
            case ast.Tuple(parts):
                return any(map(may_be_tensor, parts))
            case ast.BinOp(left, _, right):
                return may_be_tensor(left) or may_be_tensor(right)
            case ast.UnaryOp(_, operand):
                return may_be_tensor(operand)
        return not isinstance(index, ast.Constant | ast.Slice)

    for node in nodes:
        if isinstance(node, ast.Subscript) and may_be_tensor(node.slice):
            call = ast.Call(_load_helper("to_indexable", node), [node.value], [])
            node.value = ast.copy_location(call, node.value)


def _rewrite_views(nodes: list[ast.AST]) -> None:
    """Rewrite `x.view(shape)` to `make_view(x.view, shape)`."""
    for node in nodes:
        match node:
            case ast.Call(ast.Attribute(attr="view")):
                node.func, node.args = _load_helper("make_view", node), [node.func, *node.args]


def _is_jit_compiled(definition: ast.FunctionDef | ast.ClassDef) -> bool:
    # numba cannot compile the helpers. `torch.jit.script` reads the file, or runs eagerly.
    decorators = map(ast.unparse, definition.decorator_list)
    return any(re.search(r"jit(?!\.)|numba|vectorize", decorator) for decorator in decorators)


def _get_dotted_name(node: ast.expr) -> str:
    if isinstance(node, ast.Attribute):
        return f"{_get_dotted_name(node.value)}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else "?"


def _load_helper(name: str, location: ast.AST) -> ast.expr:
    helpers = ast.copy_location(ast.Name(_HELPERS, ast.Load()), location)
    return ast.copy_location(ast.Attribute(helpers, name, ast.Load()), location)


def _rewrite_import(node: ast.stmt) -> list[ast.stmt]:
    match node:
        case ast.ImportFrom("typeguard", names) if all(n.name in _TYPE_CHECKS for n in names):
            lines = [f"{n.asname or n.name} = {_HELPERS}.get_type_check({n.name!r})" for n in names]
            return _parse_at("; ".join(lines), node)
    return _add_import_fallback(node)


def _add_import_fallback(node: ast.stmt) -> list[ast.stmt]:
    """Rewrite a top-level import of an optional package to bind a fallback if it fails."""
    if isinstance(node, ast.Import) and len(node.names) > 1:
        imports = [_copy_node(node, names=[name]) for name in node.names]
        return [part for statement in imports for part in _add_import_fallback(statement)]
    if isinstance(node, ast.Import):
        (alias,) = node.names
        package = alias.name.partition(".")[0]
        paths = {alias.asname: alias.name} if alias.asname else {package: package}
    elif isinstance(node, ast.ImportFrom) and not node.level and node.module:
        package = node.module.partition(".")[0]
        paths = {alias.asname or alias.name: f"{node.module}.{alias.name}" for alias in node.names}
    else:
        return [node]
    if package not in _OPTIONAL_PACKAGES or "*" in paths:
        return [node]
    if getattr(node, "is_lazy", False):  # Python 3.15 allows no `lazy import` in a `try` block.
        if package == "torchaudio":  # A lazy import already fails only on first use.
            return [node]
        node = _copy_node(node, is_lazy=0)
    handler = "; ".join(
        f"{name} = {_HELPERS}.get_fallback({path!r})" for name, path in paths.items()
    )
    return _parse_at(f"try: {ast.unparse(node)}\nexcept Exception: {handler}", node)


def _copy_node(node: ast.stmt, **changed_fields: Any) -> ast.stmt:
    return ast.copy_location(type(node)(**dict(ast.iter_fields(node)) | changed_fields), node)


def _must_be_first(node: ast.stmt) -> bool:
    is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    return is_docstring or (isinstance(node, ast.ImportFrom) and node.module == "__future__")


def _parse_at(source: str, location: ast.AST) -> list[Any]:
    statements = ast.parse(source).body
    for statement in statements:
        for node in ast.walk(statement):
            ast.copy_location(node, location)
    return statements
