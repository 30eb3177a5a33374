"""The language model trainers on a flat token array, against ESPnet's own data path."""

import contextlib
import copy
import importlib
import random
import re
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import chainer_compat
from chainer_compat.corpus.sentences import Sentences
from chainer_compat.training.state.dataset_identity import identify_datasets
from tests.corpus.test_sentences import create_sentences
from tests.legacy.isolation import run_in_fork, run_isolated  # noqa: F401
from tests.legacy.recipes import EspnetServer, build_command_line, read_log, read_results
from tests.legacy.test_forks import make_fork
from tests.upstream_versions import get_upstream_tree, list_upstream_versions

# ruff: noqa: F811

TEXT = "a b c\n\nb  x a\r\nf\nc d e f a b c\na\u3000b\ne e\nd <unk>\nb a"
OPTIONS = (
    "--train-label {out}/../text --test-label {data}/valid.txt --batchsize 3 --maxlen 4 --epoch 2 "
    "--report-interval-iters 1 --verbose 1"
)


def observe_iterator(cls, dataset, options):
    from chainer.dataset import concat_examples

    random.seed(0)
    iterator = copy.copy(cls(dataset, sos=8, eos=9, **options))
    observed = [[(b.dtype, b.tolist()) for b in iterator.batch_indices], random.random()]
    for step, batch in zip(range(30), iterator, strict=False):
        observed += [(m.dtype, m.tolist()) for m in concat_examples(batch, -1, (0, -1))]
        observed += [iterator.epoch, iterator.is_new_epoch, iterator.previous_epoch_detail]
        if step == 5:
            iterator.start_shuffle()
    return observed


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    lists=st.lists(st.lists(st.integers(1, 300), max_size=7), min_size=1, max_size=30),
    options=st.fixed_dictionaries(
        {
            "batch_size": st.integers(1, 6),
            "max_length": st.integers(0, 5),
            "repeat": st.booleans(),
            "shuffle": st.booleans(),
        }
    ),
)
def test_flat_iterator_equals_espnet_iterator(enabled, lists, options):
    from espnet.lm.lm_utils import ParallelSentenceIterator

    from chainer_compat.legacy.parts.language_model import create_iterator_class

    flat_class = create_iterator_class(ParallelSentenceIterator)
    assert observe_iterator(flat_class, create_sentences(lists), options) == observe_iterator(
        ParallelSentenceIterator, [np.array(ids, np.int32) for ids in lists], options
    )


@pytest.mark.parametrize("sentence_count", [1, 40, 45_000])
def test_dataset_identity_equals_that_of_list(sentence_count):
    rng = np.random.default_rng(0)
    lengths = rng.integers(400 if sentence_count == 40 else 5, size=sentence_count)
    ids = rng.integers(5000, size=lengths.sum(), dtype=np.int32)
    flat, arrays = (
        identify_datasets({"main": type("Iterator", (), {"dataset": dataset})})
        for dataset in (Sentences([(ids, lengths)]), np.split(ids, lengths.cumsum()[:-1]))
    )
    assert flat and flat == arrays


@pytest.fixture(scope="module")
def list_espnet(corpora):
    with contextlib.closing(EspnetServer(corpora, flags=["--keep", "language_model"])) as server:
        yield server


def find_counts(output):
    return re.findall(r"INFO: (#.*|oov rate.*|test perplexity.*)", output)


@pytest.mark.parametrize("options", ["--sortagrad 1 --accum-grad 2", "--backend chainer"])
def test_trainer_has_espnet_results(espnet, list_espnet, tmp_path, options):
    (tmp_path / "text").write_bytes(TEXT.encode())
    results = []
    for server, directory in ((espnet, tmp_path / "flat"), (list_espnet, tmp_path / "list")):
        counts = find_counts(server.train("lm", directory, f"{OPTIONS} {options}"))
        results.append((counts, read_log(directory)))
    assert results[0] == results[1] and "#tokens in the training data = 22" in counts


def test_snapshot_and_cache_work_in_both_directions(espnet, list_espnet, tmp_path):
    (tmp_path / "text").write_bytes(TEXT.encode())
    results = []
    for index, (first, second) in enumerate([(espnet, list_espnet), (list_espnet, espnet)]):
        options = f"{OPTIONS} --dump-hdf5-path {tmp_path}/cache{index}"
        counts = find_counts(first.train("lm", whole := tmp_path / f"whole{index}", options))
        options += f" --resume {whole}/snapshot.ep.1"
        output = second.train("lm", resumed := tmp_path / f"resumed{index}", options)
        assert find_counts(output) == counts and f"cache{index}/text.h5" in output
        results += [read_results(directory)["snapshot.ep.2"] for directory in (whole, resumed)]
    assert all(weights == results[0] for weights in results)


