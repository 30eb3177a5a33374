"""Access to the private state of Chainer's and ESPnet's triggers and extensions."""

from collections.abc import Iterable, Mapping
from typing import Any

from chainer_compat.core.protocols import Deserializer
from chainer_compat.training.state.object_graph import iter_references
from chainer_compat.training.trainer_protocol import ComponentAdapter


class _GenericAdapter(ComponentAdapter):
    """The behaviour that also applies to a recipe's own classes, which are mostly edited copies."""

    # The attributes that `target.serialize` omits.
    extra_state: tuple[str, ...] = ()
    # The attributes without which `target` is not the known class of its name.
    required: tuple[str, ...] = ()

    def __init__(self, target: Any) -> None:
        super().__init__(target)
        self.monitored_key = get_string_attribute(target, "_key", "monitor")
        self.filename = get_string_attribute(target, "filename", "_file_name", "_log_name")

    def serialize_extra_state(self, serializer: Any) -> None:
        for name in self.extra_state:
            if not hasattr(self.target, name):
                continue
            value = getattr(self.target, name)
            if hasattr(value, "serialize"):
                value.serialize(serializer[name])
            elif isinstance(serializer, Deserializer):
                loaded = serializer(name, None)
                setattr(self.target, name, None if loaded is None else loaded.item())
            elif not callable(value):  # A trigger can be a plain function.
                serializer(name, value.item() if hasattr(value, "item") else value)

    def get_unsaved_variables(self) -> Mapping[str, Any]:
        from chainer.training import Extension

        cls = type(self.target)
        has_serialize = getattr(cls, "serialize", None) not in (None, Extension.serialize)
        if has_serialize or cls.__module__.startswith("chainer."):
            return {}
        references = iter_references(self.target)
        return {r.name: r.value for r in references if r.name not in self.extra_state}

    def skip_elapsed_intervals(self, updater: Any) -> None:
        # An early-stopping trigger's limit must still fire if it has been reached.
        attributes = getattr(self.target, "__dict__", {})
        nested = [value for name, value in attributes.items() if name != "_max_trigger"]
        for trigger in (self.target, *nested):
            if "_previous_iteration" in getattr(trigger, "__dict__", ()):
                trigger._previous_iteration = updater.iteration
                trigger._previous_epoch_detail = float(getattr(updater, "epoch_detail", 0))


class _ScheduleAdapter(_GenericAdapter):
    def has_trigger_point_passed(self, updater: Any) -> bool:
        progress = updater.epoch_detail if self.target.unit == "epoch" else updater.iteration
        points = [self.target.period] if self.is_interval else self.target.points
        return any(point <= progress for point in points)


class _IntervalAdapter(_ScheduleAdapter):
    is_interval = True
    required = ("period", "unit")


class _BestValueAdapter(_GenericAdapter):
    fires_at_best = True
    required: tuple[str, ...] = ("_best_value", "_compare", "_init_summary")

    def get_best_value(self) -> float | None:
        return None if self.target._best_value is None else float(self.target._best_value)

    def _is_better(self, best: float, value: float) -> bool:
        return self.target._compare(best, value)

    def replay_values(self, values: Iterable[float]) -> None:
        for value in values:
            if (best := self.get_best_value()) is None or self._is_better(best, value):
                self.target._best_value = value

    def reset_scores(self) -> None:
        self.target._best_value = None
        self.target._init_summary()


class _CompareValueAdapter(_BestValueAdapter):
    """ESPnet's rollback trigger, which fires when a value is worse than the best."""

    fires_at_best = False
    extra_state = ("_best_value", "_summary", "_interval_trigger")
    required = ("_best_value", "_compare_fn", "_init_summary")

    def _is_better(self, best: float, value: float) -> bool:
        return not self.target._compare_fn(best, value)


class _EarlyStoppingAdapter(_GenericAdapter):
    extra_state = ("best", "count", "_summary", "_interval_trigger")
    required = ("best", "count", "_compare", "_init_summary")

    def replay_values(self, values: Iterable[float]) -> None:
        for value in values:
            if self.target._compare(value, self.target.best):
                self.target.best, self.target.count = value, 0
            else:
                self.target.count += 1

    def reset_scores(self) -> None:
        self.target.best = float("-inf" if self.target._compare(1, 0) else "inf")
        self.reset_patience()

    def reset_patience(self) -> None:
        self.target.count = 0
        self.target._init_summary()


