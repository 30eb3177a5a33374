"""Argument checks, which raise a ValueError that names the argument."""

import numbers
import reprlib
from collections.abc import Sized
from typing import Any

import numpy as np

from chainer_compat.core.distributed import get_process_count, get_process_rank, has_process_group


def make_value_error(name: str, expected: str, value: object) -> ValueError:
    return ValueError(f"{name} must be {expected}, not {reprlib.repr(value)}")


def check_integer(name: str, value: Any, minimum: int | None = None) -> int:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool):
        raise make_value_error(name, "an integer", value)
    if minimum is not None and value < minimum:
        raise make_value_error(name, f"at least {minimum}", int(value))
    return int(value)


def check_seed(value: Any) -> int:
    """Accept a decimal string too, since SpeechBrain reads its seed from the environment."""
    is_text = isinstance(value, str) and value.strip().removeprefix("-").isdecimal()
    return check_integer("seed", int(value) if is_text else value)


def check_bool(name: str, value: Any) -> bool:
    """Reject other truthy values, such as "false" from a config, or a misplaced number."""
    if value is not None and not (np.isscalar(value) and value in (0, 1)):
        raise make_value_error(name, "True or False", value)
    return bool(value)


def check_limit(name: str, value: Any) -> float:
    """Check an upper bound, which may be fractional or infinite."""
    if not isinstance(value, numbers.Real) or not float(value) >= 0:
        raise make_value_error(name, "a number, zero or more", value)
    return float(value)


def check_sized(name: str, value: object) -> int:
    if not isinstance(value, Sized):
        raise make_value_error(name, "an object with a length", value)
    return len(value)


def to_flat_array(name: str, values: Any) -> np.ndarray:
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise make_value_error(name, "a flat sequence", values) from error
    if array.ndim != 1:
        raise make_value_error(name, "a flat sequence", values)
    return array


def to_length_array(name: str, values: Any) -> np.ndarray:
    """Return lengths as int64, or as float64 where they are durations."""
    array = to_flat_array(name, values)
    if array.dtype.kind not in "iuf":
        raise make_value_error(name, "a sequence of numbers", values)
    valid = np.isfinite(array) & (array >= 0)
    if not valid.all():
        row = valid.argmin()
        raise make_value_error(f"{name} at index {row}", "finite and >= 0", array[row].item())
    return array.astype(np.float64 if array.dtype.kind == "f" else np.int64, copy=False)


def resolve_replicas_and_rank(
    num_replicas: int | None = None, rank: int | None = None
) -> tuple[int, int]:
    """Validate both arguments, taking any that is None from the default process group."""
    if (num_replicas is None or rank is None) and not has_process_group():
        raise ValueError(
            "distributed sampling takes num_replicas and rank from a process group, and there is "
            "none: launch with torchrun and call torch.distributed.init_process_group() first"
        )
    num_replicas = get_process_count() if num_replicas is None else num_replicas
    rank = get_process_rank() if rank is None else rank
    num_replicas = check_integer("num_replicas", num_replicas, minimum=1)
    rank = check_integer("rank", rank, minimum=0)
    if rank >= num_replicas:
        raise ValueError(f"rank must be below num_replicas={num_replicas}, not {rank}")
    return num_replicas, rank
