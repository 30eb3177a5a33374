"""Chainer's and torch's loaders handle a batch whose texts are all empty."""

import json

import pytest
import torch

from chainer_compat import ChainerDataLoader, LoadInputsAndTargets, load_snapshot
from chainer_compat.core.utterances import EmptyBatch
from tests.training.recipe import chainer

pytestmark = pytest.mark.usefixtures("enabled")

LOADERS = {
    "serial": lambda data: chainer.iterators.SerialIterator(data, 1, False, False),
    "threads": lambda data: chainer.iterators.MultithreadIterator(data, 1, False, False),
    "processes": lambda data: chainer.iterators.MultiprocessIterator(data, 1, False, False, 1),
    "torch": lambda data: torch.utils.data.DataLoader(data, collate_fn=list),
    "torch workers": lambda data: torch.utils.data.DataLoader(data, collate_fn=list, num_workers=1),
}


def make_dataset(*texts):
    """Return a dataset in which each batch is one utterance, and reads as its only token."""
    load = LoadInputsAndTargets(load_input=False)
    batches = [
        [(f"utt{i}", {"output": [{"name": "target1", "tokenid": text}]})]
        for i, text in enumerate(texts)
    ]
    return chainer.datasets.TransformDataset(batches, lambda batch: int(load(batch)[0][0][0]))


@pytest.mark.parametrize("name", LOADERS)
def test_next_batch_replaces_empty_batch(name, caplog):
    data = make_dataset("1", "", "", "4", "")
    loader = LOADERS[name](data)
    assert [token for (token,) in loader] == [1, 4, 4, 4, 1]
    assert loader.dataset is data
    if name not in ("processes", "torch workers"):  # A worker has a log of its own.
        assert "batch 0 replaces batch 4: every utterance" in caplog.text
        assert "empty target: utt4" in caplog.text


@pytest.mark.parametrize("name", ["serial", "torch"])
def test_loader_raises_if_all_batches_are_empty(name):
    with pytest.raises(EmptyBatch, match="utt0"):
        list(LOADERS[name](make_dataset("", "")))


def test_chainer_data_loader_skips_empty_batch():
    loader = ChainerDataLoader(dataset=make_dataset("1", "", "3"), batch_size=1, collate_fn=list)
    assert list(loader) == [[1], [3]]


def test_chainer_backend_trains_past_empty_batch(espnet, corpora, tmp_path):
    data = json.loads((corpora / "asr_train.json").read_text())
    longest = sorted(data["utts"].values(), key=lambda entry: -entry["input"][0]["shape"][0])
    for entry in longest[:8]:
        entry["output"][0].update(tokenid="", shape=[0, entry["output"][0]["shape"][1]])
    (tmp_path / "data.json").write_text(json.dumps(data))
    options = "--backend chainer --num-save-attention 0 --epochs 1"
    options += " --train-json {out}/data.json --valid-json {out}/data.json"
    assert "replaces batch" in espnet.train("asr_rnn", tmp_path, options)
    assert load_snapshot(tmp_path / "snapshot.ep.1")["updater/iteration"] == 5
