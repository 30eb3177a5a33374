"""Finding the batch of the `for` loop that a stack frame is executing."""

import ast
import linecache
from collections.abc import Iterable, Mapping
from types import FrameType
from typing import Any

from chainer_compat.core.last_batch import BatchKind, BatchReference, get_last_batch
from chainer_compat.core.utterances import Utterance


def find_loop_batch(frame: FrameType, line_number: int) -> BatchReference | None:
    """Return the batch of the innermost loop over utterances whose body has `line_number`.

    Either a loop variable holds the utterances or their ids, or the loop iterates over the loader
    that delivered the last batch. Code before or after a loop has no batch.
    """
    module = ast.parse("".join(linecache.getlines(frame.f_code.co_filename)))
    loops = [
        node
        for node in ast.walk(module)
        if isinstance(node, ast.For)
        and node.lineno >= frame.f_code.co_firstlineno
        and node.body[0].lineno <= line_number <= (node.body[-1].end_lineno or 0)
    ]
    variables, last_batch = dict(frame.f_locals), get_last_batch()
    for loop in reversed(loops):
        for value in _list_values(loop.target, variables):
            if utterances := _find_utterances(value, variables.values()):
                return BatchReference([utterances].copy, 0, BatchKind.LOADED)
        datasets = [getattr(value, "dataset", loop) for value in _list_values(loop.iter, variables)]
        if last_batch and any(dataset is last_batch.get_dataset() for dataset in datasets):
            return last_batch
    return None


def _list_values(expression: ast.expr, variables: Mapping[str, Any]) -> list[Any]:
    names = (node.id for node in ast.walk(expression) if isinstance(node, ast.Name))
    return [variables[name] for name in names if name in variables]


def _find_utterances(value: Any, variables: Iterable[Any]) -> list[Utterance]:
    """Return the utterances that `value` holds, or whose ids in one of `variables` it holds."""
    items = [i for i in value if i is not None] if isinstance(value, list | tuple) else [value]
    if all(type(item) is tuple and len(item) == 2 and _is_entry(item[1]) for item in items):
        return items
    if all(isinstance(item, str) for item in items):
        for manifest in (variable for variable in variables if isinstance(variable, Mapping)):
            if all(_is_entry(manifest.get(uttid)) for uttid in items):
                return [(uttid, manifest[uttid]) for uttid in items]
    return []


def _is_entry(value: Any) -> bool:
    return isinstance(value, Mapping) and ("input" in value or "output" in value)
