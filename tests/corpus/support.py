"""ESPnet's original reader and converters, and helpers that build small batches."""

import ast
import copy
import functools
import importlib.metadata
import types
from pathlib import Path

import numpy as np
import torch
from espnet.nets.pytorch_backend.nets_utils import pad_list

from chainer_compat import LoadInputsAndTargets
from tests.corpora import make_text_item, write_items
from tests.originals import load_espnet_module


def make_espnet_reader(**options):
    return load_espnet_module("utils.io_utils").LoadInputsAndTargets(**options)


def load_converters(path):
    """Execute only the converter classes of the trainer at `path`; the rest needs Chainer."""
    tree = ast.parse(Path(path).read_bytes())
    tree.body = [node for node in tree.body if "Converter" in getattr(node, "name", "")]
    module = types.ModuleType(Path(path).stem)
    vars(module).update(np=np, torch=torch, copy=copy, pad_list=pad_list)
    if module.__name__ == "st":
        asr = Path(path).parents[2] / "asr/pytorch_backend/asr.py"
        module.ASRCustomConverter = load_converters(asr).CustomConverter
    exec(compile(tree, path, "exec"), vars(module))
    return module


@functools.cache
def load_espnet_converters(task):
    file = f"espnet/{task.removesuffix('_mix')}/pytorch_backend/{task}.py"
    return load_converters(importlib.metadata.distribution("espnet").locate_file(file))


def make_espnet_converter(*arguments):
    return load_espnet_converters("asr").CustomConverter(*arguments)


def make_batch(directory, inputs=1, outputs=1, mode="asr"):
    """Write six utterances with tied lengths. Outputs are texts unless `mode` is "vc"."""
    rng = np.random.default_rng(0)
    batch = [(f"utt{n}", {"input": [], "output": []}) for n in range(6)]
    for side, prefix, count in (("input", "input", inputs), ("output", "target", outputs)):
        for name in (f"{prefix}{n + 1}" for n in range(count)):
            lengths = {key: int(rng.integers(2, 6)) for key, _ in batch}
            if side == "output" and mode != "vc":
                items = {key: make_text_item(rng, length, name) for key, length in lengths.items()}
            else:
                arrays = {key: rng.random((n, 3), np.float32) for key, n in lengths.items()}
                items = write_items(directory / name, "plain ark", arrays, name)
            for key, entry in batch:
                entry[side].append(items[key])
    return batch


def make_task_batch(directory, inputs, outputs, mode="asr", use_speaker_embedding=False, **_):
    """Write a batch that `LoadInputsAndTargets` can read with the same keyword arguments."""
    batch = make_batch(directory, inputs, outputs, mode)
    if use_speaker_embedding:
        vectors = {key: make_matrix(1, 4, seed)[0] for seed, (key, _) in enumerate(batch)}
        items = write_items(directory / "xvectors", "plain ark", vectors, "input2")
        for key, entry in batch:
            entry["input"].append(items[key])
    return batch


def make_utterance(feat, filetype="mat", uttid="utt-a", tokens="1 2 3"):
    return uttid, {
        "input": [{"name": "input1", "feat": str(feat), "filetype": filetype}],
        "output": [{"name": "target1", "tokenid": tokens}],
    }


def read_feature(feat, filetype="mat", load=None):
    (xs, _) = (load or LoadInputsAndTargets())([make_utterance(feat, filetype)])
    return xs[0]


def make_matrix(rows=20, columns=5, seed=0):
    return np.random.default_rng(seed).standard_normal((rows, columns), np.float32)


def assert_same(actual, expected):
    """Compare nested results: their structure, dtypes and every value."""
    assert type(actual) is type(expected)
    if isinstance(actual, torch.Tensor):
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    elif isinstance(actual, np.ndarray):
        np.testing.assert_array_equal(actual, expected, strict=True)
    elif isinstance(actual, dict):
        assert_same(list(actual.items()), list(expected.items()))
    elif isinstance(actual, list | tuple):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    else:
        assert actual == expected
