"""Chainer's iterator protocol, and ESPnet's additions to it, over a `Cursor`."""

import copy
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any, Self, cast

import torch
from torch.utils.data import DataLoader
from torch.utils.hooks import RemovableHandle

from chainer_compat.core.distributed import get_process_count
from chainer_compat.core.protocols import Serializer
from chainer_compat.loader.cursor import Cursor
from chainer_compat.loader.loop_iterator import LoopIterator
from chainer_compat.loader.model_seeding import ModelSeeder
from chainer_compat.loader.restore import plan_restore, restore_cursor
from chainer_compat.loader.sampling.index_source import IndexSource
from chainer_compat.loader.state import serialization
from chainer_compat.loader.state.schema import EpochPosition
from chainer_compat.loader.workers.prefetcher import Prefetcher

_TORCH_ARGUMENTS = inspect.signature(DataLoader).parameters.keys()
_SAMPLING_ATTRIBUTES = ("batch_sampler", "batch_size", "dataset", "drop_last", "sampler")
# The attributes that torch fixes at construction, and `generator`, from which the seed was drawn.
_IMMUTABLE_ATTRIBUTES = (*_SAMPLING_ATTRIBUTES, "persistent_workers", "generator")
_WORKER_ARGUMENTS = ("multiprocessing_context", "persistent_workers", "prefetch_factor")


def _record_kwargs[Init: Callable[..., None]](init: Init) -> Init:
    """Set ESPnet's `kwargs` to the arguments passed, which `__init__` sees mixed with defaults."""

    @functools.wraps(init)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> None:
        passed = inspect.signature(init).bind(self, *args, **kwargs).arguments
        self.kwargs = {name: passed[name] for name in _TORCH_ARGUMENTS if name in passed}
        init(self, *args, **kwargs)

    return cast(Init, wrapper)


