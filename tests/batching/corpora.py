"""Small corpora, and reference implementations of a batch's padded size."""

import json
import math
import random

import numpy as np
from hypothesis import strategies as st

from chainer_compat.corpus.manifest import load_manifest


def make_entry(frames, tokens=1, width=1, vocabulary=1, **fields):
    return {
        "input": [{"shape": [frames, width]}],
        "output": [{"shape": [tokens, vocabulary]}],
        **fields,
    }


def make_corpus(lengths, **options):
    return {f"u{i}": make_entry(length, **options) for i, length in enumerate(lengths)}


def list_ids(batches):
    return [[uttid for uttid, _ in batch] for batch in batches]


def write_manifest(data, directory):
    path = directory / "data.json"
    path.unlink(missing_ok=True)
    path.write_text(json.dumps({"utts": data}))
    return load_manifest(path)


def call_seeded(function, *args, **kwargs):
    """Seed the global generators; return `function`'s result and each generator's next draw."""
    random.seed(3)
    np.random.seed(4)
    return function(*args, **kwargs), random.random(), np.random.random()


def compute_padded_size(batch, side, axis=0, measure=math.prod):
    return len(batch) * max(measure(info[side][axis]["shape"]) for _, info in batch)


def compute_padded_frames(batch, side, axis=0):
    return compute_padded_size(batch, side, axis, measure=lambda shape: shape[0])


@st.composite
def draw_corpus(draw, min_size=1):
    """Draw entries with two inputs and two outputs, in categories of at least `min_size`."""
    lengths = st.tuples(*[st.integers(0, draw(st.sampled_from([4, 30])))] * 4)
    rows = [
        (category, row)
        for category in draw(st.sampled_from([[None], [None], ["a", None, 7]]))
        for row in draw(st.lists(lengths, min_size=min_size, max_size=25))
    ]
    return {
        f"u{i}": {
            "input": [{"shape": [a, 3]}, {"shape": [b, 4]}],
            "output": [{"shape": [c, 2]}, {"shape": [d, 5]}],
            **({} if category is None else {"category": category}),
        }
        for i, (category, (a, b, c, d)) in enumerate(draw(st.permutations(rows)))
    }
