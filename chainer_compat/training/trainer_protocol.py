"""The interface to a Trainer's private state. `legacy.trainer` implements it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from chainer_compat.training.ddp_buckets import GradientOrder
from chainer_compat.training.rank_signals import RankChannel
from chainer_compat.training.snapshot.schema import ExtensionLabel, TokenLists


class ComponentAdapter:
    """A trigger or an extension. The defaults apply to a component of unknown type.

    Attributes:
        target: The trigger or extension.
        monitored_key: The observation key that `target` compares, such as "validation/main/acc".
        filename: The file that `target` writes. It may contain `str.format` fields.
        is_snapshot: Whether `target` saves the complete trainer.
        only_saves: Whether `target` does nothing but save the trainer or a model.
        is_evaluation: Whether `target` runs the model on validation data, which can be repeated.
    """

    monitored_key = ""
    filename = ""
    is_interval = False
    is_plot = False
    fires_at_best = False
    is_snapshot = False
    only_saves = False
    saves_torch = False
    is_evaluation = False

    def __init__(self, target: Any) -> None:
        self.target = target

    def serialize_extra_state(self, serializer: Any) -> None:
        """Save or load the attributes that `target.serialize` omits."""

    def get_unsaved_variables(self) -> Mapping[str, Any]:
        """Return the variables of a recipe's component that has no `serialize`."""
        return {}

    def skip_elapsed_intervals(self, updater: Any) -> None:
        """Make the interval triggers of `target` count from the position of `updater`."""

    def has_trigger_point_passed(self, updater: Any) -> bool:
        """Return whether an interval or a schedule fires at or before the position of `updater`."""
        return False

    def get_best_value(self) -> float | None:
        return None

    def replay_values(self, values: Iterable[float]) -> None:
        """Process past `values` of `monitored_key` without firing."""

    def reset_scores(self) -> None:
        """Discard the results of past validations."""

    def reset_patience(self) -> None:
        """Reset the count of epochs without improvement."""

    def get_log_entries(self) -> list[dict[str, Any]] | None:
        """Return the entries that a LogReport writes to `filename`, or None for other types."""
        return None

    def get_iterators(self) -> Mapping[str, Any]:
        """Return an evaluator's iterators."""
        return {}


@dataclass(frozen=True)
class ExtensionEntry:
    """A registered extension and its trigger."""

    name: str
    label: ExtensionLabel
    extension: ComponentAdapter
    trigger: ComponentAdapter
    priority: float

    def get_component_paths(self, name: str) -> list[tuple[str, ComponentAdapter]]:
        """Return both components with Chainer's serializer paths for the extension name `name`."""
        return [
            (f"extensions/{name}", self.extension),
            (f"extension_triggers/{name}", self.trigger),
        ]


@dataclass(frozen=True)
class Vocabulary:
    """The token of each row of a model's embeddings and output layers; "" if it is not known.

    Attributes:
        missing_reason: Why `tokens` may lack a token that the model was trained on, if it may.
    """

    name: str
    tokens: list[str]
    missing_reason: str = ""


class ModelDescription(Protocol):
    """What the running program's arguments say about its model."""

    vocabularies: list[Vocabulary]

    def read_vocabularies(self, weights_path: Path | None) -> list[Vocabulary]:
        """Return the counterpart of each of `vocabularies` in the run that wrote `weights_path`."""

    def build_larger_model(self) -> Any:
        """Build the model again, with more tokens in each of `vocabularies`."""

    def identify_vocabulary(self, tensor_name: str, added_rows: int) -> int:
        """Return the index of the vocabulary that adds `added_rows` in `build_larger_model`."""

    def is_configured(self, tensor_name: str) -> bool:
        """Return whether the arguments, and not training, determine that tensor's value."""


class TrainerAdapter(Protocol):
    """The operations for which Chainer's Trainer has no public API, and those derived from them."""

    trainer: Any
    ranks: RankChannel
    gradient_order: GradientOrder

    @property
    def is_done(self) -> bool:
        """Whether `Trainer.run` has returned."""

    def list_extensions(self) -> list[ExtensionEntry]:
        """Return the extensions, in the order in which those of equal priority run."""

    def get_stop_trigger(self) -> ComponentAdapter: ...

    def get_iterators(self) -> Mapping[str, Any]:
        """Return the updater's iterators."""

    def get_token_lists(self) -> TokenLists:
        """Return the tokens that the running program trains with; [] if they are not known."""

    def read_token_lists(self, snapshot_path: Path | None) -> TokenLists:
        """Return the tokens that the recipe stored beside `snapshot_path`; [] if it stored none."""

    def describe_model(self, model: Any) -> ModelDescription: ...

    def load_trainer_state(self, deserializer: Any) -> None:
        """Load the elapsed time, and the state that a Trainer subclass adds to `serialize`."""

    def list_inexact_reasons(self) -> list[str]:
        """Return the reasons why the iterators and extensions in use may not resume exactly."""

    @property
    def updater(self) -> Any:
        return self.trainer.updater

    def list_extension_adapters(self) -> list[ComponentAdapter]:
        return [entry.extension for entry in self.list_extensions()]

    def list_extensions_in_call_order(self) -> list[ExtensionEntry]:
        return sorted(self.list_extensions(), key=lambda entry: -entry.priority)

    def get_validation_iterators(self) -> dict[str, Any]:
        """Return the evaluators' iterators, by their serializer paths in `STATE_GROUP`."""
        return {
            f"extensions/{entry.name}/iterator:{name}": iterator
            for entry in self.list_extensions()
            for name, iterator in entry.extension.get_iterators().items()
        }

    def get_batch_size(self) -> int:
        """Return the main iterator's `batch_size`, or 0 if it has none."""
        size = getattr(self.get_iterators().get("main"), "batch_size", 0)
        return size if isinstance(size, int) else 0
