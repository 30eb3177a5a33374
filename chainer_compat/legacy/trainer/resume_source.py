"""Finding the snapshot that a recipe will resume from, before it has made its Trainer."""

import contextlib
import functools
from pathlib import Path

from chainer_compat.legacy.options import AUTO_RESUME
from chainer_compat.legacy.trainer.run_settings import iter_namespaces
from chainer_compat.training.auto_resume import latest_snapshot
from chainer_compat.training.snapshot.reader import Snapshot
from chainer_compat.training.snapshot.schema import WEIGHT_PREFIXES


def find_resume_snapshot() -> Snapshot | None:
    """Return the trainer state that `--resume` names, or the latest under `--auto-resume`."""
    for namespace in iter_namespaces():
        resume, directory = (getattr(namespace, name, None) for name in ("resume", "outdir"))
        if resume and isinstance(resume, str | Path):
            return _read_state(Path(resume))
        if isinstance(directory, str | Path) and AUTO_RESUME.get():
            latest = Path(directory, latest_snapshot.LATEST_FILENAME)
            return _read_state(*Path(directory).glob("snapshot*"), latest)
    return None


@functools.lru_cache(maxsize=1)
def _read_state(*paths: Path) -> Snapshot | None:
    with contextlib.suppress(OSError, ValueError):  # The resume itself reports an unreadable file.
        if snapshot := latest_snapshot.read_latest_snapshot([p for p in paths if p.is_file()]):
            # The cache must not keep the weights in memory.
            keys = [key for key in snapshot.state if not key.startswith(WEIGHT_PREFIXES)]
            return Snapshot({key: snapshot.state[key] for key in keys}, snapshot.path)
    return None
