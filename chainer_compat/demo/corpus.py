"""A small learnable corpus, laid out like the output of an ESPnet recipe."""

import json
from pathlib import Path

import h5py
import numpy as np

from chainer_compat.formats.kaldi_writer import write_compressed

UTTERANCE_COUNT = 160
FEATURE_DIM = 20
VOCABULARY_SIZE = 8  # Token 0 is CTC's blank.


def write_corpus(directory: Path) -> Path:
    """Write data.json to `directory`, with half the features in an ark and half in HDF5."""
    rng = np.random.default_rng(0)
    token_means = rng.normal(size=(VOCABULARY_SIZE, FEATURE_DIM))
    ark_path, hdf5_path = (directory.resolve() / name for name in ("feats.ark", "feats.h5"))
    entries = {}
    with ark_path.open("wb") as ark, h5py.File(hdf5_path, "w") as hdf5:
        for index in range(UTTERANCE_COUNT):
            uttid = f"utt{index:03d}"
            tokens = rng.permutation(np.arange(1, VOCABULARY_SIZE))[
                : rng.integers(2, VOCABULARY_SIZE)
            ]
            frames = np.repeat(token_means[tokens], rng.integers(3, 8, len(tokens)), axis=0)
            frames = (frames + rng.normal(scale=0.5, size=frames.shape)).astype(np.float32)
            if index % 2:
                hdf5[uttid] = frames
                source = {"feat": f"{hdf5_path}:{uttid}", "filetype": "hdf5"}
            else:
                source = {"feat": f"{ark_path}:{write_compressed(ark, uttid, frames)}"}
            target = {
                "tokenid": " ".join(map(str, tokens)),
                "shape": [len(tokens), VOCABULARY_SIZE],
            }
            entries[uttid] = {
                "input": [{"name": "input1", "shape": frames.shape, **source}],
                "output": [{"name": "target1", **target}],
            }
    manifest = directory / "data.json"
    manifest.write_text(json.dumps({"utts": entries}, indent=2))
    return manifest
