"""A compact index for a file with many keys."""

from array import array
from bisect import bisect_right
from collections.abc import Hashable, Iterable

import numpy as np


class KeyIndex:
    """Maps each key, stored only as a 64-bit hash, to a few integers. The last duplicate wins.

    A dict would take ten times the memory, and reference counting would copy it into every worker.
    """

    def __init__(self, entries: Iterable[tuple[str, tuple[int, ...]]]) -> None:
        hashes, values = array("q"), array("q")
        for key, row in entries:
            hashes.append(hash(key))
            values.extend(row)
        order = np.argsort(hashes, kind="stable")
        self._hashes = np.asarray(hashes)[order].data
        self._rows = np.reshape(values, (len(hashes), -1 if hashes else 0))[order]

    def get(self, key: Hashable) -> list[int] | None:
        index = bisect_right(self._hashes, hash(key)) - 1
        if index < 0 or self._hashes[index] != hash(key):
            return None
        return self._rows[index].tolist()
