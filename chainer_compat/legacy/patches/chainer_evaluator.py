"""Torch modules as the targets of Chainer's `Evaluator`."""

import inspect
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from chainer_compat.core.optional_imports import get_loaded_torch
from chainer_compat.legacy.patches.chainer_converters import convert_batch, to_torch_device
from chainer_compat.legacy.patches.chainer_observers import add_observers, is_torch_module
from chainer_compat.legacy.patching import Method, wrap_method


def patch_evaluator(chainer: Any) -> None:
    evaluator_class = chainer.training.extensions.Evaluator
    wrap_method(evaluator_class, "__init__", _init_evaluator)
    wrap_method(evaluator_class, "__call__", _call_in_eval_mode)
    wrap_method(evaluator_class, "evaluate", _evaluate_without_gradients)


def _list_modules(targets: Any) -> list[Any]:
    """Return the torch modules in `targets`, except those with a recipe's own link interface."""
    values = targets.values() if isinstance(targets, Mapping) else ()
    return [
        value for value in values if is_torch_module(value) and not hasattr(value, "namedlinks")
    ]


def _init_evaluator(init: Method, evaluator: Any, *args: Any, **kwargs: Any) -> None:
    call = inspect.signature(init).bind(evaluator, *args, **kwargs)
    if is_torch_module(target := call.arguments["target"]):
        call.arguments["target"] = {"main": target}
    if not _list_modules(call.arguments["target"]):
        init(evaluator, *args, **kwargs)
        return
    device, call.arguments["device"] = call.arguments.get("device"), None
    init(*call.args, **call.kwargs)
    evaluator.device = to_torch_device(device)


def _call_in_eval_mode(call: Method, evaluator: Any, trainer: Any = None) -> Any:
    import chainer

    if not (modules := _list_modules(evaluator._targets)):
        return call(evaluator, trainer)
    reporter = chainer.Reporter()
    prefix = "" if evaluator.name is None else f"{evaluator.name}/"
    # A target that is a submodule of another target keeps its own name.
    targets = sorted(evaluator._targets.items(), key=lambda item: _count_modules(item[1]))
    for name, target in targets:
        add_observers(reporter, prefix + name, target)
    modes = {child: child.training for module in modules for child in module.modules()}
    try:
        for module in modules:
            module.eval()
        with reporter, chainer.using_config("train", False):
            result = evaluator.evaluate()
    finally:
        # Parents come first, so a frozen submodule ends in eval mode again.
        for module, is_training in modes.items():
            if module.training != is_training:
                module.train(is_training)
    chainer.report(result)
    return result


def _count_modules(target: Any) -> int:
    return len(list(target.modules())) if is_torch_module(target) else 0


def _evaluate_without_gradients(evaluate: Method, evaluator: Any) -> Any:
    if not (modules := _list_modules(evaluator._targets)):
        return evaluate(evaluator)
    converter, device, iterator = (
        evaluator.converter,
        evaluator.device,
        evaluator._iterators["main"],
    )
    parameter = next(modules[0].parameters(), None)
    with ExitStack() as cleanup, get_loaded_torch().no_grad():
        cleanup.callback(vars(evaluator).update, converter=converter, device=device)
        evaluator.device = None
        evaluator.converter = lambda batch, _: convert_batch(
            batch, converter, iterator, device, parameter
        )
        return evaluate(evaluator)
