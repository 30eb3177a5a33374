"""The resumable core of `ChainerDataLoader` and `SaveableDataLoader`."""

import copy
import operator
from typing import Any, Self

from msgspec.structs import replace

from chainer_compat.core.distributed import get_process_count
from chainer_compat.core.last_batch import clear_last_batch
from chainer_compat.loader.epoch_iterator import EpochIterator
from chainer_compat.loader.iterable_iterator import IterableEpochIterator
from chainer_compat.loader.sampling import rank_sync
from chainer_compat.loader.sampling.index_source import IndexSource
from chainer_compat.loader.sampling.sampler_state import SamplerStates
from chainer_compat.loader.seeding import draw_seed
from chainer_compat.loader.state import schema
from chainer_compat.loader.state.schema import NEVER, EpochPosition, LoaderState, SavedLoaderState
from chainer_compat.loader.workers.pool import WorkerPool
from chainer_compat.loader.workers.tasks import FetchResult


class Cursor:
    """Owns a loader's state and its epoch iterators. Only its own methods assign its attributes.

    `training` is the iterator that `next()` advances, epoch after epoch. `loop` is that of the
    latest unfinished `for` loop, and `evaluation` that of a `for` loop after `reset()`.
    """

    def __init__(self, source: IndexSource, seed: int | None) -> None:
        self._keeps_sorted = False
        self.pool = WorkerPool()
        self._next_source = source
        self._peer_key: str | None = None  # The store key of `_peers`, for manually sharded data.
        self._peers: tuple[schema.PeerState, ...] = ()
        seed = self._resolve_seed(source, seed)
        worker_count = source.iterable_workers
        self.state = LoaderState(seed=seed, rank=source.rank, iterable_workers=worker_count)
        self.training = self._create_iterator(source, EpochPosition())
        self.loop: EpochIterator | None = None
        self.evaluation: EpochIterator | None = None
        self._resumes_loop = False  # `loop` was loaded, so the next `for` continues it.

    def _resolve_seed(self, source: IndexSource, user_seed: int | None) -> int:
        seed = draw_seed(source.settings.generator) if user_seed is None else user_seed
        seed = operator.index(seed) % 2**63
        if source.sharding.by_loader:
            return rank_sync.synchronize_order(source, seed)
        if source.sharding.world_size > 1 and user_seed is None:
            return rank_sync.derive_shared_seed(source)
        if source.sharding.world_size == 1 and get_process_count() > 1:
            self._peer_key = rank_sync.publish_peer_state(source, seed)
        return seed

    def __copy__(self) -> Self:
        clone = object.__new__(type(self))
        vars(clone).update(vars(self), evaluation=None)
        clone.training, clone.loop = copy.copy(self.training), copy.copy(self.loop)
        return clone

    @property
    def source(self) -> IndexSource:
        return self.training.source

    def _create_iterator(self, source: IndexSource, position: EpochPosition) -> EpochIterator:
        iterator_class = IterableEpochIterator if source.is_iterable else EpochIterator
        position = position.to_world_size(source.sharding.world_size)
        return iterator_class(source, self.pool, self.state, position)

    def apply_settings(self, position: EpochPosition) -> EpochPosition:
        """Return `position` with the shuffling and sharding that a new epoch would have now."""
        return replace(
            position,
            shuffled=int(self.state.shuffles),
            kept_sorted=int(self._keeps_sorted and not self.state.shuffles),
            shards=self.source.sharding.shards,
            world_size=self.source.sharding.world_size,
        )

    def advance(self) -> Any:
        """Return the next training batch. A batch that fails to load is consumed too."""
        clear_last_batch()
        self.evaluation = None
        if self.loop is not None and not (self.loop.is_in_use or self._resumes_loop):
            self.loop = None  # The loop was abandoned.
        while (result := self._fetch_result()) is None:
            pass  # The remaining batches of the epoch were empty.
        return result.get_batch()

    def _fetch_result(self) -> FetchResult | None:
        training = self.training
        if not training.is_open:
            training.position = self.apply_settings(training.position)
            training.open(set_epoch=True)
        earlier_steps = self.state.step_count - training.position.current_position
        try:
            if not training.remaining_steps:
                raise ValueError(f"epoch {training.position.epoch} has no batch for this process")
            # Skipping the last batch would begin the next epoch before its triggers have fired.
            result = training.fetch_next(substitute_last=True)
        except BaseException:
            if training.position.current_position == 0:  # Saved as an epoch that has not begun.
                self.source.tracker.set_state(training.sampler_state)
                self.seek_epoch(training.position)
            raise
        finally:
            step_count = earlier_steps + training.position.current_position
            self.state = replace(self.state, step_count=step_count)
        if not training.remaining_steps:
            self.seek_epoch(training.position.to_epoch_start(training.position.epoch + 1))
        return result

    def seek_epoch(self, start: EpochPosition) -> None:
        """Move training to `start`, whose epoch is sampled when its first batch is requested."""
        self.training.close()
        if self._next_source is not self.source:
            self.state = replace(self.state, iterable_workers=self._next_source.iterable_workers)
        self.training = self._create_iterator(self._next_source, start)

    def switch_source(self, source: IndexSource) -> None:
        """Use `source` from the next epoch onward, or immediately between epochs."""
        self._next_source = source
        if not self.training.is_open:
            self.seek_epoch(self.training.position)

    def assign_setting(self, name: str, value: Any) -> IndexSource:
        """Set the DataLoader attribute `name` from the next batch onward; return the new source.

        As in torch, a running `for` loop keeps its settings. An IterableDataset keeps its worker
        count until the epoch ends, since that determines the order of the batches.
        """
        next_source = self._next_source.copy_with_setting(name, value)
        for iterator in filter(None, [self.training, self.loop if self._resumes_loop else None]):
            iterator.close()  # Discards the batches that were prefetched with the old value.
            iterator.source = iterator.source.copy_with_setting(name, value)
        self.switch_source(next_source)
        return next_source

    def set_shuffling(self, shuffles: bool) -> None:
        if shuffles and self._next_source.is_iterable:
            raise ValueError("an IterableDataset cannot be shuffled by its loader")
        if shuffles != self.state.shuffles:
            first_epoch = self.training.position.epoch + self.training.is_open
            self.state = replace(self.state, shuffle_from=first_epoch if shuffles else NEVER)

    def keep_sorted(self) -> None:
        self._keeps_sorted = True

    def count_steps(self) -> int:
        """Return the length of the current training epoch on this rank."""
        position = self.training.position
        if self.training.is_open:
            return position.current_position + self.training.remaining_steps
        if (length := self.source.get_declared_length()) is None:
            length = len(self.source.peek_epoch(self.state.seed, self.apply_settings(position)))
        return self.source.sharding.count_steps(length)

    def restart_training(self) -> None:
        self.seek_epoch(self._record_reset())

    def _record_reset(self) -> EpochPosition:
        """Count a reset, and return the start of epoch 0 in an order not used before."""
        state = self.state
        has_started = bool(state.step_count or state.loop_count or self.training.position.epoch)
        reset_index = max(state.reset_count, int(has_started))
        self.state = replace(state, reset_count=reset_index + 1)
        return EpochPosition(reset_index=reset_index)

    def begin_loop(self, is_evaluation: bool, trainer_epoch: int | None) -> EpochIterator:
        """Resume the loaded `for` loop or open a new one. `trainer_epoch` forces a new epoch."""
        if trainer_epoch is not None:
            self.state = replace(self.state, loop_count=max(self.state.loop_count, trainer_epoch))
            self._resumes_loop = False
        iterator = self._resume_loop(is_evaluation) or self._open_loop(is_evaluation)
        iterator.is_in_use = True
        return iterator

    def _resume_loop(self, is_evaluation: bool) -> EpochIterator | None:
        if (loaded := self.loop) is None or not self._resumes_loop:
            return None
        if is_evaluation:
            if loaded.position.is_evaluation:  # `reset()` repeats an interrupted evaluation.
                self.state = replace(self.state, reset_count=loaded.position.reset_index)
                self.loop, self._resumes_loop = None, False
            return None
        if loaded.remaining_steps and not loaded.is_open:
            loaded.reopen(set_epoch=False)
        self._resumes_loop = False
        return loaded

    def _open_loop(self, is_evaluation: bool) -> EpochIterator:
        if is_evaluation:
            position = replace(self._record_reset(), is_evaluation=1)
        else:
            # The k-th loop has the order and the augmentation of the k-th epoch from here.
            position = EpochPosition(epoch=self.training.position.epoch + self.state.loop_count)
            self.state = replace(self.state, loop_count=self.state.loop_count + 1)
        iterator = self._create_iterator(self.source, self.apply_settings(position))
        iterator.open(set_epoch=False)
        return iterator

    def activate_loop(self, iterator: EpochIterator, is_evaluation: bool) -> None:
        if is_evaluation:
            self.evaluation = iterator
        else:
            self.loop = iterator

    def end_loop(self, iterator: EpochIterator, successor: EpochIterator | None) -> None:
        """Release `iterator`. If it is `loop`, `successor` replaces it in the saved state."""
        iterator.is_in_use = False
        if self.evaluation is iterator:
            self.evaluation = None
        if self.loop is iterator:
            self.loop = successor

    def load_counters(self, counters: schema.EpochCounters) -> None:
        """Move to ESPnet's saved counters, in the order that the current settings give."""
        position = EpochPosition(epoch=counters.epoch, current_position=counters.current_position)
        self.training = self._create_iterator(self.source, self.apply_settings(position))
        self.loop, self._resumes_loop = None, False
        if position.current_position:
            self.training.open(set_epoch=True)

    def load_saved_state(self, saved: SavedLoaderState, sampler_states: SamplerStates) -> None:
        """Move to `saved`, which must be adapted to this rank. `loop` is left unopened."""
        self.state = replace(saved.state, rank=self.source.rank)
        self._peers, self._peer_key = saved.peers, None
        self.loop, self._resumes_loop = None, saved.loop is not None
        if saved.loop is not None:
            self.loop = self._create_iterator(self.source, saved.loop)
            self.loop.sampler_state = sampler_states.before_loop
        if saved.training.current_position:
            self.training = self._create_iterator(self.source, saved.training)
            self.training.sampler_state = sampler_states.before_epoch
            self.training.reopen(set_epoch=True)
        else:
            self.seek_epoch(saved.training)

    def get_saved_state(self) -> SavedLoaderState:
        training, loop = self.training.get_saved_position(), self.loop or self.evaluation
        if not self.training.is_open:
            training = replace(training, data_size=self.source.get_data_size())
        before_loop = loop.sampler_state if loop else {}
        sampler = self.source.tracker.encode_states(self.training.sampler_state, before_loop)
        self._peers = self._peers or rank_sync.read_peer_states(self._peer_key)
        loop_position = loop.get_saved_position() if loop else None
        return SavedLoaderState(self.state, training, loop_position, sampler, self._peers)
