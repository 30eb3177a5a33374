"""The loader's state as frozen structs of integers. `field(name=...)` gives a stored key."""

from typing import Annotated, NamedTuple, Self

from msgspec import Meta, Struct, field
from msgspec.structs import replace

NEVER = -1

_Int64 = Annotated[int, Meta(ge=0, le=2**63 - 1)]
_Count = Annotated[int, Meta(ge=0, le=2**48)]
_WorldSize = Annotated[int, Meta(ge=1, le=2**16)]
_Flag = Annotated[int, Meta(ge=0, le=1)]


class EpochCounters(Struct, frozen=True, kw_only=True):
    """Completed epochs and steps in the current epoch: the entire state of ESPnet's loader."""

    epoch: _Count = 0
    current_position: _Count = 0


class EpochPosition(EpochCounters, frozen=True, kw_only=True):
    """The counters, with the settings needed to sample their epoch again."""

    world_size: _WorldSize = 1
    # `current_position * world_size - consumed_count`: nonzero only after a change of world size.
    overcount: Annotated[int, Meta(ge=0, lt=2**16)] = field(default=0, name="overhang")

    shuffled: _Flag = 0
    kept_sorted: _Flag = 0  # A DistributedSampler's own shuffling is disabled.
    shards: _WorldSize = 1  # The world size for which the sampler sharded the data.
    reset_index: _Count = field(default=0, name="rewinds")  # Reshuffles after each `reset()`.
    is_evaluation: _Flag = field(default=0, name="evaluates")  # A `for` loop after `reset()`.

    # The sizes are set when the epoch is sampled, and the digests when it is saved.
    data_size: _Count = 0
    epoch_size: _Count = 0
    order_digest: _Int64 = 0
    contents_digest: _Int64 = 0

    @property
    def consumed_count(self) -> int:
        """The number of this epoch's batches that all ranks together have consumed."""
        return self.current_position * self.world_size - self.overcount

    def to_next_step(self) -> Self:
        return replace(self, current_position=self.current_position + 1)

    def to_epoch_start(self, epoch: int) -> Self:
        return replace(self, epoch=epoch, current_position=0, overcount=0)

    def to_world_size(self, world_size: int) -> Self:
        """Return the position with the same `consumed_count` for `world_size` ranks."""
        steps, overcount = divmod(-self.consumed_count, world_size)
        return replace(self, world_size=world_size, current_position=-steps, overcount=overcount)


class PeerState(NamedTuple):
    """What rank 0 saves for each rank when the user has sharded the data manually."""

    seed: _Int64
    epoch_size: _Count


class LoaderState(Struct, frozen=True, kw_only=True):
    """The state that persists across epochs."""

    seed: _Int64
    shuffle_from: Annotated[int, Meta(ge=NEVER, le=2**48)] = NEVER  # The first shuffled epoch.
    step_count: _Count = field(default=0, name="steps")  # Of `next()`; equal on all ranks.
    loop_count: _Count = field(default=0, name="passes")  # Excludes loops after `reset()`.
    reset_count: _Count = field(default=0, name="resets")
    rank: _Count = 0
    # The number of workers that read an IterableDataset, which determines its order.
    iterable_workers: Annotated[int, Meta(ge=0, le=1024)] = field(default=0, name="stream_workers")

    @property
    def shuffles(self) -> bool:
        """Whether epochs that have not begun will be shuffled."""
        return self.shuffle_from != NEVER


class SavedLoaderState(Struct, frozen=True):
    """A complete state: `training` is the position of `next()`, `loop` of an unfinished `for`."""

    state: LoaderState
    training: EpochPosition
    loop: EpochPosition | None = None
    sampler: bytes | None = None
    peers: tuple[PeerState, ...] = ()
