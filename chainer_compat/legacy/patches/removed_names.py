"""Restoring names that Python, NumPy and SciPy have removed. `dir` does not list them."""

import importlib
import math
import warnings
from collections import abc, namedtuple
from typing import Any

from chainer_compat.legacy.patching import restore_names

_NUMPY_RENAMED = {
    "Inf": "inf",
    "Infinity": "inf",
    "NAN": "nan",
    "NaN": "nan",
    "PINF": "inf",
    "alltrue": "all",
    "cfloat": "complex128",
    "complex_": "complex128",
    "cumproduct": "cumprod",
    "float_": "float64",
    "infty": "inf",
    "mat": "asmatrix",
    "product": "prod",
    "round_": "round",
    "row_stack": "vstack",
    "sometrue": "any",
    "string_": "bytes_",
    "trapz": "trapezoid",
    "unicode_": "str_",
}

_ArgSpec = namedtuple("_ArgSpec", "args varargs keywords defaults")


def patch_collections(collections: Any) -> None:
    restore_names(collections, _filter_public(vars(abc)))


def patch_inspect(inspect: Any) -> None:
    restore_names(inspect, {"getargspec": lambda f: _ArgSpec(*inspect.getfullargspec(f)[:4])})


def patch_numpy(numpy: Any) -> None:
    attributes = vars(numpy)
    renamed = {old: attributes[new] for old, new in _NUMPY_RENAMED.items() if new in attributes}
    builtin = {cls.__name__: cls for cls in (bool, complex, float, int, object, str)}
    others = {
        "NINF": -math.inf,
        "asscalar": lambda array: array.item(),
        "in1d": lambda *args, **kwargs: numpy.isin(*args, **kwargs).ravel(),
        "long": int,
        "math": math,
        "unicode": str,
        "warnings": warnings,
    }
    restore_names(numpy, renamed | builtin | others)


def patch_scipy(scipy: Any) -> None:
    """Restore the NumPy functions that `scipy` used to export, such as `scipy.convolve`."""
    numpy = vars(importlib.import_module("numpy"))
    functions = {name: value for name, value in _filter_public(numpy).items() if callable(value)}
    constants = {name: numpy[name] for name in ("inf", "nan", "newaxis", "pi")}
    restore_names(scipy, functions | constants)


def patch_scipy_signal(signal: Any) -> None:
    windows = {name: getattr(signal.windows, name) for name in signal.windows.__all__}
    restore_names(signal, windows | {"hanning": signal.windows.hann})


def _filter_public(names: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in names.items() if not name.startswith("_")}