def test_stale_cache_is_rejected(espnet, tmp_path):
    (tmp_path / "text").write_text("a b\nc\n")
    options = f"{OPTIONS} --epoch 1 --dump-hdf5-path {tmp_path}"
    espnet.train("lm", tmp_path / "first", options)
    (tmp_path / "text").write_text("a b\nd\n")
    espnet.start_training("lm", tmp_path / "second", options)
    assert espnet.wait() == 1
    assert "was made from another text" in (tmp_path / "second/output").read_text()


def get_first_batches(tree, corpora, directory, cases=(("pytorch", ""),), keep=None):
    """Return `get_first_batch` for each backend and customization, each in its own process."""
    sys.path[:0] = [str(tree)] if tree else []
    chainer_compat.enable(keep=keep)
    importlib.import_module("espnet.lm.pytorch_backend.lm")
    return [run_in_fork(get_first_batch, corpora, directory, *case) for case in cases]


def get_first_batch(corpora, directory, backend, customization):
    """Run `lm_train` up to its first step; return the type of its dataset, and its first batch."""
    import chainer

    def raise_batch(trainer):
        iterator = trainer.updater.get_iterator("main")
        inputs, _ = chainer.dataset.concat_examples(iterator.next(), padding=(0, -1))
        raise SystemExit(type(iterator.dataset).__name__, inputs.tolist())

    chainer.training.Trainer.run = raise_batch
    script = sys.modules["recipe"] = type(sys)("recipe")
    script.lm = importlib.import_module(f"espnet.lm.{backend}_backend.lm")
    script.lm_utils = sys.modules["espnet.lm.lm_utils"]
    exec(customization, vars(script))
    _, arguments = build_command_line("lm", corpora, directory, f"--backend {backend}")
    with pytest.raises(SystemExit) as raised:
        importlib.import_module("espnet.bin.lm_train").main(arguments)
    return raised.value.args


@pytest.fixture(scope="module")
def espnet_batch(run_isolated, corpora, tmp_path_factory):
    directory = tmp_path_factory.mktemp("espnet_batch")
    arguments = None, corpora, directory, [("pytorch", "")], ["all"]
    ((dataset_type, batch),) = run_isolated(get_first_batches, *arguments)
    assert dataset_type == "list"
    return batch


@pytest.mark.parametrize("version", list_upstream_versions("language_model"))
def test_upstream_trainer_uses_flat_array(run_isolated, corpora, tmp_path, espnet_batch, version):
    if version in ("7e47a58a0", "cc49971bc"):
        pytest.skip("ESPnet's own trainer fails at this commit")
    # The wheel of 0.6.2 lacks `espnet.optimizer`. Its trainers are those of 0.9.6.
    tree = get_upstream_tree("0.9.6" if version == "0.6.2" else version)
    cases = [("pytorch", ""), ("chainer", "")]
    results = run_isolated(get_first_batches, tree, corpora, tmp_path, cases)
    assert results == [("Sentences", espnet_batch)] * 2


WRAP = """
def wrap(owner, name):
    original = getattr(owner, name)
    setattr(owner, name, lambda *args, **kwargs: original(*args, **kwargs))
"""


def test_monkeypatched_data_path_gets_lists(run_isolated, corpora, tmp_path, espnet_batch):
    patches = [
        "wrap(lm, 'load_dataset')",
        "wrap(lm, 'concat_examples')",
        "wrap(lm.BPTTUpdater, 'update_core')",
        "wrap(lm.convert, 'concat_examples')",
        "wrap(lm_utils, 'read_tokens')",
        "wrap(lm_utils.ParallelSentenceIterator, '__next__')",
        "lm_utils.open = open",
    ]
    cases = [("pytorch", WRAP + patch) for patch in patches]
    results = run_isolated(get_first_batches, None, corpora, tmp_path, cases)
    assert results == [("list", espnet_batch)] * len(patches)


@pytest.mark.parametrize(
    ("file", "old", "new", "dataset_type"),
    [
        ("lm_utils.py", "in ln.split()]", "in ln.strip().split()]", "list"),
        ("lm_utils.py", "self.sos = sos", "self.sos = int(sos)", "list"),
        (
            "pytorch_backend/lm.py",
            "    use_sortagrad =",
            "    train += []\n    use_sortagrad =",
            "list",
        ),
        ("pytorch_backend/lm.py", '"perplexity"] = np.exp', '"perplexity"] = np.exp2', "Sentences"),
    ],
)
def test_fork_gets_lists_only_if_it_edits_data_path(
    run_isolated, corpora, tmp_path, espnet_batch, file, old, new, dataset_type
):
    fork = make_fork(tmp_path, (f"lm/{file}", old, new))
    assert run_isolated(get_first_batches, fork, corpora, tmp_path) == [
        (dataset_type, espnet_batch)
    ]
