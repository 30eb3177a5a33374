"""The dynamic items of a DynamicItemDataset: dependency resolution and evaluation."""

import functools
import inspect
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

from chainer_compat.samplers.validation import make_value_error

Keys = str | Sequence[str]
OutputKeys = Iterable[str] | Mapping[str, str] | None


@runtime_checkable
class DeclaredItem(Protocol):
    """A function decorated with SpeechBrain's `takes` and `provides`."""

    func: Callable[..., Any]
    takes: Keys
    provides: Sequence[Keys]


class PipelineStep(NamedTuple):
    """One call. A source is a key, or the (step index, position) of an earlier result."""

    func: Callable[..., Any]
    sources: Sequence[Hashable]
    provides: Sequence[str]


# The steps that the outputs need, by index and in dependency order, and each output's source.
ExecutionPlan = tuple[dict[int, PipelineStep], dict[str, Hashable]]


class Pipeline:
    """Functions that derive keys from an entry's fields and from each other.

    The public members have SpeechBrain's names, so that its `filtered_sorted` works on them.
    """

    def __init__(self) -> None:
        self._steps: list[PipelineStep] = []
        # For each key, the (step index, position) of its providers, in the order declared.
        self._providers: dict[Hashable, list[tuple[int, int]]] = {}
        self.output_mapping: dict[str, str] = {}
        self._plans: dict[tuple[str, ...], ExecutionPlan] = {}

    def set_output_keys(self, keys: OutputKeys) -> None:
        if isinstance(keys, str):
            raise make_value_error("output_keys", "a list or a map of keys", keys)
        mapping = keys if isinstance(keys, Mapping) else {key: key for key in keys or ()}
        self.output_mapping = dict(mapping)
        self._plans = {}

    def compute_outputs(self, entry: Mapping[str, Any]) -> dict[str, Any]:
        # Planning is deferred, since items and outputs may be declared in any order.
        if (fields := tuple(entry)) not in self._plans:
            self._plans[fields] = self._make_plan(fields)
        calls, outputs = self._plans[fields]
        values: dict[Any, Any] = dict(entry)
        for index, (func, sources, provides) in calls.items():
            result = func(*[values[source] for source in sources])
            if len(provides) == 1:
                values[index, 0] = result
                continue
            results = tuple(result)
            if len(results) != len(provides):
                raise ValueError(f"the dynamic item for {provides} gave {len(results)} values")
            for position, value in enumerate(results):
                values[index, position] = value
        return {name: values[source] for name, source in outputs.items()}

    def add_dynamic_item(
        self, func: Any, takes: Keys | None = None, provides: Sequence[Keys] | None = None
    ) -> None:
        self._plans = {}
        if isinstance(func, DeclaredItem) and takes is None and provides is None:
            takes, provides = func.takes, func.provides
            # SpeechBrain's generator wrapper is stateful, so unwrap it. Other wrappers may cache.
            func = func.func if inspect.isgeneratorfunction(func.func) else func
        if not callable(func):
            raise make_value_error("func", "callable", func)
        sources = _to_key_list("takes", takes or [])
        if not provides:
            raise make_value_error("provides", "one key or more", provides)
        if not inspect.isgeneratorfunction(func):
            self._append_step(PipelineStep(func, sources, _to_key_list("provides", provides)))
            return
        yields = [provides] if isinstance(provides, str) else provides
        groups = [_to_key_list("provides", group) for group in yields]
        # The first step creates the generator, under an empty key. Each yield is one further step.
        generator = self._append_step(PipelineStep(func, sources, [""]))
        previous = generator
        for keys in groups:
            advance = functools.partial(_advance_generator, keys)
            previous = self._append_step(PipelineStep(advance, [generator, previous], keys))

    def _make_plan(self, fields: Container[str]) -> ExecutionPlan:
        """Sort the steps that the outputs need. `fields` take precedence over derived keys."""
        calls: dict[int, PipelineStep] = {}
        stack: list[int] = []

        def resolve_source(source: Hashable, consumer: int) -> Hashable:
            if source in fields:
                return source
            output = source if isinstance(source, tuple) else self._find_provider(source, consumer)
            index, position = output
            step = self._steps[index]
            if index in stack:
                cycle = stack[stack.index(index) :]
                keys = [key for n in cycle for key in self._steps[n].provides if key]
                raise ValueError(f"the dynamic items {keys} depend on themselves")
            if index not in calls:
                stack.append(index)
                sources = [resolve_source(key, index) for key in step.sources]
                calls[index] = step._replace(sources=sources)
                stack.pop()
            return index, position

        end = len(self._steps)
        outputs = {name: resolve_source(key, end) for name, key in self.output_mapping.items()}
        return calls, outputs

    def _append_step(self, step: PipelineStep) -> tuple[int, int]:
        index = len(self._steps)
        self._steps.append(step)
        for position, key in enumerate(step.provides):
            self._providers.setdefault(key, []).append((index, position))
        return index, 0

    def _find_provider(self, key: Hashable, consumer: int) -> tuple[int, int]:
        """Prefer the last provider declared before `consumer`, so an item can redefine `key`."""
        if key not in self._providers:
            raise ValueError(f"{key!r} is neither a field of the data nor a dynamic item")
        outputs = self._providers[key]
        return max((output for output in outputs if output[0] < consumer), default=outputs[0])


def _to_key_list(name: str, keys: Any) -> list[str]:
    if isinstance(keys, str):
        return [keys]
    if not isinstance(keys, list | tuple) or not all(isinstance(key, str) for key in keys):
        raise make_value_error(name, "a key or a list of keys", keys)
    return list(keys)


def _advance_generator(keys: Sequence[str], generator: Iterator[Any], _previous: object) -> Any:
    for value in generator:
        return value
    raise ValueError(f"a dynamic item ended before it yielded {keys}")
