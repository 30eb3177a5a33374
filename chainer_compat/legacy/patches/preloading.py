"""Reading a trainer's large data.json in other processes while the trainer imports torch."""

import os
import sys
from itertools import pairwise
from types import ModuleType
from typing import Any

# A smaller file is read in less time than the processes need for their imports.
MIN_FILE_BYTES = 1 << 23


def start_preloading(configargparse: ModuleType) -> None:
    """Start to read --train-json. ESPnet's trainers import `configargparse` before torch."""
    words = [part for argument in sys.argv[1:] for part in argument.split("=", 1)]
    path = dict(pairwise(words)).get("--train-json", "")
    if not (os.path.isfile(path) and os.path.getsize(path) >= MIN_FILE_BYTES and _can_fork()):
        return
    from chainer_compat.core.background_read import start_read
    from chainer_compat.legacy.options import KEEP

    start_read("token pairs", path, _read_token_pairs)
    if "startup" not in KEEP.get():
        start_read("index", path, _read_index)


def _can_fork() -> bool:
    """Return whether a forked process is safe, and would have a CPU of its own."""
    import multiprocessing
    import threading

    from chainer_compat.core.cpu_count import count_usable_cpus

    return (
        sys.platform == "linux"
        and count_usable_cpus() >= 2
        and threading.active_count() == 1
        and "torch" not in sys.modules
        and multiprocessing.parent_process() is None
    )


def _read_token_pairs(file: Any) -> Any:
    from chainer_compat.legacy.dictionary.token_lists import scan_token_pairs

    return scan_token_pairs(file)


def _read_index(file: Any) -> Any:
    from chainer_compat.corpus.manifest.scan import scan_manifest

    return scan_manifest(file, with_hashes=True)
