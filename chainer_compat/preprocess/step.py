"""The base classes of the built-in preprocessing steps."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, fields
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from chainer_compat.core.batch_memory import allocate_arrays


class PreprocessError(ValueError):
    """A preprocessing config is invalid, or does not match the data."""


class CallInfo(NamedTuple):
    """The arguments of a call, other than the arrays."""

    uttids: Sequence[str | None]
    train: bool | None = None
    """None if the caller did not pass `train`."""
    owned: bool = False
    """Nothing else references the arrays, so a step may overwrite them."""
    is_single_array: bool = False
    """The caller passed one array and not a batch, as feature-extraction scripts do."""
    allocate: Callable[[list[tuple[int, ...]], np.dtype], list[np.ndarray]] = allocate_arrays
    """Returns an uninitialised, contiguous array for each shape, such as a row of a padded batch,
    to a step that widens the features. It may be called several times or never."""


@dataclass(eq=False)
class PreprocessStep(ABC):
    """One entry of a config's `process` list. Its fields are the entry's options."""

    is_augmentation: ClassVar[bool] = False
    """The step does nothing when `train` is false."""
    makes_new_arrays: ClassVar[bool] = False
    """No result shares memory with an input, so the steps after it may work in place."""

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> Self:
        """Construct the step, or raise a PreprocessError that names a bad key of `options`."""
        parameters = inspect.signature(cls).parameters
        if unknown := [option for option in options if option not in parameters]:
            choices = f"the options are {', '.join(parameters)}" if parameters else "it takes none"
            raise PreprocessError(f"unknown option {unknown[0]!r}; {choices}")
        required = [name for name, option in parameters.items() if option.default is option.empty]
        if missing := [name for name in required if name not in options]:
            raise PreprocessError(f"give a value for {' and '.join(missing)}")
        return cls(**options)

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            for number_type in (int, float):
                is_optional = field.type == number_type | None
                if field.type is number_type or (is_optional and value is not None):
                    setattr(self, field.name, _to_number(field.name, value, number_type))
        self.prepare_step()

    def prepare_step(self) -> None:  # noqa: B027
        """Validate the options, and read the files that they name."""

    def require_at_least(self, minimum: int, *options: str) -> None:
        for option in options:
            if (value := getattr(self, option)) < minimum:
                raise PreprocessError(f"{option} must be at least {minimum}, not {value}")

    def is_active(self, train: bool | None) -> bool:
        return not self.is_augmentation or train is not False

    @abstractmethod
    def process_batch(self, xs: list[np.ndarray], call: CallInfo) -> list[np.ndarray]:
        """Return the processed `xs`. Called only if `is_active(call.train)`."""

    def __call__(
        self, x: np.ndarray, uttid: str | None = None, train: bool | None = None
    ) -> np.ndarray:
        """Process one utterance."""
        if not self.is_active(train if train is None else bool(train)):
            return x
        return self.process_batch([x], CallInfo([uttid], train, is_single_array=True))[0]


class LazyStep(PreprocessStep):
    """A step that preserves shapes, and whose random draws do not depend on the values.

    An utterance passes through consecutive lazy steps while it is in the CPU cache.
    """

    @abstractmethod
    def process_lazily(
        self, batch: list[np.ndarray], xs: Iterable[np.ndarray], call: CallInfo
    ) -> Iterable[np.ndarray]:
        """Make the draws for `batch` now, and process `xs`, which has its shapes, on demand."""

    def process_batch(self, xs: list[np.ndarray], call: CallInfo) -> list[np.ndarray]:
        return list(self.process_lazily(xs, xs, call))


class UtteranceStep(PreprocessStep):
    """A step that processes each utterance independently."""

    @abstractmethod
    def process_utterance(self, x: np.ndarray, uttid: str | None, call: CallInfo) -> np.ndarray:
        """Process one utterance of the batch."""

    def process_batch(self, xs: list[np.ndarray], call: CallInfo) -> list[np.ndarray]:
        results = []
        for x, uttid in zip(xs, call.uttids, strict=True):
            with tag_utterance_errors(uttid):
                results.append(self.process_utterance(x, uttid, call))
        return results


@contextmanager
def tag_errors(location: str | None) -> Iterator[None]:
    """Add `location` to any exception raised in the block."""
    try:
        yield
    except Exception as error:
        if location and isinstance(error, PreprocessError):
            error.args = (f"{location}: {error}",)
        elif location:
            error.add_note(f"in {location}")
        raise


def tag_utterance_errors(uttid: str | None) -> AbstractContextManager[None]:
    return tag_errors(None if uttid is None else f"utterance {uttid}")


def require_ndim(x: np.ndarray, allowed: Sequence[int], expected_shape: str) -> None:
    if x.ndim not in allowed:
        raise PreprocessError(f"expected {expected_shape}, not an array of shape {x.shape}")


def _to_number(option: str, value: Any, number_type: type[float]) -> float:
    """Convert `value` to `number_type`. YAML parses 1e-10 as a string."""
    try:
        number = number_type(value)
        if number == float(value):
            return number
    except (OverflowError, TypeError, ValueError):
        pass
    expected = "an integer" if number_type is int else "a number"
    raise PreprocessError(f"{option} must be {expected}, not {value!r}")
