from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from chainer_compat.batching.boundaries import Caps, cut_padded, cut_runs


@pytest.mark.parametrize(
    ("sizes", "bounds"),
    [
        ([], [0]),
        ([2, 9, 3, 1, 1, 4], [0, 2, 5, 6]),
        ([0, -3, 1], [0, 1, 2, 3]),
        ([2.9, 1, np.inf, 1], [0, 2, 4]),
    ],
)
def test_cut_runs_takes_batch_size_from_first_row(sizes, bounds):
    assert cut_runs(sizes).tolist() == bounds


@given(
    st.lists(st.tuples(st.integers(0, 20), st.integers(0, 20)), max_size=40),
    st.builds(Caps, *[st.integers(1, 90) | st.just(np.inf)] * 3),
    st.integers(1, 4),
)
def test_cut_padded_fills_batches_up_to_caps(rows, caps, min_size):
    sources, targets = np.array(rows, int).reshape(-1, 2).T

    def is_within_caps(start, end):
        source, target = ((end - start) * side[start:end].max() for side in (sources, targets))
        return source <= caps.source and target <= caps.target and source + target <= caps.both

    bounds = cut_padded(sources, targets, caps, min_size).tolist()
    assert (bounds[0], bounds[-1]) == (0, len(rows))
    for start, end in pairwise(bounds):
        assert is_within_caps(start, end) or end - start <= min_size
        assert end == len(rows) or (end - start >= min_size and not is_within_caps(start, end + 1))
