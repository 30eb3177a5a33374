"""Types and parsing for data.json entries, shared by reading, batching and checking."""

import functools
import math
from typing import Any

# An utterance id and its entry.
Utterance = tuple[str, Any]
Batch = list[Utterance]

# Far larger than any recording, and small enough to be exact as a float.
MAX_SHAPE_VALUES = 10**15


class EmptyBatch(ValueError):
    """Every utterance of a batch was dropped. The loader skips the batch."""


def parse_shape(shape: Any, first_only: bool = False) -> tuple[int, ...]:
    """Parse a `shape` written as [100, 80], ["100", "80"] or "100,80".

    With `first_only`, only the first dimension is validated and returned.

    Raises:
        ValueError: `shape` is malformed, negative, or larger than `MAX_SHAPE_VALUES`.
    """
    try:
        sizes = shape.split(",") if isinstance(shape, str) else shape
        return _parse_sizes(*sizes[: 1 if first_only else None])
    except (ArithmeticError, LookupError, TypeError, ValueError):
        raise ValueError(
            f"expected nonnegative integers, such as [100, 80], "
            f"for at most {MAX_SHAPE_VALUES:.0e} values"
        ) from None


@functools.lru_cache(maxsize=1 << 13)
def _parse_sizes(*raw_sizes: Any) -> tuple[int, ...]:
    sizes = [float(size) for size in raw_sizes]
    if min(sizes) < 0 or max(*sizes, math.prod(sizes)) > MAX_SHAPE_VALUES:
        raise ValueError
    return tuple(map(int, sizes))
