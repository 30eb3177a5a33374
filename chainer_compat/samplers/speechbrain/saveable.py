"""SpeechBrain's DataLoader that can be saved in the middle of an epoch."""

from collections.abc import Iterator, Mapping
from os import PathLike
from pathlib import Path
from typing import Any, Self

import msgspec
from msgspec.structs import replace
from torch.utils.data import DataLoader

from chainer_compat.loader import restore
from chainer_compat.loader.cursor import Cursor
from chainer_compat.loader.loop_iterator import LoopIterator
from chainer_compat.loader.sampling.index_source import IndexSource
from chainer_compat.loader.state import migration, serialization
from chainer_compat.loader.state.schema import EpochPosition, SavedLoaderState
from chainer_compat.samplers.speechbrain.interop import create_instance, find_speechbrain_attribute


class SaveableDataLoader(DataLoader[Any]):
    """A DataLoader whose first iteration after `load_state_dict` resumes at the saved position.

    No skipped batch is read, and augmentation repeats exactly. As in SpeechBrain, the caller sets
    the sampler's epoch. `seed` is as in `ChainerDataLoader`; the other arguments are DataLoader's.

    Example:
        >>> loader, resumed = SaveableDataLoader(range(3)), SaveableDataLoader(range(3))
        >>> first = next(iter(loader))
        >>> resumed.load_state_dict(loader.state_dict())
        >>> [int(batch) for batch in resumed]
        [1, 2]
    """

    # Not in `__dict__`, which the cursor shares: a cycle would keep workers alive after `del`.
    __slots__ = ("_cursor", "_was_iterated")

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        if register := find_speechbrain_attribute("utils.checkpoints", "register_checkpoint_hooks"):
            register(SaveableDataLoader)
        return create_instance(cls, "dataio.dataloader", "SaveableDataLoader")

    def __init__(self, *args: Any, seed: int | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        settings = object.__new__(DataLoader)
        settings.__dict__ = self.__dict__
        self._cursor = Cursor(IndexSource(settings, sets_epoch=False), seed)
        self._was_iterated = False

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        # The cursor reads other attributes on use, but stores an IterableDataset's worker count.
        if name == "num_workers" and hasattr(self, "_cursor") and self._cursor.source.is_iterable:
            self._cursor.switch_source(IndexSource(self._cursor.source.settings, sets_epoch=False))

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        self._was_iterated = True
        return LoopIterator(self._cursor)

    def state_dict(self) -> dict[str, Any]:
        """Return the position of the latest iteration, as integers and bytes."""
        return serialization.to_dict(self._cursor.get_saved_state())

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next iteration yield the batches that remained in `state_dict`."""
        self._cursor = restore.restore_cursor(self._cursor, self._parse_state(state_dict))

    def _parse_state(self, state: Mapping[str, Any]) -> SavedLoaderState:
        saved = serialization.from_dict({k: v for k, v in state.items() if k != "in_pass"})
        if not isinstance(saved, SavedLoaderState):
            position = EpochPosition(epoch=saved.epoch, current_position=saved.current_position)
            position = replace(position, epoch_size=len(self) * self._cursor.source.sharding.shards)
            position = self._cursor.apply_settings(position)
            saved = replace(self._cursor.get_saved_state(), training=position)
        elif "in_pass" not in state:
            return saved
        return migration.convert_epochs_to_loops(saved, in_pass=bool(state.get("in_pass")))

    def _speechbrain_save(self, path: str | PathLike[str]) -> None:
        Path(path).write_bytes(msgspec.msgpack.encode(self.state_dict()))

    def _speechbrain_load(
        self, path: str | PathLike[str], end_of_epoch: bool, device: object = None
    ) -> None:
        # SpeechBrain reloads its best checkpoint before testing, which is not a resume.
        if self._was_iterated:
            return
        try:
            saved = self._parse_state(self._read_checkpoint(Path(path).read_bytes()))
            saved = replace(saved, loop=None) if end_of_epoch else saved
            self._cursor = restore.restore_cursor(self._cursor, saved)
        except (ValueError, msgspec.DecodeError) as error:
            raise ValueError(f"{path} holds no state of a SaveableDataLoader: {error}") from None

    def _read_checkpoint(self, saved: bytes) -> dict[str, Any]:
        # SpeechBrain's loader saves only the number of batches yielded in the epoch.
        text = b"0" if saved.strip() == b"None" else saved.strip()
        if text.isdigit():
            return {"epoch": 0, "current_position": int(text)}
        return msgspec.msgpack.decode(saved, type=dict[str, Any])

    # The attributes by which SpeechBrain's `register_checkpoint_hooks` finds the hooks.
    _speechbrain_save._speechbrain_saver = True  # type: ignore[attr-defined]
    _speechbrain_load._speechbrain_loader = True  # type: ignore[attr-defined]
