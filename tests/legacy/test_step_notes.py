"""An exception in a step names the step's batch, and any other exception names none."""

import json
import logging
import re
import subprocess
import sys
import traceback

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from chainer_compat import ChainerDataLoader, LoadInputsAndTargets, TransformDataset
from chainer_compat.core.batch_notes import describe_batch
from chainer_compat.core.last_batch import BatchReference, get_last_batch
from tests.legacy import recipes

QUIET = "--epochs 1 --num-save-attention 0"


def make_batches(prefix, batch_count=4):
    def make_entry(length):
        return {"input": [{"name": "input1", "shape": [length, 2]}], "output": []}

    return [[(f"{prefix}{i}_{n}", make_entry(n)) for n in (3, 5)] for i in range(batch_count)]


def list_ids(batch):
    return [uttid for uttid, _ in batch]


def list_named_ids(text):
    return re.findall(r"^ +(\w+): (?:input|target)1 \[", text, re.MULTILINE)


def list_noted_ids(error):
    return list_named_ids("\n".join(getattr(error, "__notes__", [])))


class ForkDataset:
    def __init__(self, batches, transform):
        self.batches, self.function = batches, transform

    def __len__(self):
        return len(self.batches)

    def __getitem__(self, index):
        return self.function(self.batches[index])


def make_iterator(kind, batches, repeat=True, transform=list_ids):
    """Return an iterator of batches of one item, the `transform` of a list of utterances."""
    import chainer

    name, _, worker_count = kind.partition(" ")
    dataset = TransformDataset(batches, transform)
    if name.endswith("Iterator"):
        options = {"n_processes": 1} if name == "MultiprocessIterator" else {}
        return getattr(chainer.iterators, name)(dataset, 1, repeat, shuffle=repeat, **options)
    options = {"num_workers": int(worker_count), "collate_fn": list, "shuffle": repeat}
    if name == "ChainerDataLoader":
        return ChainerDataLoader(dataset=dataset, **options)

    class TorchIterator(chainer.dataset.Iterator):
        epoch = epoch_detail = 0

        def __init__(self):
            self.items = iter(
                torch.utils.data.DataLoader(ForkDataset(batches, transform), **options)
            )

        def __next__(self):
            return next(self.items)

        def finalize(self):
            self.items = None  # Collected as part of a cycle, each worker would take 5 seconds.

    return TorchIterator()


def make_trainer(iterator, step, directory, accumulation_count=1):
    import chainer

    class Updater(chainer.training.StandardUpdater):
        forward_count = 0

        def update(self):
            step(self.get_iterator("main"))
            self.forward_count = (self.forward_count + 1) % accumulation_count
            self.iteration += not self.forward_count

    optimizer = chainer.optimizers.SGD().setup(chainer.Link())
    return chainer.training.Trainer(Updater(iterator, optimizer), (3, "iteration"), directory)


def add_evaluator(trainer, iterator, evaluate):
    import chainer

    evaluator = chainer.training.extensions.Evaluator(iterator, chainer.Link())
    evaluator.evaluate = lambda: evaluate(iterator)
    trainer.extend(evaluator, trigger=(1, "iteration"))


KINDS = [
    *(f"{name} {count}" for name in ("ChainerDataLoader", "DataLoader") for count in (0, 2)),
    *(f"{name}Iterator" for name in ("Serial", "Multithread", "Multiprocess")),
]


@pytest.mark.parametrize("kind", KINDS)
def test_training_error_names_delivered_batch(enabled, tmp_path, kind):
    delivered = []

    def step(iterator):
        delivered.extend(iterator.next())
        if len(delivered) == 3:
            raise MemoryError

    with pytest.raises(MemoryError) as info:
        make_trainer(make_iterator(kind, make_batches("train")), step, tmp_path).run()
    short_id, long_id = delivered[-1]
    assert info.value.__notes__ == [
        "The training step failed on a batch of 2 utterances:\n"
        f"  {long_id}: input1 [5, 2]\n  {short_id}: input1 [3, 2]"
    ]


@pytest.mark.parametrize("fails_in_loop", [True, False])
@pytest.mark.parametrize("kind", ["ChainerDataLoader 0", "DataLoader 0", "SerialIterator"])
def test_validation_error_names_batch_only_in_loop(enabled, tmp_path, kind, fails_in_loop):
    def evaluate(iterator):
        for (ids,) in iterator:
            if fails_in_loop and "valid1_3" in ids:
                break
        raise MemoryError

    trainer = make_trainer(make_iterator(kind, make_batches("train")), next, tmp_path)
    add_evaluator(trainer, make_iterator(kind, make_batches("valid"), repeat=False), evaluate)
    with pytest.raises(MemoryError) as info:
        trainer.run()
    assert list_noted_ids(info.value) == (["valid1_5", "valid1_3"] if fails_in_loop else [])


