"""`for batch in loader`: one epoch, independent of `next()`, that is saved until it ends."""

import sys
import traceback
from typing import Any, Self

from chainer_compat.core.last_batch import clear_last_batch
from chainer_compat.core.protocols import SupportsSkipBatches
from chainer_compat.loader.cursor import Cursor
from chainer_compat.loader.epoch_iterator import EpochIterator

_LIGHTNING_FETCHERS = ("pytorch_lightning.loops.fetchers", "lightning.pytorch.loops.fetchers")


class LoopIterator:
    """The iterator of one `for` loop. `is_evaluation` is true if the loop follows `reset()`.

    The loop begins when its first batch is requested: frameworks create iterators that they never
    use, and call `set_epoch` only after creating one.
    """

    def __init__(self, cursor: Cursor, is_evaluation: bool = False) -> None:
        self._cursor = cursor
        self._is_evaluation = is_evaluation
        self._iterator: EpochIterator | None = None
        self._outer: EpochIterator | None = None  # The loop that this one may be nested in.
        self._start_position = 0

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        clear_last_batch()
        iterator = self._iterator = self._iterator or self._begin_loop()
        if iterator.remaining_steps:
            self._cursor.activate_loop(iterator, self._is_evaluation)
            if (result := iterator.fetch_next(substitute_last=False)) is not None:
                return result.get_batch()
        self._end_loop(iterator, is_finished=True)
        raise StopIteration

    def __del__(self) -> None:
        iterator = self._iterator
        if iterator is None or not iterator.is_in_use or sys.is_finalizing():
            return
        iterator.close()
        sampler = iterator.source.sampler
        if iterator.remaining_steps and isinstance(sampler, SupportsSkipBatches):
            with iterator.source.tracker.track_changes():
                sampler.skip_batches(iterator.position.current_position - self._start_position)
        self._end_loop(iterator, is_finished=False)

    def _begin_loop(self) -> EpochIterator:
        iterator = self._cursor.begin_loop(self._is_evaluation, _find_lightning_epoch())
        self._start_position = iterator.position.current_position
        if not self._is_evaluation and self._cursor.loop is not iterator:
            self._outer = self._cursor.loop
        return iterator

    def _end_loop(self, iterator: EpochIterator, is_finished: bool) -> None:
        outer, self._outer = self._outer, None
        # An outer iterator that yielded one batch, as in `next(iter(loader))`, only inspected the
        # data. It does not enclose a loop that went further.
        min_position = min(iterator.position.current_position, 2)
        if outer and outer.is_in_use and outer.position.current_position >= min_position:
            self._cursor.end_loop(iterator, successor=outer)
        else:  # A loop may break in order to save, so an unfinished one stays in the state.
            self._cursor.end_loop(iterator, successor=None if is_finished else iterator)


def _find_lightning_epoch() -> int | None:
    """Return Lightning's epoch if it is requesting the first batch of a training epoch.

    Lightning never exhausts an iterator, so a checkpoint between epochs looks like one inside a
    loop, and its default checkpoint restores no loader. It passes the epoch only to a sampler's
    `set_epoch`, which the user's sampler may lack, so the epoch is read from the call stack.
    """
    fetcher = None
    for frame, _ in traceback.walk_stack(None):
        module = frame.f_globals.get("__name__", "")
        if module in _LIGHTNING_FETCHERS:
            fetcher = frame.f_locals["self"]
        elif fetcher is not None:
            is_first_batch = module.endswith(".training_epoch_loop") and fetcher.fetched == 0
            return frame.f_locals["self"].trainer.current_epoch if is_first_batch else None
    return None
