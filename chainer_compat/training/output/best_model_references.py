"""References from a snapshot to a best model that an earlier snapshot of its run already holds.

A reference has the digest of the weights, the best model's symlink target and the earlier
snapshot's path. Any file with that digest resolves it, usually the best model's own file.
"""

import contextlib
import hashlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from chainer_compat.training.output.best_models import Release, Weights, save_atomically
from chainer_compat.training.snapshot.file_formats import read_mapped_contents
from chainer_compat.training.snapshot.reader import Snapshot

REFERENCES_KEY = "best_model_references"


class BestModelIndex:
    """Records which of one run's snapshots holds each of the current best models."""

    def __init__(self) -> None:
        # Digest -> the snapshot's path, and its file ID when it was written.
        self._sources: dict[str, tuple[Path, object]] = {}

    def save_snapshot(self, contents: dict[str, Any], path: Path, release: Release) -> None:
        """Save `contents` at `path`, with references for the best models that are stored already.

        A best model that shares the tensors of `contents["model"]` costs no space, and stays.
        """
        embedded, references, sources = {}, {}, {}
        for name, file in contents["best_models"].items():
            digest = _compute_digest(file["weights"], release)
            source, file_id = self._sources.get(digest, (path, None))
            is_shared = all(contents["model"].get(k) is v for k, v in file["weights"].items())
            if is_shared or source == path or file_id != _get_file_id(source):
                embedded[name], sources[digest] = file, path
            else:
                references[name] = {"digest": digest, "link": file["link"], "source": str(source)}
                sources.setdefault(digest, source)
        extra = {REFERENCES_KEY: references} if references else {}
        save_atomically({**contents, "best_models": embedded, **extra}, path, release)
        self._sources = {d: (source, _get_file_id(source)) for d, source in sources.items() if d}


def read_best_models(snapshot: Snapshot, directory: Path) -> tuple[dict[str, Any] | None, Release]:
    """Return the best models of `snapshot` as `collect_best_models` does, or None if it has none.

    References are looked up in `directory`, beside `snapshot`, and where it was written. One that
    cannot be resolved is omitted.
    """
    if (embedded := snapshot.contents.get("best_models")) is None:
        return None, snapshot.release
    files, releases = dict(embedded), [snapshot.release]
    for name, reference in snapshot.contents.get(REFERENCES_KEY, {}).items():
        source = Path(reference["source"])
        directories = [directory, (snapshot.path or source).parent, source.parent]
        for weights, release in _iter_candidates(directories, name, source.name):
            if _compute_digest(weights, release) == reference["digest"]:
                files[name] = {"weights": weights, "link": reference["link"]}
                releases.append(release)
                break

    def release_all() -> None:
        for release in releases:
            release()

    return files, release_all


def _iter_candidates(
    directories: list[Path], name: str, source_name: str
) -> Iterator[tuple[Weights, Release]]:
    """Yield the weights in the best model `name` and the snapshot `source_name`, and in backups."""
    directories = list(dict.fromkeys(directory.resolve() for directory in directories))
    backups = [backup for directory in directories for backup in directory.glob("replaced.*")]
    for directory in (*directories, *backups):
        for path in filter(os.path.isfile, (directory / name, directory / source_name)):
            with contextlib.suppress(ValueError):  # A corrupt file.
                contents, release = read_mapped_contents(path)
                files = contents.get("best_models", {}).values()
                for weights in [file["weights"] for file in files] or [contents]:
                    yield weights, release


def _compute_digest(weights: Mapping[str, Any], release: Release) -> str:
    """Return a digest of the names and values of `weights`, or "" unless all are dense tensors."""
    digest = hashlib.sha256()
    for name, tensor in weights.items():
        if not torch.is_tensor(tensor) or tensor.layout != torch.strided or tensor.is_quantized:
            return ""
        digest.update(repr((name, tensor.dtype, tuple(tensor.shape))).encode())
        digest.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        release()
    return digest.hexdigest()


def _get_file_id(path: Path) -> object:
    with contextlib.suppress(OSError):
        status = path.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns
    return None
