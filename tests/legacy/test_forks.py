"""A fork has the same results with and without `enable()`, and gets the safe replacements."""

import importlib.metadata
import io
import json
import logging
import shutil
import sys

import pytest

import chainer_compat
from tests.legacy.isolation import run_in_fork, run_isolated  # noqa: F401
from tests.legacy.recipes import build_command_line, read_log, read_results

# ruff: noqa: F811

IO_UTILS, BATCHFY = "utils/io_utils.py", "utils/training/batchfy.py"
SKIP_FRAMES = (IO_UTILS, '["name"], []).append(x)', '["name"], []).append(x[::3])')
SKIP_IN_READING = (IO_UTILS, "kaldiio.load_mat(filepath)", "kaldiio.load_mat(filepath)[::3]")
FILTER_LENGTHS = (
    BATCHFY,
    "    category2data = {}",
    "    data = {k: v for k, v in data.items() if v['input'][0]['shape'][0] < 30}\n"
    "    category2data = {}",
)


def make_fork(directory, *edits):
    installed = importlib.metadata.distribution("espnet").locate_file("espnet")
    package = shutil.copytree(installed, directory / "fork" / "espnet")
    for file, old, new in edits:
        source = (package / file).read_text()
        assert old in source
        (package / file).write_text(source.replace(old, new))
    return package.parent


IMPORTS = """
import kaldiio, torch
from espnet.utils import dataset, io_utils
from espnet.utils.training import batchfy
from espnet.utils.training.batchfy import make_batchset
Load, Dataset = io_utils.LoadInputsAndTargets, dataset.TransformDataset
Loader = dataset.ChainerDataLoader
"""
RECIPE = """
load = Load()
batches = Dataset(make_batchset(data, 4), lambda batch: [len(x) for x in load(batch)[0]])
loader = Loader(dataset=batches, batch_size=1, collate_fn=lambda items: items[0])
observed = [loader.next() for _ in range(7)], loader.epoch_detail, list(loader)
"""


def run_recipe(corpora, fork, customize, enable):
    """Return the lengths that a recipe sees, what was kept, and the log."""
    from chainer_compat.legacy.replacement.install import list_kept_decisions

    sys.path[:0] = [str(fork)] if fork else []
    logging.basicConfig(stream=(log := io.StringIO()), format="%(message)s")
    names = {"data": json.loads((corpora / "asr_train.json").read_text())["utts"]}
    script = sys.modules["recipe"] = type(sys)("recipe")
    vars(script).update(names)
    if enable == "first":
        chainer_compat.enable()
    exec(IMPORTS + customize, vars(script))
    if enable == "late":
        chainer_compat.enable()
        exec(IMPORTS, vars(script))
    exec(RECIPE, vars(script))
    return script.observed, [decision.title for decision in list_kept_decisions()], log.getvalue()


def assert_matches_unpatched(run_isolated, corpora, kept, fork=None, customize="", enable="first"):
    expected, *_ = run_isolated(run_recipe, corpora, fork, customize, "never")
    assert expected != run_isolated(run_recipe, corpora, None, "", "never")[0]
    observed, actual_kept, log = run_isolated(run_recipe, corpora, fork, customize, enable)
    assert (observed, sorted(actual_kept)) == (expected, sorted(kept))
    assert [line.split()[3].partition(".")[2] for line in log.splitlines()] == actual_kept
    return log


def test_edited_definitions_are_kept_and_logged(run_isolated, corpora, tmp_path):
    fork = make_fork(tmp_path, SKIP_FRAMES, FILTER_LENGTHS)
    log = assert_matches_unpatched(
        run_isolated, corpora, ["LoadInputsAndTargets", "make_batchset"], fork
    )
    assert "keeps your batchfy.make_batchset (edited), so making the batches takes longer" in log


def test_edited_reading_is_kept(run_isolated, corpora, tmp_path):
    kept = ["LoadInputsAndTargets", "LoadInputsAndTargets._get_from_loader"]
    assert_matches_unpatched(run_isolated, corpora, kept, make_fork(tmp_path, SKIP_IN_READING))