class _BestModelSymlinkAdapter(_GenericAdapter):
    required = ("key", "best_model")

    def __init__(self, target: Any) -> None:
        super().__init__(target)
        self.monitored_key = target.key

    def reset_scores(self) -> None:
        self.target.best_model = -1


class _LogReportAdapter(_GenericAdapter):
    required = ("_log", "_summary")

    def get_log_entries(self) -> list[dict[str, Any]]:
        return self.target._log

    def reset_scores(self) -> None:
        # average_checkpoints.py selects the epochs to average by these keys.
        self.target._log = [
            {f"earlier/{key}" if _is_score(key) else key: value for key, value in entry.items()}
            for entry in self.target._log
        ]
        _drop_scores(self.target._summary)


class _PlotReportAdapter(_GenericAdapter):
    is_plot = True
    extra_state = ("_summary", "_trigger")
    required = ("_data", "_summary")

    def reset_scores(self) -> None:
        self.target._data.update({key: [] for key in self.target._data if _is_score(key)})
        _drop_scores(self.target._summary)


class _TensorboardAdapter(_GenericAdapter):
    extra_state = ("_epoch",)


class _EvaluatorAdapter(_GenericAdapter):
    is_evaluation = True

    def get_iterators(self) -> Mapping[str, Any]:
        return getattr(self.target, "_iterators", {})

    def serialize_extra_state(self, serializer: Any) -> None:
        from chainer.iterators import MultiprocessIterator, MultithreadIterator, SerialIterator

        # An evaluator resets its iterators, after which Chainer's iterators have no state.
        stateless = (SerialIterator, MultiprocessIterator, MultithreadIterator)
        for name, iterator in self.get_iterators().items():
            if hasattr(iterator, "serialize") and not isinstance(iterator, stateless):
                iterator.serialize(serializer[f"iterator:{name}"])


class _SnapshotAdapter(_GenericAdapter):
    only_saves = True

    def __init__(self, target: Any) -> None:
        super().__init__(target)
        saved, name = getattr(target, "_target", None), getattr(target, "__name__", "")
        saves_trainer = saved is None or hasattr(saved, "updater")
        self.is_snapshot = saves_trainer and name != "snapshot_object"
        self.saves_torch = name == "torch_snapshot"


# By the name of a class or a function, so that a recipe's own copy matches too.
_ADAPTER_CLASSES: dict[str, type[_GenericAdapter]] = {
    "IntervalTrigger": _IntervalAdapter,
    "ManualScheduleTrigger": _ScheduleAdapter,
    "BestValueTrigger": _BestValueAdapter,
    "CompareValueTrigger": _CompareValueAdapter,
    "EarlyStoppingTrigger": _EarlyStoppingAdapter,
    "MakeSymlinkToBestModel": _BestModelSymlinkAdapter,
    "LogReport": _LogReportAdapter,
    "PlotReport": _PlotReportAdapter,
    "TensorboardLogger": _TensorboardAdapter,
    "Evaluator": _EvaluatorAdapter,
    "PlotAttentionReport": _EvaluatorAdapter,
    "PlotCTCReport": _EvaluatorAdapter,
    "_Snapshot": _SnapshotAdapter,
    "snapshot_object": _SnapshotAdapter,
    "torch_snapshot": _SnapshotAdapter,
}


def adapt_component(target: Any) -> ComponentAdapter:
    """Return the adapter for `target`, a trigger or an extension."""
    names = [get_string_attribute(target, "__name__"), *(c.__name__ for c in type(target).__mro__)]
    cls = next(filter(None, map(_ADAPTER_CLASSES.get, names)), _GenericAdapter)
    is_known = all(hasattr(target, name) for name in cls.required)
    return cls(target) if is_known else _GenericAdapter(target)


def get_string_attribute(target: Any, *names: str) -> str:
    """Return the first of the attributes `names` of `target` that is a string, or ""."""
    values = (getattr(target, name, None) for name in names)
    return next((value for value in values if isinstance(value, str)), "")


def _is_score(key: str) -> bool:
    return key.startswith(("validation", "val/", "val_", "valid/", "dev/"))


def _drop_scores(summary: Any) -> None:
    for key in [key for key in summary._summaries if _is_score(key)]:
        del summary._summaries[key]
