"""The best-model files, which are embedded in each torch snapshot.

Recipes reload these files while training, and later epochs overwrite them. A run that resumes from
an earlier snapshot, or in another directory, therefore needs their earlier contents. The files are
memory-mapped, and a `Release` function frees the pages read, so only one tensor is resident.
"""

import os
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from chainer_compat.training.output.atomic_write import write_atomically
from chainer_compat.training.output.backups import FileBackups
from chainer_compat.training.snapshot.file_formats import read_mapped_contents

type Release = Callable[[], None]
type Weights = Mapping[str, Any]


def save_atomically(contents: object, path: Path, release: Release = lambda: None) -> None:
    """Save `contents` at `path` with `torch.save`, and call `release` after each chunk."""

    def write_file(temporary: Path) -> None:
        def write_chunk(data: memoryview) -> int:
            byte_count = file.write(data)
            release()
            return byte_count

        with temporary.open("wb") as file:  # Given a path, torch would not say why a write failed.
            sink: Any = SimpleNamespace(write=write_chunk, flush=file.flush)
            torch.save(contents, sink)

    write_atomically(path, write_file)


def collect_best_models(
    paths: Mapping[str, Path], model: Weights
) -> tuple[dict[str, Any], Release]:
    """Return the weights and the symlink target of each file in `paths`, and their `Release`."""
    files: dict[str, dict[str, Any]] = {}
    releases: list[Release] = []
    release = partial(_call_all, releases)
    for name, path in paths.items():
        weights, release_file = _read_weights(path)
        if weights is None:
            continue
        releases.append(release_file)
        # torch stores a shared tensor once, and the best model often equals the current `model`.
        for other in (model, *(file["weights"] for file in files.values())):
            if _are_equal(weights, other, release):
                weights.update(other)
                break
        files[name] = {"weights": weights, "link": os.readlink(path) if path.is_symlink() else None}
    return files, release


def restore_best_model(
    path: Path, saved: Mapping[str, Any], release: Release, backups: FileBackups
) -> None:
    """Restore the file at `path` from `saved`, an entry that `collect_best_models` returned."""
    link = saved["link"]
    # A snapshot must not be able to choose an arbitrary path to write.
    is_sibling_link = bool(link) and link == Path(link).name and link.startswith(f"{path.stem}.")
    target = path.with_name(link) if is_sibling_link else path
    weights, release_file = _read_weights(target)
    is_current = _are_equal(weights, saved["weights"], partial(_call_all, [release, release_file]))
    needs_link = target != path and not (path.is_symlink() and os.readlink(path) == link)
    if needs_link or not is_current:
        backups.back_up_file(path)
    # The target is written first, so that a kill leaves no dangling link.
    if not is_current:
        backups.back_up_file(target)
        save_atomically(saved["weights"], target, release)
    if needs_link:
        write_atomically(path, partial(os.symlink, link))


def _call_all(functions: Iterable[Release]) -> None:
    for function in functions:
        function()


def _read_weights(path: Path) -> tuple[dict[str, Any] | None, Release]:
    """Return the state dict at `path`, or None for any other file, such as a snapshot or an NPZ."""
    try:
        contents, release = read_mapped_contents(path)
    except (FileNotFoundError, ValueError):
        return None, lambda: None
    return contents if any(map(torch.is_tensor, contents.values())) else None, release


def _are_equal(first: Weights | None, second: Weights, release: Release) -> bool:
    if first is None or first.keys() != second.keys():
        return False
    for key, a in first.items():
        b = second[key]
        is_equal = torch.is_tensor(a) and torch.is_tensor(b) and a.dtype == b.dtype
        is_equal = is_equal and torch.equal(a, b.cpu())
        release()
        if not is_equal:
            return False
    return True