HELPER_PATCH = """
cut = batchfy.batchfy_by_seq
batchfy.batchfy_by_seq = lambda data, *args, **kwargs: cut(data[5:], *args, **kwargs)
"""
METHOD_PATCH = """
read = Load._get_from_loader
Load._get_from_loader = lambda *args, **kwargs: read(*args, **kwargs)[::3]
"""
POSITION_TRACKING = """
def two_at_a_time(self):
    self.iter = self.iter or iter(list(self.loader) * 9)
    self.current_position += 2
    return next(self.iter) + next(self.iter)
"""
# What a fork does from outside ESPnet's files, and what must be kept for it.
CUSTOMIZATIONS = {
    "a helper": (HELPER_PATCH, ["make_batchset"]),
    "a library": (
        "import types\n"
        "io_utils.kaldiio = types.SimpleNamespace(load_mat=lambda f: kaldiio.load_mat(f)[::3])",
        ["LoadInputsAndTargets", "LoadInputsAndTargets._get_from_loader"],
    ),
    "a library's function, under a subclass": (
        "class Load(Load): pass\nkaldiio.load_mat = lambda f, load=kaldiio.load_mat: load(f)[::3]",
        ["LoadInputsAndTargets", "LoadInputsAndTargets._get_from_loader"],
    ),
    "a wrapped function": (
        "make_batchset = batchfy.make_batchset = lambda d, n, f=make_batchset: f(d, n + 1)",
        [],
    ),
    "a method": (METHOD_PATCH, []),
    "a subclass": (
        """
class Load(Load):
    def _create_batch_asr(self, xs, ys, ids):
        return super()._create_batch_asr({"input1": [x[::3] for x in xs["input1"]]}, ys, ids)
""",
        [],
    ),
    "a subclass that never calls its base's __init__": (
        """
class Load(Load):
    def __init__(self):
        self._loaders, self.mode, self.preprocessing, self.preprocess_args = {}, "asr", None, {}
        self.load_input = self.load_output = self.keep_all_data_on_mem = True
        self.sort_in_input_length = self.use_speaker_embedding = self.use_second_target = False
    def _get_from_loader(self, filepath, filetype):
        return super()._get_from_loader(filepath, filetype)[::3]
""",
        [],
    ),
    "a subclass of the dataset": (
        """
class Dataset(Dataset):
    def __len__(self): return 3
    def __getitem__(self, i): return super().__getitem__(-i)
""",
        [],
    ),
    "a loader that wraps next": (
        "class Loader(Loader):\n    def next(self): return super().next()[:2]",
        [],
    ),
    "a loader that tracks its position": (
        POSITION_TRACKING + "class Loader(Loader):\n    next = two_at_a_time",
        ["ChainerDataLoader"],
    ),
    "a loader patched to track its position": (
        POSITION_TRACKING + "Loader.next = two_at_a_time",
        ["ChainerDataLoader"],
    ),
}


@pytest.mark.parametrize("name", CUSTOMIZATIONS)
def test_subclasses_and_monkeypatches_take_effect(run_isolated, corpora, name):
    customize, kept = CUSTOMIZATIONS[name]
    assert_matches_unpatched(run_isolated, corpora, kept, customize=customize)


def test_kept_loader_substitutes_empty_batch(run_isolated, corpora):
    customize = CUSTOMIZATIONS["a loader patched to track its position"][0]
    customize += """
for _, entry in make_batchset(data, 4)[0]:
    entry["output"][0]["tokenid"] = ""
"""
    (_, _, batches), kept, log = run_isolated(run_recipe, corpora, None, customize, "first")
    assert kept == ["ChainerDataLoader"]
    assert len(batches) == 5 and batches[0] == batches[1] != batches[2]
    assert "batch 1 replaces batch 0" in log


def test_monkeypatches_made_before_enable_are_kept(run_isolated, corpora):
    kept = ["LoadInputsAndTargets", "LoadInputsAndTargets._get_from_loader", "make_batchset"]
    assert_matches_unpatched(
        run_isolated, corpora, kept, customize=HELPER_PATCH + METHOD_PATCH, enable="late"
    )


def list_snapshot_modules_around_monkeypatch():
    chainer_compat.enable()
    from espnet.asr import asr_utils

    modules = [asr_utils.torch_snapshot.__module__]
    asr_utils._torch_snapshot_object = print
    return [*modules, asr_utils.torch_snapshot.__module__, asr_utils.torch_resume.__module__]


def test_rebinding_snapshot_helper_restores_original_functions(run_isolated):
    replaced_module, *restored_modules = run_isolated(list_snapshot_modules_around_monkeypatch)
    assert replaced_module.startswith("chainer_compat.")
    assert restored_modules == ["espnet.asr.asr_utils"] * 2


