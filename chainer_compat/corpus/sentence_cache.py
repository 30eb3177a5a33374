"""The HDF5 file of `lm_train.py --dump-hdf5-path`, read and written one chunk at a time."""

import os
import tempfile
from itertools import pairwise

import h5py
import numpy as np

from chainer_compat.corpus.sentences import CHUNK_SENTENCES, Sentences

# The sentences, the number of their tokens, and the number of their unknown tokens.
CountedSentences = tuple[Sentences, int, int]


def read_cache(path: str) -> CountedSentences:
    """Return the contents of the cache at `path`."""
    with h5py.File(path, "r") as file:
        data = file["data"]
        chunks = (data[i : i + CHUNK_SENTENCES] for i in range(0, len(data), CHUNK_SENTENCES))
        sentences = Sentences(
            (np.concatenate(arrays), np.fromiter(map(len, arrays), np.int64)) for arrays in chunks
        )
        return sentences, file["n_tokens"][()], file["n_oovs"][()]


def write_cache(path: str, contents: CountedSentences) -> None:
    """Write `contents` to `path` in ESPnet's format, atomically."""
    sentences, token_count, unknown_count = contents
    dtype, start = h5py.vlen_dtype(np.int32), 0
    with tempfile.TemporaryDirectory(prefix=".partial.", dir=os.path.dirname(path)) as directory:
        with h5py.File(partial_path := os.path.join(directory, "cache"), "w") as file:
            data = file.create_dataset("data", (len(sentences),), dtype)
            for ids, boundaries in sentences.iter_chunks():
                arrays = np.fromiter((ids[a:b] for a, b in pairwise(boundaries)), object)
                # Item assignment would take sentences of equal length for a matrix.
                data.write_direct(arrays, dest_sel=np.s_[start : (start := start + len(arrays))])
            file["n_tokens"], file["n_oovs"] = token_count, unknown_count
        os.replace(partial_path, path)
