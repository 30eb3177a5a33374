"""A preprocessing config as a callable."""

import copy
import errno
import inspect
import os
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, overload

import numpy as np
import yaml

from chainer_compat.formats.errors import suggest_relocation
from chainer_compat.preprocess import registry
from chainer_compat.preprocess.step import (
    CallInfo,
    LazyStep,
    PreprocessError,
    PreprocessStep,
    tag_errors,
)

Config = Mapping[str, Any] | str | os.PathLike[str]
UttIds = Sequence[str] | str | None

# For each live transformation, whether it has been switched to ESPnet's steps.
_uses_espnet_steps: weakref.WeakKeyDictionary["Transformation", bool] = weakref.WeakKeyDictionary()


class Transformation:
    """Apply the steps of an ESPnet1 preprocessing config, as ESPnet's class of this name does.

    Args:
        conffile: The path of a YAML or JSON config, or its contents. None has no steps.

    Attributes:
        conf: The config's contents.
        functions: Each step by its index, from 0.

    Example:
        >>> transform = Transformation({"process": [{"type": "delta"}, {"type": "time_mask"}]})
        >>> [x.shape for x in transform([np.ones((90, 80)), np.ones((70, 80))], train=True)]
        [(90, 240), (70, 240)]
    """

    def __init__(self, conffile: Config | None = None) -> None:
        self.functions: dict[int, Callable[..., Any]] = {}
        with tag_errors(str(conffile) if isinstance(conffile, str | os.PathLike) else None):
            self.conf = _read_config(conffile)
            for index, entry in enumerate(self.conf["process"]):
                if not isinstance(entry, Mapping) or not isinstance(entry.get("type"), str):
                    raise PreprocessError(f"step {index + 1} has no type: {entry!r}")
                options = dict(entry)
                type_name = options.pop("type")
                with tag_errors(f"step {index + 1} ({type_name})"):
                    self.functions[index] = self.make_step(type_name, options)
        _uses_espnet_steps[self] = False

    def make_step(self, type_name: str, options: dict[str, Any]) -> Callable[..., Any]:
        """Return the step for an entry's `type_name` and `options`. Override this to add types."""
        return registry.make_step(type_name, options)

    def __repr__(self) -> str:
        steps = "\n".join(f"    {index}: {step}" for index, step in self.functions.items())
        return f"{type(self).__name__}(\n{steps})"

    @overload
    def __call__(self, xs: np.ndarray, uttid_list: UttIds = None, **kwargs: Any) -> np.ndarray: ...

    @overload
    def __call__(
        self, xs: Sequence[np.ndarray], uttid_list: UttIds = None, **kwargs: Any
    ) -> list[np.ndarray]: ...

    def __call__(
        self, xs: np.ndarray | Sequence[np.ndarray], uttid_list: UttIds = None, **kwargs: Any
    ) -> np.ndarray | list[np.ndarray]:
        """Process a list of utterances, or a single array.

        Args:
            xs: The arrays, with time first. Only a step with `inplace: true` writes to them.
            uttid_list: The utterance ids, for the steps that read per-utterance tables.
            kwargs: `train=False` switches augmentation off. A custom step gets each keyword
                that its `__call__` names.
        """
        if isinstance(xs, Sequence):
            return self.apply(xs, uttid_list, kwargs)
        return self.apply([xs], uttid_list, kwargs, is_single_array=True)[0]

    def apply(
        self,
        xs: Sequence[np.ndarray],
        uttids: UttIds,
        kwargs: Mapping[str, Any],
        first_step: int = 0,
        **fields: Any,
    ) -> list[np.ndarray]:
        """Process a batch for a loader. `xs`, `uttids` and `kwargs` are as in `__call__`.

        `fields` are those of `CallInfo`, such as `owned` and `allocate`. The steps before
        `first_step` are skipped.
        """
        ids = [uttids] * len(xs) if uttids is None or isinstance(uttids, str) else uttids
        if len(ids) != len(xs):
            raise PreprocessError(f"got {len(xs)} arrays and {len(ids)} utterance ids")
        train = bool(kwargs["train"]) if "train" in kwargs else None
        call = CallInfo(ids, train, **fields)
        xs = list(xs)
        pending: Iterable[np.ndarray] = xs
        for index, step in list(self.functions.items())[first_step:]:
            with tag_errors(f"preprocessing step {index + 1} ({type(step).__name__})"):
                if not isinstance(step, PreprocessStep):
                    given_ids = None if uttids is None else ids
                    pending = _run_external_step(step, pending, given_ids, kwargs)
                    call = call._replace(owned=False)  # The step may reference its results.
                elif step.is_active(call.train):
                    if isinstance(pending, list) or not isinstance(step, LazyStep):
                        pending = xs = [np.asarray(x) for x in pending]
                    if isinstance(step, LazyStep):
                        pending = step.process_lazily(xs, pending, call)
                    else:
                        pending = step.process_batch(xs, call)
                    call = call._replace(owned=call.owned or step.makes_new_arrays)
        return list(pending)


def switch_to_espnet_steps() -> None:
    """Switch all live transformations to ESPnet's steps, whose rounding an old run needs."""
    for transformation in list(_uses_espnet_steps):
        for index, entry in enumerate(transformation.conf["process"]):
            options = {name: value for name, value in entry.items() if name != "type"}
            step = transformation.functions.get(index)
            if espnet_step := registry.make_espnet_step(step, options):
                transformation.functions[index] = espnet_step
                _uses_espnet_steps[transformation] = True


def is_using_espnet_steps() -> bool:
    return any(_uses_espnet_steps.values())


def _read_config(config: Config | None) -> dict[str, Any]:
    if config is None:
        return {"mode": "sequential", "process": []}
    if isinstance(config, Mapping):
        contents = copy.deepcopy(dict(config))
    else:
        if not os.path.exists(config) and (advice := suggest_relocation(os.fsdecode(config))):
            raise FileNotFoundError(errno.ENOENT, f"no such file; {advice}", os.fspath(config))
        with open(os.fspath(config), "rb") as file:
            try:
                contents = yaml.safe_load(file)
            except yaml.YAMLError as error:
                raise PreprocessError(f"not valid YAML or JSON: {error}") from error
    if not isinstance(contents, dict) or not isinstance(contents.get("process"), list | tuple):
        raise PreprocessError("a preprocessing config needs a list of steps under 'process'")
    if contents.get("mode", "sequential") != "sequential":
        raise PreprocessError(f"unknown mode {contents['mode']!r}; the only one is 'sequential'")
    return contents


def _run_external_step(
    step: Callable[..., Any],
    xs: Iterable[np.ndarray],
    uttids: Sequence[str | None] | None,
    kwargs: Mapping[str, Any],
) -> list[np.ndarray]:
    """Call a custom or ESPnet `step` on each of `xs`, with the arguments in its signature."""
    try:
        parameters = set(inspect.signature(step).parameters)
    except ValueError:  # Compiled callables may have no signature.
        parameters = set()
    step_kwargs = {name: value for name, value in kwargs.items() if name in parameters}
    if uttids is not None and "uttid" in parameters:
        return [step(x, uttid, **step_kwargs) for x, uttid in zip(xs, uttids, strict=True)]
    return [step(x, **step_kwargs) for x in xs]
