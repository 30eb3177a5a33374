"""Reporting from threads, and reporting tensors with torch modules as observers.

Chainer 6 had one stack of reporters. Chainer 7 has one for each thread, and so drops all that
`DataParallel`'s replicas report. Here a thread reports to the reporter of the thread that started
it, unless it sets up its own.
"""

import threading
from typing import Any

from chainer_compat.legacy.patches.chainer_observers import is_replica, is_torch_module
from chainer_compat.legacy.patching import Method, wrap_method
from chainer_compat.training.state.object_graph import is_tensor


def patch_reporter(chainer: Any) -> None:
    get_own_stack = chainer.reporter._get_reporters

    def get_stacks() -> tuple[list[Any], ...]:
        inherited = vars(threading.current_thread()).get("_chainer_reporters", ())
        return (get_own_stack(), *inherited)

    def start_with_stacks(start_thread: Method, thread: threading.Thread) -> None:
        vars(thread)["_chainer_reporters"] = get_stacks()
        start_thread(thread)

    def push_reporter(_: Method, reporter: Any) -> None:
        # The original would append to an inherited stack, and so change the other thread's.
        get_own_stack().append(reporter)

    wrap_method(threading.Thread, "start", start_with_stacks)
    wrap_method(chainer.reporter, "_get_reporters", lambda _: next(filter(None, get_stacks()), []))
    wrap_method(chainer.Reporter, "__enter__", push_reporter)
    wrap_method(chainer.Reporter, "report", _report_tensors)
    wrap_method(chainer.reporter.Summary, "add", _add_tensor)


def _report_tensors(report: Method, reporter: Any, values: Any, observer: Any = None) -> None:
    from chainer import config

    if is_torch_module(observer) and id(observer) not in reporter._observer_names:
        key = observer._forward_hooks if is_replica(observer) else observer
        if id(key) not in reporter._observer_names and hasattr(reporter, "add_torch_observers"):
            reporter.add_torch_observers(reporter, observer)
        observer = key
    if not config.keep_graph_on_report:
        values = {name: _detach_value(value) for name, value in values.items()}
    report(reporter, values, observer)


def _detach_value(value: Any) -> Any:
    """Detach a tensor or a (value, weight) pair, and promote a low-precision scalar to float32."""
    if type(value) is tuple:
        return tuple(map(_detach_value, value))
    if not is_tensor(value):
        return value
    is_low_precision = value.ndim == 0 and value.is_floating_point() and value.element_size() < 4
    return value.detach().float() if is_low_precision else value.detach()


def _add_tensor(add: Method, summary: Any, value: Any, weight: Any = 1) -> None:
    add(summary, _to_summand(value), _to_summand(weight))


def _to_summand(value: Any) -> Any:
    # Sums stay on the CPU, where a resume restores them. In bfloat16 they would stop at 256 terms,
    # and the square of an integer could overflow.
    if not is_tensor(value):
        return value
    value = value.detach().cpu()
    return value if value.is_complex() or str(value.dtype) == "torch.float64" else value.float()
