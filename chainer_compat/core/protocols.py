"""Structural interfaces between the layers, and for the objects that users pass in."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol, Self, runtime_checkable

# Called with a key and a value. A serializer returns that value, a deserializer the saved one.
Serializer = Callable[[str, Any], Any]


class PositionOutOfRangeError(ValueError):
    """A loader state's `current_position` is beyond the last batch of its epoch."""


@runtime_checkable
class Deserializer(Protocol):
    """A Chainer deserializer. Serializers have `save` instead of `load`."""

    def __call__(self, key: str, value: Any) -> Any: ...
    def load(self, obj: Any) -> None: ...


@runtime_checkable
class Resumable(Protocol):
    def state_dict(self) -> Mapping[str, Any]: ...
    def load_state_dict(self, state_dict: Any, /) -> Any: ...


@runtime_checkable
class SupportsCheckState(Protocol):
    def check_state(self, state: Mapping[str, Any], /) -> None:
        """Raise the ValueError that loading `state` would raise, without side effects."""


@runtime_checkable
class Shufflable(Protocol):
    def start_shuffle(self) -> None:
        """Switch a loader or iterator from sorted to shuffled order, as sortagrad requires."""


@runtime_checkable
class SupportsKeepSorted(Shufflable, Protocol):
    def keep_sorted(self) -> None:
        """Disable the shuffling of the loader's sampler until `start_shuffle()`."""


@runtime_checkable
class SupportsSeedModel(Protocol):
    """A loader whose state determines every rank's dropout, since only rank 0 saves."""

    @property
    def is_distributed(self) -> bool:
        """Whether training has several processes. If so, call `seed_model` before every step."""

    def seed_model(self) -> None: ...

    def share_gradient_noise(self, parameters: Iterable[Any], /) -> Any:
        """Seed all ranks identically in `backward()`, until the returned handle is removed."""


@runtime_checkable
class EpochSampler(Protocol):
    def set_epoch(self, epoch: int, /) -> None:
        """Select the order of `epoch`, in a sampler or an IterableDataset."""


@runtime_checkable
class SupportsSkipBatches(Protocol):
    def skip_batches(self, batch_count: int, /) -> None:
        """Advance a batch sampler as if an iteration had stopped after `batch_count` batches."""


@runtime_checkable
class SupportsCheckDataset(Protocol):
    def check_dataset(self, dataset: Any, /) -> None:
        """Raise ValueError if the sampler's indices would select the wrong items of `dataset`."""


@runtime_checkable
class RankedSampler(Protocol):
    """A sampler that yields one rank's shard, like torch's DistributedSampler."""

    num_replicas: int
    rank: int


@runtime_checkable
class SupportsForRank(Protocol):
    """A ranked sampler that supports a mid-epoch resume with another world size."""

    def for_rank(self, num_replicas: int, rank: int, /) -> Self:
        """Return the sampler for `rank` of `num_replicas`, at the same epoch."""


@runtime_checkable
class FusedConverter(Protocol):
    def load_and_convert(self, load: Callable[[Any], Any], data: Any, /) -> Any:
        """Return `converter([load(data)])`, reading directly into the padded batch."""
