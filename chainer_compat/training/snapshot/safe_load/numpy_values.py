"""Building NumPy's pickled values from validated arguments.

NumPy's own constructors and `__setstate__` methods trust their arguments: given a buffer, or forged
dtype flags, they read the file's bytes as object pointers. A pickle therefore gets only the
non-callable members of `NumpyGlobal`, which it cannot pass to another function to have them called.
"""

import enum
import math
import re
from typing import Any

import numpy as np

from chainer_compat.training.snapshot.safe_load.errors import UnsupportedContentError

_DTYPE_CODE = re.compile(r"[biufcSU]\d{1,9}|O[48]")
_reconstruct_scalar: Any = np.float64(0).__reduce__()[0]


class NumpyGlobal(enum.Enum):
    """The NumPy names that pickles of arrays, scalars and dtypes refer to."""

    NDARRAY = "ndarray"
    DTYPE = "dtype"
    RECONSTRUCT = "_reconstruct"
    SCALAR = "scalar"


NUMPY_GLOBALS = {
    "numpy.ndarray": NumpyGlobal.NDARRAY,
    "numpy.dtype": NumpyGlobal.DTYPE,
    # NumPy 1 pickles these under `numpy.core`, and NumPy 2 under `numpy._core`.
    **{
        f"numpy.{core}.multiarray.{member.value}": member
        for core in ("core", "_core")
        for member in (NumpyGlobal.RECONSTRUCT, NumpyGlobal.SCALAR)
    },
}


class NumpyBuilder:
    """Executes one pickle's REDUCE and BUILD instructions for NumPy values.

    Args:
        encoding: The encoding with which the unpickler decodes Python 2's `str`.
    """

    def __init__(self, encoding: str) -> None:
        self._encoding = encoding
        # An array is filled once only, because that frees the buffer that views may refer to.
        self._unfilled_arrays: dict[int, np.ndarray] = {}

    def create_value(self, constructor: NumpyGlobal, arguments: tuple[Any, ...]) -> Any:
        """Return the dtype, scalar or unfilled array that `constructor(*arguments)` stands for."""
        match constructor, arguments:
            case NumpyGlobal.DTYPE, (str() | bytes() as code, _, _):
                code = self._to_bytes(code).decode("latin1")
                if not _DTYPE_CODE.fullmatch(code):
                    raise UnsupportedContentError(f"NumPy dtype {code!r:.40} is not supported")
                return np.dtype("O" if code.startswith("O") else code, copy=True)
            case NumpyGlobal.SCALAR, (np.dtype() as dtype, data) if not dtype.hasobject:
                # An empty string has itemsize 0, and NumPy may pickle one character for it.
                data = self._validate_buffer(data, dtype.itemsize) if dtype.itemsize else b""
                return _reconstruct_scalar(dtype, data)
            case NumpyGlobal.RECONSTRUCT, (NumpyGlobal.NDARRAY, (0,), _):
                array = np.empty(0, np.int8)
                self._unfilled_arrays[id(array)] = array
                return array
        raise UnsupportedContentError(f"numpy.{constructor.value} has unsupported arguments")

    def set_state(self, value: np.ndarray | np.dtype, state: Any) -> None:
        """Fill an array, or set a dtype's byte order. Pickled dtype flags are never applied."""
        target: Any = value
        match value, state:
            case np.dtype(), (3, str() | bytes() as order, None, None, None, _, _, _):
                expected = target.newbyteorder(self._to_bytes(order).decode("latin1"))
                target.__setstate__(expected.__reduce__()[2])
            case np.ndarray(), (1, tuple() as shape, np.dtype() as dtype, is_fortran, data):
                if self._unfilled_arrays.pop(id(value), None) is None:
                    raise UnsupportedContentError("a NumPy array is initialized twice")
                data = self._validate_elements(data, shape, dtype)
                target.__setstate__((1, shape, dtype, bool(is_fortran), data))
            case _:
                raise UnsupportedContentError(f"a NumPy {type(value).__name__} has invalid state")

    def _validate_elements(self, data: Any, shape: tuple[Any, ...], dtype: np.dtype) -> Any:
        if len(shape) > 64 or not all(type(size) is int and size >= 0 for size in shape):
            raise UnsupportedContentError("a NumPy array has an invalid shape")
        np.broadcast_to(0, shape)  # Raises ValueError if the sizes overflow.
        element_count = math.prod(shape)
        if not dtype.hasobject:
            return self._validate_buffer(data, element_count * max(dtype.itemsize, 1))
        if type(data) is not list or len(data) != element_count:
            raise UnsupportedContentError(f"an object array needs a list of {element_count} items")
        return data

    def _validate_buffer(self, data: Any, byte_count: int) -> bytes:
        if not isinstance(data, str | bytes) or len(buffer := self._to_bytes(data)) != byte_count:
            raise UnsupportedContentError(f"a NumPy value needs a buffer of {byte_count} bytes")
        return buffer

    def _to_bytes(self, data: str | bytes) -> bytes:
        """Undo the decoding of a Python 2 `str`."""
        return data if isinstance(data, bytes) else data.encode(self._encoding, "surrogateescape")
