"""neural_sp's table of utterances, and its rules for splitting the rows into batches."""

from typing import Any, NamedTuple

import numpy as np

from chainer_compat.batching.boundaries import cut_runs
from chainer_compat.samplers.validation import check_sized, make_value_error, to_length_array

# The column that each batch_size_type sums.
SUMMED_COLUMNS = {"frame": "xlen", "token": "ylen"}
# Larger sizes, such as sys.maxsize, are equivalent and would overflow int64.
_NO_LIMIT = 2**62


class LabelBatches(NamedTuple):
    """Global batches: batch `k` is `labels[bounds[k]:bounds[k + 1]]`."""

    labels: np.ndarray
    bounds: np.ndarray


class UtteranceFrame:
    """Wraps a pandas DataFrame, or a mapping of columns with the row indices as labels."""

    def __init__(self, df: Any) -> None:
        if not hasattr(df, "keys"):
            raise make_value_error("dataset", "a table, or an object with one as `df`", df)
        self._df = df
        if hasattr(df, "index"):
            self.labels = np.asarray(df.index)
        else:
            first = next(iter(df.keys()), None)
            count = 0 if first is None else check_sized(f"column {first!r}", df[first])
            self.labels = np.arange(count)

    def __len__(self) -> int:
        return len(self.labels)

    def get_column(self, name: str) -> np.ndarray:
        if not len(self):
            return np.zeros(0, np.int64)
        if name not in self._df:
            raise ValueError(f"dataset has no column {name!r}, which these options need")
        values = to_length_array(f"column {name!r}", self._df[name])
        if len(values) != len(self):
            raise ValueError(f"column {name!r} has {len(values)} rows and the table {len(self)}")
        return values

    def make_sized_buckets(
        self, rows: np.ndarray, batch_size: int, size_type: str, dynamic: bool, replicas: int
    ) -> LabelBatches:
        """Split the row indices in `rows` into batches with rows for each of the `replicas`."""
        size = min(batch_size * replicas, _NO_LIMIT)
        if size_type in SUMMED_COLUMNS:
            name = SUMMED_COLUMNS[size_type]
            lengths = self.get_column(name)
            if lengths.max(initial=0) > size:
                raise ValueError(
                    f"batch_size allows {size} {size_type}s in a batch, but row "
                    f"{self.labels[lengths.argmax()]} alone has {name} {lengths.max()}"
                )
            sizes = _count_rows_within(lengths[rows], size)
        elif dynamic:
            xlen, ylen = self.get_column("xlen")[rows], self.get_column("ylen")[rows]
            halved = (xlen <= 1600) | ((ylen > 80) & (ylen <= 100))
            sizes = np.select([xlen <= 800, halved], [size, size // 2], size // 8)
        else:
            sizes = np.full(len(rows), size)
        return LabelBatches(self.labels[rows], _cut_for_replicas(sizes, replicas))

    def make_longform_buckets(self, max_frames: float) -> LabelBatches:
        """Group rows up to and including the row at which their frames exceed `max_frames`."""
        sizes = _count_rows_within(self.get_column("xlen"), max_frames) + 1
        return LabelBatches(self.labels, cut_runs(sizes))

    def make_discourse_buckets(self, batch_size: int, replicas: int) -> LabelBatches:
        """Group conversations with equally many turns, and make a batch for each turn."""
        turn_counts = self.get_column("n_utt_in_session")
        previous_counts = self.get_column("n_prev_utt")
        if not len(self):
            return LabelBatches(self.labels, np.zeros(1, np.int64))
        first_rows = np.flatnonzero(previous_counts == 0)
        first_rows = first_rows[np.argsort(turn_counts[first_rows], kind="stable")]
        _check_conversations(self.labels, turn_counts, previous_counts, first_rows)
        labels, sizes = [], []
        for group in np.split(first_rows, np.flatnonzero(np.diff(turn_counts[first_rows])) + 1):
            turns = np.arange(int(turn_counts[group[0]]))[:, None]
            bounds = _cut_for_replicas(np.full(len(group), batch_size * replicas), replicas)
            chunks = np.split(self.labels[group], bounds[1:-1])
            labels += [(chunk + turns).ravel() for chunk in chunks]
            sizes.append(np.diff(bounds).repeat(len(turns)))
        return LabelBatches(np.concatenate(labels), np.concatenate([[0], *sizes]).cumsum())


def _count_rows_within(lengths: np.ndarray, budget: float) -> np.ndarray:
    """Return, for each row, how many consecutive `lengths` from it sum to at most `budget`."""
    totals = np.cumsum(lengths)
    return np.searchsorted(totals, totals - lengths + budget, "right") - np.arange(len(lengths))


def _cut_for_replicas(sizes: np.ndarray, replicas: int) -> np.ndarray:
    """Split by `sizes` rounded to multiples of `replicas`, merging an undersized last batch."""
    bounds = cut_runs(np.maximum(sizes // replicas, 1) * replicas)
    if len(bounds) > 2 and bounds[-1] - bounds[-2] < replicas:
        return np.delete(bounds, -2)
    return bounds


def _check_conversations(
    labels: np.ndarray, turn_counts: np.ndarray, previous_counts: np.ndarray, first_rows: np.ndarray
) -> None:
    """Check that consecutive labels from each of `first_rows` cover every row once, in order."""
    rows = np.argsort(labels)
    if labels.dtype.kind != "i" or not np.diff(labels[rows]).all():
        raise ValueError("discourse_aware needs a table whose labels are distinct integers")
    is_first = np.zeros(len(labels), bool)
    is_first[first_rows] = True
    is_first[rows[0]] = True
    starts = np.flatnonzero(is_first[rows])
    sizes = np.diff(starts, append=len(rows))
    turn = np.arange(len(rows)) - starts.repeat(sizes)
    # Utterances with the same start time have an n_prev_utt below their turn.
    is_invalid = (previous_counts[rows] > turn) | (turn_counts[rows] != sizes.repeat(sizes))
    is_invalid |= labels[rows] != labels[rows[starts]].repeat(sizes) + turn
    if is_invalid.any():
        row = rows[is_invalid.argmax()]
        raise ValueError(
            "discourse_aware needs every conversation complete, with consecutive labels in time "
            f"order, but that of row {labels[row]} (n_prev_utt {previous_counts[row]}, "
            f"n_utt_in_session {turn_counts[row]}) is not"
        )
