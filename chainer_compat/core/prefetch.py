"""The protocol by which the code that reads a batch obtains a result computed in the background.

Prefetching is speculative: a result is used only if all its inputs are unchanged, and is otherwise
computed in the main process. If loading runs no user code, the loader takes the whole batch from
the converter's `create_prefetch_job`. If not, the dataset runs as usual, and this package's
functions that it calls use `prefetch_lookup`.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np

_SCALAR_TYPES = frozenset([bool, int, float, str, type(None)])
# Larger containers and arrays are tables, which would take too long to compare for each batch.
_MAX_CONTAINER_LENGTH, _MAX_ARRAY_BYTES = 32, 1 << 16


def _return_argument(value: Any) -> Any:
    return value


class PrefetchJob(NamedTuple):
    """A function of a batch, whose only side effect is to draw from `random` and NumPy.

    Attributes:
        settings: Compares equal for two jobs that compute the same function.
        create_function: Returns the function, which must be picklable and must not import torch.
        get_argument: Maps a batch's `(id, entry)` pairs to the function's argument.
        to_batch: Maps the result of a job from `create_prefetch_job` to the converter's result.
    """

    settings: object
    create_function: Callable[[], Callable[[Any], Any]]
    get_argument: Callable[[Any], Any] = _return_argument
    to_batch: Callable[[Any], Any] = _return_argument


type PrefetchLookup = Callable[[PrefetchJob, Any], Any]

# Takes a job and the current batch, and returns the job's result or None. It also submits the job
# for the next batches. The loader sets it for each batch, and resets it to None at the first call.
prefetch_lookup: ContextVar[PrefetchLookup | None] = ContextVar("prefetch_lookup", default=None)


def freeze_settings(value: Any) -> object:
    """Return a value that compares equal to a later result, unless `value` has been edited.

    A large table, or an object of another type, is compared by identity.
    """
    kind = type(value)
    if kind in _SCALAR_TYPES:
        return value
    if kind is np.ndarray and value.nbytes <= _MAX_ARRAY_BYTES:
        return value.dtype.str, value.shape, value.tobytes()
    if kind in (dict, list, tuple) and len(value) <= _MAX_CONTAINER_LENGTH:
        items = (*value, *value.values()) if kind is dict else value
        return kind, [v if type(v) in _SCALAR_TYPES else freeze_settings(v) for v in items]
    return id(value), value  # The reference prevents a reuse of the id.
