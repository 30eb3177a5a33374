"""Access to the private state of Chainer's Trainer."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from chainer_compat.core.protocols import SupportsCheckState
from chainer_compat.legacy.dictionary import token_lists
from chainer_compat.legacy.replacement.install import list_kept_decisions
from chainer_compat.legacy.trainer import run_settings
from chainer_compat.legacy.trainer.component_adapters import adapt_component, get_string_attribute
from chainer_compat.legacy.trainer.model_description import EspnetModelDescription
from chainer_compat.training.ddp_buckets import GradientOrder
from chainer_compat.training.output.atomic_write import MODEL_CONFIG
from chainer_compat.training.rank_signals import RankChannel
from chainer_compat.training.snapshot.schema import STATE_GROUP, ExtensionLabel, TokenLists
from chainer_compat.training.trainer_protocol import (
    ComponentAdapter,
    ExtensionEntry,
    ModelDescription,
    TrainerAdapter,
)


class ChainerTrainerAdapter(TrainerAdapter):
    """The `TrainerAdapter` for Chainer 7's Trainer."""

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        # Whether `Trainer.serialize` is loading, in which case a subclass's has been called too.
        self.is_deserializing = False
        self.gradient_order = GradientOrder()
        self.ranks = RankChannel()

    @property
    def is_done(self) -> bool:
        return self.trainer._done

    def list_extensions(self) -> list[ExtensionEntry]:
        registered, entries = self.trainer._extensions, []
        for key, entry in registered.items():
            name = str(key)  # Chainer accepts any object as a name.
            unnumbered = re.sub(r"_\d+$", "", name)  # Chainer numbers a duplicate name.
            kind = unnumbered if unnumbered in registered else name
            extension, trigger = adapt_component(entry.extension), adapt_component(entry.trigger)
            attribute = get_string_attribute(entry.extension, "_attr")
            label = ExtensionLabel(kind, trigger.monitored_key, extension.filename, attribute)
            entries.append(ExtensionEntry(name, label, extension, trigger, entry.priority))
        return [entry for entry in entries if entry.name != STATE_GROUP]

    def get_stop_trigger(self) -> ComponentAdapter:
        return adapt_component(self.trainer.stop_trigger)

    def get_iterators(self) -> Mapping[str, Any]:
        return vars(self.trainer.updater).get("_iterators", {})

    def get_token_lists(self) -> TokenLists:
        return token_lists.get_token_lists(run_settings.get_arguments())

    def read_token_lists(self, snapshot_path: Path | None) -> TokenLists:
        # A fork's own `torch_resume` reads the file itself, and passes no path.
        path = snapshot_path or run_settings.get_arguments().get("resume")
        if not (path and isinstance(path, str | Path)):
            return []
        return token_lists.read_model_token_lists(str(Path(path).with_name(MODEL_CONFIG)))

    def describe_model(self, model: Any) -> ModelDescription:
        config_path = Path(self.trainer.out, MODEL_CONFIG)
        return EspnetModelDescription(model, run_settings.get_arguments(), config_path)

    @contextlib.contextmanager
    def mark_deserializing(self) -> Iterator[None]:
        self.is_deserializing = True
        try:
            yield
        finally:
            self.is_deserializing = False

    def load_trainer_state(self, deserializer: Any) -> None:
        elapsed_time = deserializer("_snapshot_elapsed_time", 0.0)
        if not self.is_deserializing:
            with self.mark_deserializing():
                self.trainer.serialize(deserializer)
        self.trainer._snapshot_elapsed_time = elapsed_time

    def list_inexact_reasons(self) -> list[str]:
        from chainer.iterators import SerialIterator

        iterators = self.get_iterators().values()
        reasons = [
            f"its iterator, {type(iterator).__name__}, is not ours, and may not repeat its order "
            "or augmentation"
            for iterator in iterators
            if not isinstance(iterator, SupportsCheckState | SerialIterator)
            and not getattr(iterator, "saves_its_order", False)
        ]
        objects = [*iterators, *(entry.extension.target for entry in self.list_extensions())]
        class_names = {cls.__name__ for instance in objects for cls in type(instance).__mro__}
        reasons += [
            f"the checkout's own {decision.title} was in use"
            for decision in list_kept_decisions()
            if decision.part in ("loader", "iterators") and decision.title in class_names
        ]
        return reasons + self.gradient_order.list_inexact_reasons()
