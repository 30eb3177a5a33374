"""ESPnet1's dataset over a list of batches."""

import dis
import functools
from collections.abc import Callable, Sequence
from types import CodeType, FunctionType
from typing import Any

from torch.utils.data import Dataset

from chainer_compat.core.prefetch import PrefetchJob
from chainer_compat.core.protocols import FusedConverter
from chainer_compat.core.read_cache import suspend_caching


class Transform:
    """Load a batch and convert it: `Transform(converter, load)(data)` is `converter([load(data)])`.

    `load` reads the features and labels of a list of `(id, entry)` pairs, and `converter` pads
    them. If `converter` has a method `load_and_convert(load, data)`, as this package's converters
    do, that is called instead, to read directly into the padded batch.

    Example:
        >>> batches = make_batchset(load_manifest("data.json"), batch_size=4)
        >>> len(Transform(PadConverter(), LoadInputsAndTargets())(batches[0])[0])
        4
    """

    def __init__(self, converter: Any, load: Callable[[Any], Any]) -> None:
        self._converter = converter
        self._load = load

    def __call__(self, data: Any) -> Any:
        # Checks the type, since a wrapper may forward attribute lookups to an inner converter.
        if issubclass(type(self._converter), FusedConverter):
            return self._converter.load_and_convert(self._load, data)
        return self._converter([self._load(data)])


class TransformDataset(Dataset[Any]):
    """A dataset whose item `i` is `transform(data[i])`, computed on each access.

    `data` is a sequence, usually from `make_batchset`, and `transform` is usually a `Transform`.

    Example:
        >>> TransformDataset([[1, 2], [3, 4]], sum)[1]
        7
    """

    def __init__(self, data: Sequence[Any], transform: Callable[[Any], Any]) -> None:
        self.data = data
        self.transform = transform

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, idx: int) -> Any:
        transform = _normalize_transform(self.transform)
        with suspend_caching():
            data = self.data[idx]
        return transform(data)


def create_batch_job(dataset: Any, collate_fn: Any) -> PrefetchJob | None:
    """Return `collate_fn([dataset[i]])` as a job of `dataset.data[i]`, unless it runs user code."""
    if type(dataset) is not TransformDataset or not _returns_first_element(collate_fn):
        return None
    transform = _normalize_transform(dataset.transform)
    methods = TransformDataset.__getitem__, Transform.__call__
    if type(transform) is not Transform or methods != _UNPATCHED_METHODS:
        return None
    create_job = getattr(type(transform._converter), "create_prefetch_job", None)
    return create_job and create_job(transform._converter, transform._load)


def _returns_first_element(function: Any) -> bool:
    return type(function) is FunctionType and _is_first_element_code(function.__code__)


@functools.lru_cache(maxsize=8)
def _is_first_element_code(code: CodeType) -> bool:
    # A docstring changes the indices of the constants, and so the bytecode.
    actual, expected = (
        [(i.opname, i.argval if "CONST" in i.opname else i.arg) for i in dis.get_instructions(c)]
        for c in (code, (lambda x: x[0]).__code__)
    )
    return code.co_argcount == 1 and actual == expected


def _normalize_transform(transform: Callable[[Any], Any]) -> Callable[[Any], Any]:
    # Older trainers pass a lambda that is equivalent to `Transform`, but cannot fuse the steps.
    if type(transform) is FunctionType and transform.__code__.co_code == _LEGACY_BYTECODE:
        return Transform(*(cell.cell_contents for cell in transform.__closure__ or ()))
    return transform


def _make_legacy_transform(converter: Any = None, load: Any = None) -> Callable[[Any], Any]:
    return lambda data: converter([load(data)])


_LEGACY_BYTECODE = _make_legacy_transform().__code__.co_code
_UNPATCHED_METHODS = TransformDataset.__getitem__, Transform.__call__
