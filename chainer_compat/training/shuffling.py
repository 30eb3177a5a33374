"""The extension that ends sortagrad's sorted epochs."""

from collections.abc import Mapping
from typing import Any

from chainer_compat.core.protocols import Resumable, Shufflable, SupportsKeepSorted


class ShufflingEnabler:
    """Call `start_shuffle()` on `iterators` when the trigger first fires.

    Args:
        iterators: An object that has `start_shuffle`, or nested lists and dicts of them.

    Example:
        trainer.extend(ShufflingEnabler([train_loader]), trigger=(2, "epoch"))
    """

    default_name = "ShufflingEnabler"
    name = None
    priority = 100
    trigger = (1, "iteration")

    def __init__(self, iterators: Any) -> None:
        self.set = False
        self.iterators = _flatten_iterators(iterators)
        self._is_deferred = False
        for iterator in self.iterators:
            if isinstance(iterator, SupportsKeepSorted):
                iterator.keep_sorted()

    def __call__(self, trainer: Any = None) -> None:
        # ESPnet implements `--sortagrad -1` as a trigger at the last epoch. The last snapshot must
        # precede the shuffle, or the run would not stay sorted when it is extended.
        self._is_deferred = _is_last_epoch_done(trainer)
        if not self.set and not self._is_deferred:
            for iterator in self.iterators:
                iterator.start_shuffle()
            self.set = True

    def finalize(self) -> None:
        """Start the shuffle that was due at the last epoch's end. The Trainer calls this."""
        if self._is_deferred:
            self()

    def shuffle_remaining_batches(self) -> None:
        """Shuffle the rest of this epoch too, for a snapshot that did not save its order."""
        self()
        for loader in self.iterators:
            if isinstance(loader, SupportsKeepSorted) and isinstance(loader, Resumable):
                # Given only a position, the loader applies its settings to the current epoch.
                state = loader.state_dict()
                loader.load_state_dict({key: state[key] for key in ("epoch", "current_position")})

    def serialize(self, serializer: Any) -> None:
        """Save or load whether shuffling has begun, and on loading begin it if so."""
        was_set, self.set = self.set, serializer("set", self.set)
        if self.set and not was_set:
            for iterator in self.iterators:
                # A second call would replace the order that such an iterator has just loaded.
                if not getattr(iterator, "saves_its_order", False):
                    iterator.start_shuffle()


def _is_last_epoch_done(trainer: Any) -> bool:
    get_length = getattr(getattr(trainer, "stop_trigger", None), "get_training_length", None)
    if get_length is None:
        return False
    limit, unit = get_length()
    return unit == "epoch" and trainer.updater.epoch_detail >= limit


def _flatten_iterators(iterators: Any) -> list[Any]:
    if isinstance(iterators, Shufflable):
        return [iterators]
    if isinstance(iterators, Mapping):
        iterators = list(iterators.values())
    if not isinstance(iterators, list | tuple):
        raise TypeError(
            "iterators must be objects that have start_shuffle(), or lists or dicts of them, "
            f"got {type(iterators).__name__}"
        )
    return [iterator for item in iterators for iterator in _flatten_iterators(item)]