@pytest.mark.parametrize("location", ["extension", "update before next", "evaluator before next"])
def test_error_without_current_batch_has_no_note(enabled, tmp_path, location):
    def raise_error(_):
        raise MemoryError

    def step(iterator):
        if location == "update before next" and trainer.updater.iteration:
            raise MemoryError
        next(iterator)

    iterator = make_iterator("ChainerDataLoader 0", make_batches("train"))
    trainer = make_trainer(iterator, step, tmp_path)
    if location == "extension":
        trainer.extend(raise_error)
    elif location == "evaluator before next":
        add_evaluator(trainer, iterator, raise_error)
    with pytest.raises(MemoryError) as info:
        trainer.run()
    assert not hasattr(info.value, "__notes__")


def fail_on_second_batch(batch):
    if batch[0][0] == "train1_3":
        raise ArithmeticError
    return list_ids(batch)


@pytest.mark.parametrize("kind", KINDS)
def test_loading_error_names_batch_once(enabled, tmp_path, kind):
    iterator = make_iterator(kind, make_batches("train"), False, fail_on_second_batch)
    with pytest.raises(ArithmeticError) as info:
        make_trainer(iterator, next, tmp_path).run()
    traceback.clear_frames(info.tb)  # They reference torch's iterator.
    # torch copies a worker's notes into the message.
    assert list_named_ids(str(info.value)) + list_noted_ids(info.value) == ["train1_5", "train1_3"]


def test_error_names_batch_of_loader_without_dataset(enabled, corpora, tmp_path):
    batch = list(json.loads((corpora / "asr_train.json").read_text())["utts"].items())[:3]

    def step(_):
        LoadInputsAndTargets()(batch)
        raise MemoryError

    with pytest.raises(MemoryError) as info:
        make_trainer(make_iterator("SerialIterator", [[]]), step, tmp_path).run()
    assert sorted(list_noted_ids(info.value)) == list_ids(batch)


@pytest.mark.parametrize("kind", ["ChainerDataLoader 0", "DataLoader 0", "SerialIterator"])
def test_error_names_substitute_of_empty_batch(enabled, corpora, tmp_path, kind):
    utterances = list(json.loads((corpora / "asr_train.json").read_text())["utts"].items())
    utterances[1][1]["output"][0]["tokenid"] = ""
    delivered = []

    def step(iterator):
        delivered.extend(ids for _, ids in iterator.next())
        if len(delivered) == 2:
            raise MemoryError

    def load_batch(batch):
        return LoadInputsAndTargets()(batch, return_uttid=True)

    iterator = make_iterator(kind, [utterances[:1], utterances[1:2]], False, load_batch)
    with pytest.raises(MemoryError) as info:
        make_trainer(iterator, step, tmp_path).run()
    assert list_noted_ids(info.value) == delivered[-1] == ["train0"]


def test_skipped_update_names_exactly_its_accumulated_batches(enabled, tmp_path, caplog):
    delivered = []

    def step(iterator):
        delivered.extend(iterator.next())
        if len(delivered) == 6:
            logging.warning("grad norm is nan. Do not update model.")

    iterator = make_iterator("ChainerDataLoader 0", make_batches("train", 9))
    make_trainer(iterator, step, tmp_path, accumulation_count=3).run()
    assert list_named_ids(caplog.text) == [uttid for ids in delivered[3:6] for uttid in ids[::-1]]


@given(size=st.integers(1, 7), batch_size=st.integers(1, 7), repeat=st.booleans())
def test_chainer_iterator_records_items_across_epochs(enabled, size, batch_size, repeat):
    import chainer

    iterator = chainer.iterators.SerialIterator(range(size), min(batch_size, size), repeat)
    for _, batch in zip(range(9), iterator, strict=False):
        assert get_last_batch().list_indices() == batch


def test_large_batch_is_shortened_to_longest_and_shortest():
    lengths = np.random.default_rng(0).permutation(1000).tolist()
    batch = [(f"u{n}", {"input": [{"name": "input1", "shape": f"{n},2"}]}) for n in lengths]
    text = describe_batch(BatchReference(lambda: [batch], 0), max_row_count=6)
    assert list_named_ids(text) == ["u999", "u998", "u997", "u996", "u1", "u0"]
    assert text.startswith("a batch of 1,000 utterances:") and "... 994 more ..." in text


def run_until_failure(espnet, program, arguments, directory):
    directory.mkdir(exist_ok=True)
    espnet.start(program, arguments, directory)
    assert espnet.wait() == 1
    return (directory / "output").read_text()


