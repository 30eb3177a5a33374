"""Prefetching, for a corpus that does not fit in the page cache.

Sequential reads would block on the disk once per utterance. Instead, a batch's bytes are all
requested at once, and the next batch's are requested before the training step, which overlaps them.
"""

import contextlib
import math
import resource
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from chainer_compat.core.batch_memory import next_batch_getter
from chainer_compat.corpus.columns import Batch, parse_declared_shape
from chainer_compat.formats.errors import READ_ERRORS
from chainer_compat.formats.lazy_arrays import LazyArray
from chainer_compat.formats.reader import BatchReader

# A prefetch costs microseconds, so prefetching stops this many batches after the last disk access.
BATCHES_AFTER_DISK_USE = 16
_DEFAULT_ENTRY_BYTES = 1 << 16
_ENTRY_ERRORS = (*READ_ERRORS, AttributeError)


class ReadAhead:
    """Asks the kernel to prefetch a batch's bytes. It never changes the values that are read."""

    def __init__(self) -> None:
        self._batches_left = 1
        self._prefetched_ids: list[str] = []
        self._bytes_per_value: dict[str, float] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return ReadAhead, ()

    @contextlib.contextmanager
    def prefetch_around(
        self, batch: Batch, sides: Sequence[str], reader: BatchReader
    ) -> Iterator[None]:
        """Prefetch the `sides` of `batch` before the block, and of the next batch after it."""
        if sys.platform != "linux":
            yield
            reader.release_files()
            return
        disk_events = _count_disk_events()
        is_enabled = self._batches_left > 0
        if is_enabled and self._prefetched_ids != [uttid for uttid, _ in batch]:
            self._prefetch_batch(batch, sides, reader)
        yield
        reader.release_files()
        if is_enabled and (next_batch := next_batch_getter.get()()):
            self._prefetch_batch(next_batch, sides, reader)
            self._prefetched_ids = [uttid for uttid, _ in next_batch]
            reader.release_files(keep_all_open=True)
        has_used_disk = _count_disk_events() != disk_events
        self._batches_left = BATCHES_AFTER_DISK_USE if has_used_disk else self._batches_left - 1

    def _prefetch_batch(self, batch: Batch, sides: Sequence[str], reader: BatchReader) -> None:
        for _, entry in batch:
            try:
                for side in sides:
                    for item in entry[side]:
                        if "tokenid" not in item:
                            size = self._estimate_size(item, reader)
                            reader.prefetch(item["feat"], item.get("filetype", "mat"), size)
            except _ENTRY_ERRORS:
                continue  # The error is reported when the entry is read.

    def _estimate_size(self, item: dict[str, Any], reader: BatchReader) -> int:
        """Estimate an ark entry's bytes from its shape and the first entry with the same name."""
        feat, name, filetype = item["feat"], item["name"], item.get("filetype", "mat")
        value_count = math.prod(parse_declared_shape(item) or [0])
        if not value_count or filetype not in ("mat", "vec", "scp"):
            return _DEFAULT_ENTRY_BYTES
        if name not in self._bytes_per_value:
            first = reader.copy_without_commands().locate(feat, filetype)
            size = first.size_on_disk if isinstance(first, LazyArray) else first.nbytes
            self._bytes_per_value[name] = size / value_count
        return int(value_count * self._bytes_per_value[name])


def _count_disk_events() -> int:
    """Return a counter that increases when this thread reads a disk or blocks on a file server."""
    usage = resource.getrusage(resource.RUSAGE_THREAD)
    return usage.ru_inblock + usage.ru_nvcsw
