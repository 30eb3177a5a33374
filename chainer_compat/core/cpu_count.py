"""The CPU capacity of this process, under both its affinity mask and its cgroup quotas."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def count_usable_cpus(root: Path = Path("/")) -> float:
    """Return how many CPUs this process can keep busy. `root` contains `proc` and `sys`."""
    has_affinity = hasattr(os, "sched_getaffinity")
    count = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    return min([count, *filter(None, map(_read_quota, _iter_cgroup_directories(root)))])


def _iter_cgroup_directories(root: Path) -> Iterator[Path]:
    """Yield this process's cgroups and their ancestors, since the quota of each one applies."""
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text(errors="replace").splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):  # Version 2, or version 1.
                relative = PurePosixPath(path.lstrip("/"))
                for directory in (relative, *relative.parents):
                    yield root / "sys/fs/cgroup" / controllers / directory


def _read_quota(directory: Path) -> float | None:
    """Return the quota of the cgroup `directory` in CPUs, or None if it is unlimited."""
    for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):  # Version 2 writes "max" for no limit.
            quota, period = map(int, " ".join((directory / n).read_text() for n in names).split())
            return quota / period if quota > 0 else None
    return None
