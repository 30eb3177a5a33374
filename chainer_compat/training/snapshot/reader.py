"""Reading a snapshot of any file format."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import msgspec
import numpy as np

from chainer_compat.training.snapshot import file_formats
from chainer_compat.training.snapshot.schema import (
    FORMAT_VERSION,
    FORMAT_VERSION_KEY,
    METADATA_KEY,
    TORCH_STATE_KEY,
    SnapshotMetadata,
)


def load_snapshot(path: file_formats.FilePath) -> dict[str, Any]:
    """Read a snapshot that this package, ESPnet or Chainer wrote.

    Args:
        path: A torch, NPZ or HDF5 file.

    Returns:
        For NPZ and HDF5, the trainer's state: a dict from keys such as "updater/iteration" to NumPy
        arrays. For torch, the saved dict, which has that state under "trainer". In any format, a
        torch model's state is under "model" and "optimizer", with its tensors on the CPU.

    Raises:
        ValueError: The file is corrupt, holds objects other than data, or has a newer format
            version.

    Example:
        weights = load_snapshot("results/snapshot.ep.3")["model"]
    """
    contents = file_formats.read_contents(path)
    check_format_versions(_get_trainer_state(contents), path)
    contents.update(_pop_torch_state(contents, path))
    return contents


def _pop_torch_state(arrays: dict[str, Any], source: object) -> dict[str, Any]:
    if TORCH_STATE_KEY not in arrays:
        return {}
    return file_formats.decode_torch(arrays.pop(TORCH_STATE_KEY), source)


def _get_trainer_state(contents: Mapping[str, Any]) -> Mapping[str, Any]:
    state = contents.get("trainer")
    return state if isinstance(state, Mapping) else contents


def check_format_versions(state: Mapping[str, Any], source: object) -> None:
    """Raise a ValueError that names `source` if `state` or a loader in it is of a later release."""
    for key, value in state.items():
        if key == FORMAT_VERSION_KEY:
            max_version = FORMAT_VERSION
        elif str(key).startswith("updater/iterator:") and key.endswith("/format_version"):
            from chainer_compat.loader.state import serialization

            max_version = serialization.FORMAT_VERSION
        else:
            continue
        if np.asarray(value).tolist() not in range(1, max_version + 1):
            raise ValueError(
                f"{source} has format version {value}, and this release of chainer-compat reads "
                f"up to version {max_version}; upgrade chainer-compat"
            )


@dataclass(frozen=True)
class Snapshot:
    """The contents of a snapshot file.

    Attributes:
        state: The flat dict that `Trainer.serialize` wrote.
        path: The file, or None if the recipe has read it itself.
        contents: The dict of a torch snapshot, in any format. Its tensors may be memory-mapped.
        release: Frees the resident pages of mapped tensors, which stay readable.
        root, is_strict, ignore_names: The `path`, `strict` and `ignore_names` of `load_npz`.
        requires_weights: False if the recipe loads the torch state itself.
    """

    state: Mapping[str, Any]
    path: Path | None = None
    contents: Mapping[str, Any] = field(default_factory=dict)
    release: Callable[[], None] = lambda: None
    root: str = ""
    is_strict: bool = True
    ignore_names: tuple[Any, ...] = ()
    requires_weights: bool = True

    @classmethod
    def from_arrays(cls, arrays: dict[str, Any], path: Path | None, **options: Any) -> Self:
        """Move the torch state of `arrays` into `contents`. `options` are the other attributes."""
        contents = _pop_torch_state(arrays, path or "the snapshot")
        return cls(arrays, path, contents and {**contents, "trainer": arrays}, **options)

    @classmethod
    def read(cls, path: file_formats.FilePath) -> Self:
        """Verify the complete file at `path`, and memory-map its tensors if possible."""
        contents, release = file_formats.read_mapped_contents(path)
        state = _get_trainer_state(contents)
        check_format_versions(state, path)
        if file_formats.detect_format(path) != "torch":
            return cls.from_arrays(contents, Path(path))
        return cls(state, Path(path), contents, release)

    def __str__(self) -> str:
        return str(self.path or "the snapshot")

    @cached_property
    def metadata(self) -> SnapshotMetadata:
        return msgspec.convert(json.loads(self.get(METADATA_KEY, "{}")), SnapshotMetadata)

    @cached_property
    def history(self) -> dict[str, list[float]]:
        """The values that each `PlotReport` has collected, by reported key."""
        plots = [key for key in self.state if key.startswith("extensions/") and "/_plot_" in key]
        return {
            name: [value for _, value in points]
            for key in plots
            for name, points in json.loads(self.get(key)).items()
            if points
        }

    def get(self, key: str, default: Any = None) -> Any:
        """Return the scalar `state[key]` as a Python value, or `default` if it is absent."""
        return np.asarray(self.state[key]).item() if key in self.state else default

    def get_group(self, name: str) -> dict[str, Any]:
        """Return the items of `state` below `name`, with that prefix removed from their keys."""
        prefix = f"{name}/"
        return {k.removeprefix(prefix): v for k, v in self.state.items() if k.startswith(prefix)}

    def make_deserializer(self, *ignore_filters: Callable[[str], bool]) -> Any:
        """Return an `NpzDeserializer` over `state` that skips the keys matching a filter."""
        from chainer.serializers import NpzDeserializer

        state = {self.root + key: value for key, value in self.state.items()}
        ignore_names = [*self.ignore_names, *ignore_filters]
        return NpzDeserializer(state, self.root, self.is_strict, ignore_names)
