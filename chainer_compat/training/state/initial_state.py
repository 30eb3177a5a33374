"""The recipe's configuration at the start of training."""

from dataclasses import dataclass, field
from typing import Self

from chainer_compat.training.snapshot.schema import DatasetIdentity, TokenLists
from chainer_compat.training.state import chainer_state, unsaved_state
from chainer_compat.training.state.dataset_identity import identify_datasets
from chainer_compat.training.trainer_protocol import TrainerAdapter


@dataclass(frozen=True)
class InitialState:
    """The baseline that saving and resuming detect changes against."""

    hyperparameters: dict[str, float] = field(default_factory=dict)
    validation_data: dict[str, DatasetIdentity] = field(default_factory=dict)
    training_data: dict[str, DatasetIdentity] = field(default_factory=dict)
    counters: unsaved_state.Counters = field(default_factory=dict)
    token_lists: TokenLists = field(default_factory=list)

    @classmethod
    def from_trainer(cls, adapter: TrainerAdapter) -> Self:
        return cls(
            chainer_state.get_hyperparameters(adapter.updater),
            identify_datasets(adapter.get_validation_iterators(), adapter),
            identify_datasets(adapter.get_iterators(), adapter),
            unsaved_state.get_counters(adapter),
            adapter.get_token_lists(),
        )
