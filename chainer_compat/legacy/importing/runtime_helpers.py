"""The functions that `ast_rewriter` inserts calls of into a recipe's code."""

import functools
import importlib
import sys
from collections.abc import Callable, Iterator
from typing import Any, NoReturn


def to_number(value: Any) -> Any:
    """Convert `value` to a scalar if it is a one-element array, as NumPy did before 2.4."""
    numpy = sys.modules.get("numpy")
    return value.item() if numpy and isinstance(value, numpy.ndarray) and value.size == 1 else value


def make_array(function: Callable[..., Any], rows: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call `function`, such as `np.array` or `np.stack`, on `rows` as old NumPy did.

    `rows` could be a generator, ragged rows gave an object array, and `copy=False` allowed a copy.
    """
    if isinstance(rows, Iterator) and function.__name__.endswith("stack"):
        rows = list(rows)
    try:
        return function(rows, *args, **kwargs)
    except ValueError as error:
        if kwargs.get("copy") is False:
            kwargs["copy"] = None
        elif "inhomogeneous" in str(error) and not args and kwargs.get("dtype") is None:
            kwargs["dtype"] = object
        else:
            raise
    return make_array(function, rows, *args, **kwargs)


def to_indexable(value: Any) -> Any:
    """Let `value`, if a CPU tensor, accept GPU indices, as up to torch 1.12 in beam search."""
    torch = sys.modules.get("torch")
    return _Indexer(value) if torch and isinstance(value, torch.Tensor) and value.is_cpu else value


class _Indexer:
    __slots__ = ("_tensor",)

    def __init__(self, tensor: Any) -> None:
        self._tensor = tensor

    def __getitem__(self, index: Any) -> Any:
        return self._tensor[_to_cpu(index)]

    def __setitem__(self, index: Any, value: Any) -> None:
        self._tensor[_to_cpu(index)] = value


def _to_cpu(index: Any) -> Any:
    if isinstance(index, tuple):
        return tuple(map(_to_cpu, index))
    return index.cpu() if isinstance(index, sys.modules["torch"].Tensor) else index


def make_view(method: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call `method`, a tensor's `view`, making that tensor contiguous if necessary.

    Up to torch 1.4 arithmetic gave contiguous results. They now keep the strides of the input.
    """
    try:
        return method(*args, **kwargs)
    except RuntimeError as error:
        if "view size is not compatible" not in str(error) or method.__self__._base is not None:
            raise
    # Unlike `reshape`, this keeps the view and the tensor on the same storage.
    method.__self__.data = method.__self__.data.contiguous()
    return method(*args, **kwargs)


def get_type_check(name: str) -> Any:
    """Return the check `name` of typeguard 2, or else a no-op.

    Later versions lack the check, or reject `lm: Module = None`.
    """
    typeguard = importlib.import_module("typeguard")
    is_version_2 = "TypeChecker" in vars(typeguard)
    return getattr(typeguard, name) if is_version_2 else lambda *_: True


def get_fallback(path: str) -> Any:
    """Return the object to bind to `path`, such as `torchaudio.functional`, whose import failed.

    Call this function while handling the exception of that import.
    """
    if path.partition(".")[0] == "torchaudio":
        return _FailedImport(path, sys.exception())
    module, *attributes = path.split(".")
    fallback = importlib.import_module(f"chainer_compat.legacy.fallbacks.{module}")
    return functools.reduce(getattr, attributes, fallback)


class _FailedImport:
    """A placeholder that raises the deferred import error when it is used."""

    def __init__(self, path: str, cause: BaseException | None) -> None:
        self._path, self._cause = path, cause

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):  # Introspection tools probe for underscore names.
            raise AttributeError(name)
        self()

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        path, cause = self._path, self._cause
        raise ImportError(f"this code uses {path}, which could not be imported: {cause}") from cause
