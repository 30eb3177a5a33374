"""ESPnet's `make_batchset` and its helpers."""

import functools
import inspect
from typing import Any

from chainer_compat import batching
from chainer_compat.batching.batchset import resolve_count
from chainer_compat.legacy.options import LEGACY_BUDGET
from chainer_compat.legacy.patching import Method
from chainer_compat.legacy.replacement.spec import Replacement, make_installer
from chainer_compat.legacy.trainer.resume_source import find_resume_snapshot
from chainer_compat.training.resume.budget import make_batches

_COPIED_ATTRIBUTES = ("__name__", "__qualname__", "__doc__")
_HELPERS = ("batchfy_by_bin", "batchfy_by_frame", "batchfy_by_seq", "batchfy_shuffle")


def _make_budgeted_batches(function: Method, *args: Any, **kwargs: Any) -> Any:
    """Call `function` with the `legacy_budget` of the option, or else of the resumed run."""
    if "legacy_budget" in kwargs:
        return function(*args, **kwargs)
    return make_batches(
        lambda legacy_budget: function(*args, **kwargs, legacy_budget=legacy_budget),
        LEGACY_BUDGET.get() if LEGACY_BUDGET.is_given() else None,
        find_resume_snapshot,
    )


@functools.wraps(batching.make_batchset, assigned=_COPIED_ATTRIBUTES)
def make_batchset(*args: Any, **kwargs: Any) -> Any:
    call = inspect.signature(batching.make_batchset).bind(*args, **kwargs)
    call.apply_defaults()
    arguments = call.arguments
    caps = [arguments[f"batch_frames_{side}"] for side in ("in", "out", "inout")]
    count = resolve_count(
        arguments["count"], arguments["batch_size"], arguments["batch_bins"], caps
    )
    if count != "seq":
        return _make_budgeted_batches(batching.make_batchset, *args, **kwargs)
    return batching.make_batchset(*args, **kwargs)


@functools.wraps(batching.batchfy_by_bin, assigned=_COPIED_ATTRIBUTES)
def batchfy_by_bin(*args: Any, **kwargs: Any) -> Any:
    return _make_budgeted_batches(batching.batchfy_by_bin, *args, **kwargs)


@functools.wraps(batching.batchfy_by_frame, assigned=_COPIED_ATTRIBUTES)
def batchfy_by_frame(*args: Any, **kwargs: Any) -> Any:
    return _make_budgeted_batches(batching.batchfy_by_frame, *args, **kwargs)


_FUNCTIONS = {name: getattr(batching, name) for name in _HELPERS}
_FUNCTIONS.update(
    make_batchset=make_batchset, batchfy_by_bin=batchfy_by_bin, batchfy_by_frame=batchfy_by_frame
)
REPLACEMENTS = [
    Replacement(
        "espnet.utils.training.batchfy",
        ("make_batchset", *_HELPERS),
        make_installer(**_FUNCTIONS),
        cost="making the batches takes longer, and --no-legacy-budget has no effect",
    )
]