class ChainerDataLoader(DataLoader[Any]):
    """A DataLoader that Chainer's Trainer can drive, and that resumes exactly.

    `next()` continues across epochs; `for batch in loader` is one epoch, independent of `next()`.
    All arguments except the last three are those of `torch.utils.data.DataLoader`.

    Args:
        seed: Determines every epoch's order and every batch's augmentation. By default it is
            drawn from `generator`, or else from torch's global generator.
        distributed: Shard each epoch's batches across the ranks of the default process group.
        pad: With `distributed`, repeat a few batches so that all ranks have equal step counts.

    Example:
        >>> loader = ChainerDataLoader(range(10), batch_size=4)
        >>> loader.next().tolist(), loader.current_position
        ([0, 1, 2, 3], 1)
        >>> resumed = ChainerDataLoader(range(10), batch_size=4)
        >>> resumed.load_state_dict(loader.state_dict())
        >>> resumed.next().tolist()
        [4, 5, 6, 7]
    """

    kwargs: dict[str, Any]
    _applied_kwargs: dict[str, Any]
    _loader: DataLoader[Any]
    _prefetches_without_workers = False
    _cached_detail: tuple[EpochPosition | None, float] = (None, 0.0)

    @_record_kwargs
    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        seed: int | None = None,
        distributed: bool = False,
        pad: bool = True,
    ) -> None:
        if isinstance(dataset, Sized) and len(dataset) == 0:
            raise ValueError("the dataset is empty")
        self._sharding_options = {"distributed": distributed, "pad": pad}
        self._always_shuffles = bool(shuffle)
        self._is_loader_assigned = self._was_reset = False
        self._assigned_length: int | None = None
        self._model_seeder = ModelSeeder()
        self._cursor = Cursor(self._adopt_loader(DataLoader(**self.kwargs), bool(shuffle)), seed)
        if self._cursor.source.get_declared_length() == 0:
            raise ValueError("there are no batches: the sampler is empty, or drop_last drops all")
        self._cursor.set_shuffling(self._always_shuffles)
        if self._prefetches_without_workers and not num_workers:
            self._cursor.pool.prefetcher = Prefetcher.create(dataset)

    def _adopt_loader(self, loader: DataLoader[Any], ignore_sampler: bool) -> IndexSource:
        source = IndexSource(loader, ignore_sampler=ignore_sampler, **self._sharding_options)
        self._mirror_settings(loader, dict(self.kwargs))
        return source

    def _mirror_settings(self, loader: DataLoader[Any], applied_kwargs: dict[str, Any]) -> None:
        """Copy the attributes of `loader`, from which accelerate and Lightning build their own."""
        # Lightning records each object's arguments under `__pl_*` names, and replays its
        # assignments on the new loader. So skip those names, and bypass `__setattr__`.
        attributes = {name: value for name, value in vars(loader).items() if name[:2] != "__"}
        vars(self).update(attributes, _loader=loader, _applied_kwargs=applied_kwargs)
        vars(self)["_DataLoader__initialized"] = False

    def __setattr__(self, name: str, value: Any) -> None:
        """Apply a DataLoader attribute from the next batch onward, or raise if it is immutable."""
        if not self._is_setting(name, value):
            super().__setattr__(name, value)
            return
        if name in _IMMUTABLE_ATTRIBUTES:
            raise ValueError(
                f"{name} attribute should not be set after {type(self).__name__} is initialized; "
                + ("pass `seed`" if name == "generator" else "assign a DataLoader to `loader`")
            )
        if name in ("num_workers", "prefetch_factor", "timeout") and (value or 0) < 0:
            raise ValueError(f"{name} must be non-negative, got {value}")
        settings = self._cursor.assign_setting(name, value).settings
        self.kwargs[name] = value
        self._mirror_settings(settings, self._applied_kwargs | {name: value})

    def _is_setting(self, name: str, value: Any) -> bool:
        """Return whether assigning `value` to `name` is meant to configure the DataLoader."""
        return name in _TORCH_ARGUMENTS and name != "shuffle" and "_cursor" in vars(self)

    @property
    def loader(self) -> DataLoader[Any]:
        """The plain DataLoader with the settings. An assigned one applies from the next epoch."""
        return self._loader

    @loader.setter
    def loader(self, loader: DataLoader[Any]) -> None:
        self._cursor.switch_source(self._adopt_loader(loader, ignore_sampler=False))
        self._is_loader_assigned, self._always_shuffles = True, False
        self._cursor.set_shuffling(False)  # The sampler of `loader` determines the order.

    @staticmethod
    def get_first_element(x: Sequence[Any]) -> Any:
        """Return `x[0]`: the `collate_fn` for a dataset whose items are complete batches."""
        return x[0]

    def next(self) -> Any:
        """Return the next batch, continuing into the next epoch when one ends."""
        if self._was_reset:
            self._was_reset = False
            self._cursor.restart_training()
        if self._assigned_length is not None and self.current_position == 0:
            assigned, self._assigned_length = self._assigned_length, None
            if assigned not in (len(self), self._cursor.source.get_declared_length()):
                raise ValueError(
                    f"`len` was set to {assigned}, but one epoch of the data has {len(self)} "
                    "batches; for another length, give the loader a sampler"
                )
        return self._cursor.advance()

    def __next__(self) -> Any:
        return self.next()

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        is_evaluation, self._was_reset = self._was_reset, False
        return LoopIterator(self._cursor, is_evaluation)

    def reset(self) -> None:
        """Return to the start of epoch 0, in a new order if the loader shuffles.

        If `next()` follows, training restarts. If a `for` loop follows, as in an Evaluator,
        the counters show that loop's progress, and afterwards the training position.
        """
        self._was_reset = True

    @property
    def _position(self) -> EpochPosition:
        """The position that the public counters report."""
        evaluation = self._cursor.evaluation
        if self._was_reset:
            return EpochPosition()
        if evaluation is None:
            return self._cursor.training.position
        position = evaluation.position
        return position if evaluation.remaining_steps else position.to_epoch_start(1)

    @property
    def epoch(self) -> int:
        """The number of epochs completed."""
        return self._position.epoch

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        self._set_counters(epoch, self.current_position)

    @property
    def current_position(self) -> int:
        """The number of batches that this process has consumed in the current epoch."""
        return self._position.current_position

    @current_position.setter
    def current_position(self, position: int) -> None:
        self._set_counters(self.epoch, position)

    def _set_counters(self, epoch: int, position: int) -> None:
        if (epoch, position) != (self.epoch, self.current_position):
            self.load_state_dict({"epoch": epoch, "current_position": position})

    @property
    def epoch_detail(self) -> float:
        """`epoch` plus the completed fraction of the current epoch."""
        # Cached, since ESPnet's triggers read this about 50 times in each step.
        position, cursor = self._position, self._cursor
        if position is self._cached_detail[0]:
            return self._cached_detail[1]
        steps = self.current_position
        detail = self.epoch + (steps / len(self) if steps else 0.0)
        if cursor.evaluation is None:  # Otherwise `len(self)` does not follow from `position`.
            vars(self)["_cached_detail"] = position, detail
        return detail

    @property
    def previous_epoch_detail(self) -> float | None:
        """`epoch_detail` before the latest batch; None before the first."""
        if self.current_position:
            return self.epoch + (self.current_position - 1) / len(self)
        if self.epoch == 0:
            return None
        steps = self._cursor.source.sharding.count_steps(self._position.epoch_size)
        steps = steps or len(self) or 1
        return self.epoch - 1 + (steps - 1) / steps

    @property
    def is_new_epoch(self) -> bool:
        """Whether the latest batch completed an epoch."""
        return self.epoch > 0 and self.current_position == 0

    def __len__(self) -> int:
        return self._cursor.count_steps()

    @property
    def len(self) -> int:
        """The number of batches that this process reads in the current epoch."""
        return self._cursor.count_steps()

    @len.setter
    def len(self, length: int) -> None:
        # ESPnet's loader needs this assignment when its data changes. Here it is only validated.
        self._assigned_length = length

    def start_shuffle(self) -> None:
        """Shuffle every epoch that has not begun. As in ESPnet, also apply edits to `kwargs`."""
        self._cursor.set_shuffling(True)
        self._update_loader()

    def keep_sorted(self) -> None:
        """Disable a `DistributedSampler`'s own shuffling until `start_shuffle()`."""
        self._cursor.keep_sorted()

    def _update_loader(self) -> None:
        """Rebuild `loader` from `kwargs` if they were edited or shuffling was toggled."""
        kwargs, applied = self.kwargs, self._applied_kwargs
        edited = {name for name in _TORCH_ARGUMENTS if kwargs.get(name) is not applied.get(name)}
        has_sampler = any(kwargs.get(name) is not None for name in ("sampler", "batch_sampler"))
        shuffles = self._cursor.state.shuffles and not has_sampler
        if not edited and (self._is_loader_assigned or shuffles == bool(kwargs.get("shuffle"))):
            return
        if not has_sampler:
            kwargs["shuffle"] = shuffles
        # After `num_workers = 0`, torch would reject the arguments that are only for workers.
        unused = () if kwargs.get("num_workers") else _WORKER_ARGUMENTS
        loader: Any = DataLoader(**{name: kwargs[name] for name in kwargs if name not in unused})
        previous: Any = self._loader
        keeps_batch_size = "batch_size" not in edited and not self._is_loader_assigned
        if keeps_batch_size and loader.batch_size and previous.batch_size:
            loader.batch_sampler.batch_size = previous.batch_sampler.batch_size
        self._is_loader_assigned = False
        self._cursor.switch_source(self._adopt_loader(loader, ignore_sampler=shuffles))

    @property
    def world_size(self) -> int:
        """The number of processes across which each epoch is sharded."""
        return self._cursor.source.sharding.world_size

    @property
    def is_distributed(self) -> bool:
        """Whether training has several processes, even if the data was sharded manually."""
        return max(self.world_size, get_process_count()) > 1

    def seed_model(self) -> None:
        """Reseed the global generators from this rank's training position.

        Call it before each distributed step, so that rank 0's saved state determines every rank's
        dropout. After `enable()`, Chainer's Trainer calls it automatically.
        """
        self._model_seeder.seed_step(self._cursor)

    def share_gradient_noise(self, parameters: Iterable[torch.Tensor]) -> RemovableHandle:
        """Make all ranks draw the same numbers from `backward()` until the next `seed_model()`.

        Call it once, with the model's `parameters`; `remove()` on the returned handle undoes it.
        After `enable()`, Chainer's Trainer calls it automatically.
        """
        return self._model_seeder.register_backward_hook(parameters)

    def state_dict(self) -> dict[str, Any]:
        """Return the positions of `next()` and an unfinished `for` loop, as integers and bytes."""
        cursor = self._cursor
        if self._was_reset:
            cursor = copy.copy(cursor)
            cursor.restart_training()
        return serialization.to_dict(cursor.get_saved_state())

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Resume from `state_dict`, which may be ESPnet's `epoch` and `current_position` alone."""
        self._cursor = restore_cursor(self._cursor, serialization.from_dict(state_dict))
        self._was_reset = False
        if self._always_shuffles:
            self._cursor.set_shuffling(True)
        self._update_loader()

    def check_state(self, state: Mapping[str, Any]) -> None:
        """Raise the ValueError that `load_state_dict(state)` would raise, without side effects."""
        plan_restore(self._cursor, serialization.from_dict(state))

    def serialize(self, serializer: Serializer) -> None:
        """Save or load the state through `serializer`, a Chainer serializer or deserializer."""
        state = self.state_dict()
        if (loaded_state := serialization.serialize_fields(serializer, state)) != state:
            self.load_state_dict(loaded_state)

    def finalize(self) -> None:
        """Stop the workers. They restart if another batch is requested."""
        self._cursor.pool.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.finalize()

    def __copy__(self) -> Self:
        clone = object.__new__(type(self))
        vars(clone).update(vars(self), _cursor=copy.copy(self._cursor), kwargs=dict(self.kwargs))
        return clone