def list_defining_modules_with_keep():
    chainer_compat.enable(keep=["batching"])
    from espnet.utils import io_utils
    from espnet.utils.training import batchfy

    with pytest.raises(RuntimeError, match=r"too late to keep reading.*espnet\.utils\.io_utils"):
        chainer_compat.enable(keep="reading")
    return [d.__module__ for d in (batchfy.make_batchset, io_utils.LoadInputsAndTargets)]


def test_keep_applies_only_to_named_part(run_isolated):
    kept_module, replaced_module = run_isolated(list_defining_modules_with_keep)
    assert kept_module.startswith("espnet.") and replaced_module.startswith("chainer_compat.")


def run_tool(fork, *arguments):
    sys.path.insert(0, str(fork))
    sys.argv = [str(fork / "utils" / "copy-feats.py"), *arguments]
    del sys.modules["torch"]  # As far as `enable` can tell, it has not been imported.
    logging.basicConfig(stream=(log := io.StringIO()))
    chainer_compat.enable()
    from espnet.utils.io_utils import Transformation

    return Transformation.__module__.partition(".")[0], log.getvalue()


def test_checkout_tool_logs_nothing_and_replaces_only_for_preprocessing(run_isolated, tmp_path):
    fork = make_fork(tmp_path, SKIP_FRAMES)
    assert run_isolated(run_tool, fork) == ("espnet", "")
    assert run_isolated(run_tool, fork, "--preprocess-conf=a.yaml") == ("chainer_compat", "")


def run_training(corpora, output_directory, options):
    from espnet.bin import asr_train

    logging.basicConfig(stream=(log := io.StringIO()), format="%(message)s", force=True)
    options += " --sortagrad 1 --epochs 2 --save-interval-iters 3 --dropout-rate 0.2"
    options += " --num-save-attention 0 --num-save-ctc 0 --preprocess-conf {data}/specaug.yaml"
    options += " --report-interval-iters 1"
    asr_train.main(build_command_line("asr_rnn", corpora, output_directory, options)[1])
    return [line for line in log.getvalue().splitlines() if line.startswith("chainer-compat")]


def train_and_resume(corpora, fork, keep, output_directory):
    sys.path[:0] = [str(corpora), str(fork)]
    chainer_compat.enable(keep=keep)
    import espnet.asr.pytorch_backend.asr
    import espnet.nets.pytorch_backend.e2e_asr  # noqa: F401
    import kaldiio
    import matplotlib.figure

    matplotlib.figure.Figure.savefig = lambda *_, **__: None
    kaldiio.matio._load_mat = None  # The replacement reader needs no kaldiio.
    lines = run_in_fork(run_training, corpora, output_directory / "uninterrupted", "")
    run_in_fork(
        run_training,
        corpora,
        output_directory / "resumed",
        f"--resume {output_directory}/uninterrupted/snapshot.iter.6",
    )
    return lines


def test_edited_batch_assembly_gets_replaced_reading_and_exact_resume(
    run_isolated, corpora, tmp_path
):
    drop_frames = (
        *SKIP_FRAMES[:2],
        '["name"], []).append(x[np.random.randint(2) * (x.ndim - 1):])',
    )
    fork = make_fork(tmp_path, drop_frames)
    (line,) = run_isolated(train_and_resume, corpora, fork, "batching", tmp_path)
    assert line.startswith(
        f"chainer-compat {chainer_compat.__version__} runs ESPnet 202412 from {fork}/espnet. "
    )
    for fragment in (
        "some of reading",
        "io_utils.LoadInputsAndTargets (edited)",
        "batching (--keep)",
    ):
        assert fragment in line
    uninterrupted, resumed = (
        read_results(tmp_path / "uninterrupted"),
        read_results(tmp_path / "resumed"),
    )
    assert "snapshot.iter.9" in resumed and resumed.items() <= uninterrupted.items()


@pytest.mark.parametrize("keep", ["loader", "snapshots,iterators"])
def test_training_resumes_with_some_parts_kept(run_isolated, corpora, tmp_path, keep):
    (line,) = run_isolated(train_and_resume, corpora, "", keep, tmp_path)
    assert f"Options: --keep {keep}." in line
    assert read_log(tmp_path / "resumed")[-1]["iteration"] == 10
