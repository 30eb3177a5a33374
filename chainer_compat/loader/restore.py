"""Building a cursor from a saved state, for this rank and this world size."""

import copy

from msgspec.structs import replace

from chainer_compat.core.distributed import get_process_count
from chainer_compat.core.protocols import EpochSampler, PositionOutOfRangeError
from chainer_compat.loader.cursor import Cursor
from chainer_compat.loader.sampling.index_source import IndexSource
from chainer_compat.loader.sampling.nested_samplers import list_nested_samplers
from chainer_compat.loader.sampling.sampler_state import SamplerState
from chainer_compat.loader.sampling.sharding import supports_other_ranks
from chainer_compat.loader.state.schema import EpochCounters, EpochPosition, SavedLoaderState

_MAX_REPLAYED_EPOCHS = 10_000


def restore_cursor(cursor: Cursor, saved: SavedLoaderState | EpochCounters) -> Cursor:
    """Return the cursor that replaces `cursor`. If this raises, nothing has changed."""
    restored, sampler_state = plan_restore(cursor, saved)
    restored.source.tracker.set_state(sampler_state)
    cursor.training.close()
    return restored


def plan_restore(
    cursor: Cursor, saved: SavedLoaderState | EpochCounters
) -> tuple[Cursor, SamplerState]:
    """Return a cursor at `saved` and the state that its sampler needs, without side effects."""
    cursor = copy.copy(cursor)
    if not (saved if isinstance(saved, EpochCounters) else saved.training).current_position:
        cursor.seek_epoch(EpochPosition())  # Applies a pending change of source.
    tracker = cursor.source.tracker
    with tracker.use_state({}):
        if isinstance(saved, SavedLoaderState):
            _load_saved_state(cursor, saved)
        else:
            cursor.load_counters(saved)
        _normalize_position(cursor)
        return cursor, tracker.get_state()


def _load_saved_state(cursor: Cursor, saved: SavedLoaderState) -> None:
    source = cursor.source
    is_own_state = saved.state.rank == source.rank or source.sharding.by_loader
    same_shard = is_own_state or supports_other_ranks(source.sampler)
    same_data = saved.training.data_size == source.get_data_size()
    states = source.tracker.decode_states(saved.sampler, same_data, same_shard)
    if len(saved.peers) != get_process_count():
        saved = replace(saved, peers=())
    if not is_own_state:
        saved = _adapt_to_rank(saved, source)
    if saved.sampler and not same_shard and cursor.state.step_count == 0:
        states.before_epoch = _replay_sampler(source, saved) | states.before_epoch
    cursor.load_saved_state(saved, states)
    # A loop cannot be sampled yet if the caller may still call `set_epoch`.
    targets = [*list_nested_samplers(source.sampler), source.dataset]
    is_pending = not source.sets_epoch or any(isinstance(each, EpochSampler) for each in targets)
    if cursor.loop and cursor.loop.remaining_steps and not is_pending:
        cursor.loop.reopen(set_epoch=False)
    source.tracker.set_state(states.current)


def _adapt_to_rank(saved: SavedLoaderState, source: IndexSource) -> SavedLoaderState:
    """Adapt another rank's state, whose digests do not describe this rank's shard."""
    state, training = saved.state, replace(saved.training, order_digest=0)
    if max(state.rank, source.rank) < len(saved.peers):
        saving_peer, local_peer = saved.peers[state.rank], saved.peers[source.rank]
        state = replace(state, seed=local_peer.seed)
        if saving_peer.epoch_size and local_peer.epoch_size == source.get_declared_length():
            # The ranks have equal step counts, but their epochs may differ in length.
            step_count = training.epoch * saving_peer.epoch_size + training.current_position
            epoch, position = divmod(step_count, local_peer.epoch_size)
            training = replace(training, epoch=epoch, current_position=position)
    loop = saved.loop and replace(saved.loop, order_digest=0)
    return replace(saved, state=state, training=training, loop=loop)


def _replay_sampler(source: IndexSource, saved: SavedLoaderState) -> SamplerState:
    """Iterate this rank's sampler once per elapsed epoch, since only another rank's was saved."""
    position, state = saved.training, source.tracker.get_state()
    if position.shards == source.sharding.shards and position.epoch < _MAX_REPLAYED_EPOCHS:
        for epoch in range(position.epoch + (position.current_position > 0)):
            start = position.to_epoch_start(epoch)
            _, state = source.sample_epoch(saved.state.seed, start, set_epoch=True)
    return state


def _normalize_position(cursor: Cursor) -> None:
    position = cursor.training.position
    if position.current_position and position.consumed_count >= position.epoch_size:
        raise PositionOutOfRangeError(
            f"the saved position {position.consumed_count} is past the end of epoch "
            f"{position.epoch}, which has {position.epoch_size} batches"
        )
    # With `pad=False`, this rank may already have consumed its last batch.
    if position.current_position and not cursor.training.remaining_steps:
        cursor.seek_epoch(position.to_epoch_start(position.epoch + 1))
