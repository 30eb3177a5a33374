"""The trainers on a manifest, against `json.load`."""

import importlib
import shutil
import sys

import pytest

import chainer_compat
from chainer_compat.core.dataset_digest import unwrap_transforms
from chainer_compat.training.state.dataset_identity import get_dataset, identify_datasets
from tests.legacy.isolation import run_in_fork, run_isolated  # noqa: F401
from tests.legacy.recipes import build_command_line
from tests.legacy.test_forks import make_fork
from tests.legacy.test_language_model import WRAP
from tests.upstream_versions import get_upstream_tree

# ruff: noqa: F811

TRAINERS = [
    ("asr_rnn", ""),
    ("asr_rnn", "--backend chainer --sortagrad 1"),
    ("asr_rnn", "--batch-size 0 --batch-bins 1500 --minibatches 3"),
    ("asr_mix", ""),
    ("mt", ""),
    ("st", ""),
    ("tts", "--batch-sort-key shuffle"),
    ("vc", ""),
]


def describe_trainers(tree, corpora, directory, cases, keep=None):
    """Return `describe_trainer` for each of `cases`, each in its own process."""
    sys.path[:0] = [str(tree)] if tree else []
    chainer_compat.enable(keep=keep)
    importlib.import_module("espnet.asr.pytorch_backend.asr")
    return [run_in_fork(describe_trainer, corpora, directory, *case) for case in cases]


def describe_trainer(corpora, directory, trainer, options, customization=""):
    """Run `trainer` up to its first step; return the type of its batches, and their contents."""
    import chainer

    def raise_description(trainer):
        iterator = trainer.updater.get_iterator("main")
        (data := directory / "train.json").write_text("{}")  # As a resubmitted run.sh does.
        data.unlink()
        identities = identify_datasets({"main": iterator})
        batches = unwrap_transforms(get_dataset(iterator))
        raise SystemExit(type(batches).__name__, (identities, list(batches)))

    chainer.training.Trainer.run = raise_description
    script = sys.modules["recipe"] = type(sys)("recipe")
    script.asr = sys.modules["espnet.asr.pytorch_backend.asr"]
    exec(WRAP + customization, vars(script))
    program, arguments = build_command_line(trainer, corpora, directory / "out", options)
    shutil.rmtree(directory / "out", ignore_errors=True)
    index = arguments.index("--train-json") + 1
    arguments[index] = str(shutil.copy(arguments[index], directory / "train.json"))
    with pytest.raises(SystemExit) as raised:
        importlib.import_module(f"espnet.bin.{program}").main(arguments)
    return raised.value.args


@pytest.fixture(scope="module")
def expected_contents(run_isolated, corpora, tmp_path_factory):
    directory = tmp_path_factory.mktemp("json_load")
    results = run_isolated(describe_trainers, None, corpora, directory, TRAINERS, ["startup"])
    assert {type_name for type_name, _ in results} == {"list"}
    return [contents for _, contents in results]


def test_trainers_have_batches_and_identity_of_json_load(
    run_isolated, corpora, tmp_path, expected_contents
):
    results = run_isolated(describe_trainers, None, corpora, tmp_path, TRAINERS)
    assert results == [("BatchList", contents) for contents in expected_contents]


@pytest.mark.parametrize("version", ["0.6.0.post1", "0.9.6"])
def test_old_trainers_use_manifest(run_isolated, corpora, tmp_path, expected_contents, version):
    tree = get_upstream_tree(version)
    results = run_isolated(describe_trainers, tree, corpora, tmp_path, TRAINERS[:2])
    assert results == [("BatchList", contents) for contents in expected_contents[:2]]


def test_monkeypatched_data_path_gets_dicts(run_isolated, corpora, tmp_path, expected_contents):
    patches = [
        "wrap(asr, 'make_batchset')",
        "wrap(asr.json, 'load')",
        "wrap(asr.LoadInputsAndTargets, '__call__')",
        "wrap(asr.TransformDataset, '__getitem__')",
        "wrap(asr.CustomUpdater, 'update_core')",
        "asr.ChainerDataLoader = type('Loader', (asr.ChainerDataLoader,), {})",
        # This patch is applied after `train` has started.
        "asr.CustomConverter.__init__ = lambda *_, **__: wrap(asr, 'LoadInputsAndTargets')",
    ]
    cases = [(*TRAINERS[0], patch) for patch in patches]
    results = run_isolated(describe_trainers, None, corpora, tmp_path, cases)
    assert results == [("list", expected_contents[0])] * len(patches)


@pytest.mark.parametrize(
    ("file", "old", "new", "type_name"),
    [
        (
            "asr/pytorch_backend/asr.py",
            "    use_sortagrad =",
            "    train_json |= {}\n    use_sortagrad =",
            "list",
        ),
        ("utils/io_utils.py", "uttid_list.append(uttid)", "uttid_list += [uttid]", "list"),
        ("asr/pytorch_backend/asr.py", "self.ignore_id = -1", "self.ignore_id = -2", "BatchList"),
    ],
)
def test_fork_gets_dicts_only_if_it_edits_data_path(
    run_isolated, corpora, tmp_path, expected_contents, file, old, new, type_name
):
    fork = make_fork(tmp_path, (file, old, new))
    results = run_isolated(describe_trainers, fork, corpora, tmp_path, TRAINERS[:1])
    assert results == [(type_name, expected_contents[0])]