def write_manifest(corpora, directory, name, features=None):
    """Copy a manifest with `features` as the third input, or else an invalid source text."""
    entries = json.loads((corpora / f"{name}.json").read_text())["utts"]
    entry = list(entries.values())[2]
    if features is None:
        entry["output"][1]["tokenid"] = "2 999"
    else:
        np.save(path := directory / "features.npy", features.astype(np.float32))
        entry["input"][0].update(feat=str(path), filetype="npy", shape=features.shape)
    (directory / "data.json").write_text(json.dumps({"utts": entries}))
    return directory / "data.json"


@pytest.mark.parametrize(
    ("split", "subject", "options"),
    [("train", "training", "--n-iter-processes 1"), ("valid", "validation", "")],
)
def test_asr_train_names_utterance_too_short_for_conv2d(
    espnet, corpora, tmp_path, split, subject, options
):
    path = write_manifest(corpora, tmp_path, f"asr_{split}", np.ones((5, 10)))
    options += f" {QUIET} --batch-size 1 --{split}-json {path}"
    command = recipes.build_command_line("asr_transformer", corpora, tmp_path, options)
    output = run_until_failure(espnet, *command, tmp_path)
    assert f"{subject} step failed on a batch of 1 utterance:\n  {split}2: input1 [5, 10]" in output


def test_asr_train_names_batches_of_update_with_nan(espnet, corpora, tmp_path):
    path = write_manifest(corpora, tmp_path, "asr_train", np.full((30, 10), np.nan))
    options = f"{QUIET} --batch-size 5 --accum-grad 2 --train-json {path}"
    output = espnet.train("asr_transformer", tmp_path, options)
    assert output.count("grad norm is nan") == output.count("The skipped update") == 1
    assert "train2" in (ids := list_named_ids(output)) and len(set(ids)) == len(ids) == 10


LM_SOURCE = """
from espnet.nets.pytorch_backend.lm.default import DefaultRNNLM

class LM(DefaultRNNLM):
    def forward(self, x, t):
        if x.shape[1] > 20:
            raise MemoryError
        return super().forward(x, t)
"""


def test_lm_train_names_lines_and_lengths(espnet, corpora, tmp_path):
    (corpora / "failing_lm.py").write_text(LM_SOURCE)
    (tmp_path / "text").write_text("a\n" * 6 + "b " * 30 + "\na b\n")
    options = f"--train-label {tmp_path}/text --batchsize 2 --model-module failing_lm:LM"
    command = recipes.build_command_line("lm", corpora, tmp_path, options)
    output = run_until_failure(espnet, *command, tmp_path)
    assert output.endswith("a batch of 2 sentences:\n  line 7: 30 tokens\n  line 8: 2 tokens\n")


@pytest.mark.parametrize(
    ("trainer", "program", "flag", "features"),
    [
        ("asr_transformer", "asr_recog", "--recog-json", np.ones((5, 10))),
        ("mt", "mt_trans", "--trans-json", None),
    ],
)
def test_decoder_names_utterance_only_in_loop(
    espnet, corpora, tmp_path, trainer, program, flag, features
):
    espnet.train(trainer, tmp_path, QUIET)
    name = f"{program.partition('_')[0]}_valid"

    def decode(manifest_path):
        arguments = f"--backend pytorch --batchsize 0 --maxlenratio 0.1 {flag} {manifest_path}"
        arguments += f" --model {tmp_path}/snapshot.ep.1 --result-label {tmp_path}/missing/result"
        return run_until_failure(espnet, program, arguments.split(), tmp_path)

    assert list_named_ids(decode(write_manifest(corpora, tmp_path, name, features))) == ["valid2"]
    output = decode(corpora / f"{name}.json")
    assert "missing/result" in output and "failed on" not in output


FORK_SCRIPT = """
import json, sys, espnet

def decode(entries):
    for names in zip(*[iter(entries)] * 2):
        if "valid2" in names:
            open(sys.argv[2])

decode(json.load(open(sys.argv[1]))["utts"])
"""


def test_uncaught_error_in_fork_loop_names_batch_and_relocate(corpora, tmp_path):
    (tmp_path / "decode.py").write_text(FORK_SCRIPT)
    arguments = [tmp_path / "decode.py", corpora / "asr_valid.json", tmp_path / "moved.ark"]
    command = [*recipes.RUN_COMMAND, sys.executable, *arguments]
    output = subprocess.run(command, capture_output=True, text=True).stderr
    assert sorted(list_named_ids(output)) == ["valid2", "valid3"]
    assert "chainer-compat relocate" in output
