"""Making ESPnet's `average_checkpoints.py` write the true mean, without editing the file.

The script sums in place, so a tensor stored under two names (tied weights) is added and divided
twice. The script also divides by `--num`, even if it found fewer snapshots. `rewrite_averaging`
turns those two statements into calls of `add_weight` and `divide_weight`. The statements are
matched by structure, so an edited copy is covered too.
"""

import ast
import os
import re
import sys
from typing import Any

_SCRIPT_NAME = re.compile("averag|avg", re.IGNORECASE)
_OPERATOR_NAMES = {ast.Add: "add", ast.Div: "divide", ast.FloorDiv: "divide"}
_FUNCTION_NAMES = {"add": "add"} | dict.fromkeys(
    ("div", "divide", "true_divide", "floor_divide"), "divide"
)

# By the id of the dict and the key: how many weights have been summed, and their original dtype.
_partial_sums: dict[tuple[int, Any], tuple[int, Any]] = {}


def rewrite_averaging(module: ast.Module, path: str) -> None:
    """Rewrite `module` in place, if `path` is an averaging script."""
    if not _SCRIPT_NAME.search(os.path.basename(path)):
        return
    for scope in (module, *(n for n in ast.walk(module) if isinstance(n, ast.FunctionDef))):
        _rewrite_scope(scope)
    for node in ast.walk(module):
        update = _parse_update(node)
        if update and update[0] == "divide" and _is_num_option(update[2]):
            print(
                f"{path}:{update[1].lineno}: warning: dividing by --num gives a wrong mean if "
                "there are fewer snapshots. chainer-compat does not recognize this script's sum, "
                "and does not rewrite it.",
                file=sys.stderr,
            )


def _rewrite_scope(scope: ast.AST) -> None:
    blocks = _find_blocks(scope)
    updates = [
        (block, index, update)
        for block in blocks
        for index, statement in enumerate(block)
        if (update := _parse_update(statement))
    ]
    divided = {ast.unparse(target.value) for *_, (kind, target, _) in updates if kind == "divide"}
    added = {ast.unparse(target.value) for *_, (kind, target, _) in updates if kind == "add"}
    names = {name for name in divided & added if _starts_from_snapshot(blocks, name)}
    for block, index, (kind, target, operand) in updates:
        if ast.unparse(target.value) in names:
            function = f"__import__('sys').modules[{__name__!r}].{kind}_weight"
            arguments = [target.value, target.slice]
            if kind == "add" or not _is_num_option(operand):
                arguments.append(operand)
            call = ast.parse(f"{function}({', '.join(map(ast.unparse, arguments))})").body[0]
            for node in ast.walk(call):
                ast.copy_location(node, block[index])
            block[index] = call


def _find_blocks(scope: ast.AST) -> list[list[Any]]:
    """Return the statement lists of `scope`, without those of the functions in it."""
    blocks = [getattr(scope, field, []) for field in ("body", "handlers", "orelse", "finalbody")]
    children = [node for block in blocks for node in block if not isinstance(node, ast.FunctionDef)]
    return blocks + [block for node in children for block in _find_blocks(node)]


def _starts_from_snapshot(blocks: list[list[Any]], name: str) -> bool:
    """Return whether the sum `name` starts as the first snapshot's weights, and not as zeros."""
    values = [
        statement.value
        for block in blocks
        for statement in block
        if isinstance(statement, ast.Assign) and not _parse_update(statement)
        if re.fullmatch(rf"{re.escape(name)}(\[.*\])?", ast.unparse(statement.targets[0]))
    ]
    texts = [text for text in map(ast.unparse, values) if text not in ("None", "dict()", "{}")]
    return bool(texts) and not any(re.search(r"zero|defaultdict|(^|[:*,] )0\b", t) for t in texts)


def _parse_update(statement: ast.AST) -> tuple[str, ast.Subscript, ast.expr] | None:
    """Return "add" or "divide", the item and the operand, for any form of `avg[k] += x`."""
    target: ast.expr
    source: ast.expr
    match statement:
        case ast.AugAssign(target, operator, operand):
            kind, source = _OPERATOR_NAMES.get(type(operator)), target
        case ast.Assign([target], ast.BinOp(source, operator, operand)):
            kind = _OPERATOR_NAMES.get(type(operator))
        case ast.Assign([target], ast.Call(ast.Attribute(_, name), [source, operand], [])):
            kind = _FUNCTION_NAMES.get(name)
        case ast.Assign([target], ast.Call(ast.Attribute(source, name), [operand], [])):
            kind = _FUNCTION_NAMES.get(name.removesuffix("_"))
        case ast.Expr(ast.Call(ast.Attribute(target, name), [operand], [])) if name.endswith("_"):
            kind, source = _FUNCTION_NAMES.get(name.removesuffix("_")), target
        case _:
            return None
    if kind and isinstance(target, ast.Subscript) and ast.unparse(source) == ast.unparse(target):
        return kind, target, operand
    return None


def _is_num_option(node: ast.expr) -> bool:
    return re.fullmatch(r"(float\()?[\w.]*num\w*\)?", ast.unparse(node)) is not None


def add_weight(sums: Any, key: Any, weight: Any) -> None:
    """Add `weight` to `sums[key]` out of place, in a dtype wide enough not to overflow."""
    count, dtype = _partial_sums.get((id(sums), key), (1, getattr(sums[key], "dtype", None)))
    _partial_sums[id(sums), key] = count + 1, dtype
    sums[key] = _widen_dtype(sums[key]) + _widen_dtype(weight)


def divide_weight(sums: Any, key: Any, divisor: Any = None) -> None:
    """Divide `sums[key]` by `divisor`, or else by the number of weights in it; restore its dtype.

    The mean of an integer buffer is rounded down.
    """
    total = sums[key]
    count, dtype = _partial_sums.pop((id(sums), key), (1, getattr(total, "dtype", None)))
    divisor = count if divisor is None else divisor
    mean = total // divisor if _is_integer(total) else total / divisor
    sums[key] = mean if dtype is None else _cast_weight(mean, dtype)


def _is_integer(weight: Any) -> bool:
    return re.search("int|bool", str(getattr(weight, "dtype", ""))) is not None


def _widen_dtype(weight: Any) -> Any:
    is_torch = hasattr(weight, "long")
    if _is_integer(weight):
        return weight.long() if is_torch else weight.astype("int64")
    if hasattr(weight, "dtype") and weight.dtype.itemsize < 4:
        return weight.float() if is_torch else weight.astype("float32")
    return weight


def _cast_weight(weight: Any, dtype: Any) -> Any:
    return weight.to(dtype) if hasattr(weight, "long") else weight.astype(dtype)
