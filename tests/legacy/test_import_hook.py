"""`enable()` in new interpreters, whatever has been imported before it."""

import subprocess
import sys
from pathlib import Path

import pytest


def run_python(script):
    root = Path(__file__).parents[2]
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, cwd=root)
    assert result.returncode == 0, result.stderr.decode()


def test_enable_imports_no_heavy_module_and_changes_no_numpy_name():
    run_python("""
import sys, chainer_compat
chainer_compat.enable()
assert not {"numpy", "torch", "chainer"} & sys.modules.keys()
import numpy, numpy.random
before = dict(vars(numpy))
assert not hasattr(numpy, "int")
import chainer, chainer.testing
assert "torch" not in sys.modules and "pkg_resources" not in sys.modules
changed = {k: v for k, v in vars(numpy).items() if before.get(k) is not v}
assert {k for k, v in changed.items() if not isinstance(v, type(sys))} == {"__getattr__"}
assert numpy.int is int
finders, run = list(sys.meta_path), chainer.training.Trainer.run
chainer_compat.enable()
assert (finders, run) == (sys.meta_path, chainer.training.Trainer.run)
""")


def test_enable_works_after_failed_chainer_import():
    run_python("""
import contextlib, chainer_compat
with contextlib.suppress(Exception):
    import chainer
chainer_compat.enable()
import chainer, numpy
assert chainer.functions.relu(numpy.array([-1.0, 2.0])).array.tolist() == [0, 2]
assert chainer.backends.cuda and chainer.training.Trainer
""")


def test_missing_chainer_fails_only_on_import_with_install_hint():
    script = """
import importlib.util, chainer_compat
chainer_compat.enable()
print(importlib.util.find_spec("chainer"))
import chainer
"""
    command = [sys.executable, "-S", "-c", script]
    result = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert (result.returncode, result.stdout) == (1, "None\n")
    assert result.stderr.splitlines()[-2:] == [
        "ModuleNotFoundError: No module named 'chainer'",
        "Install Chainer with `chainer-compat install-chainer`.",
    ]


def test_espnet_is_replaced_whether_imported_before_or_after_enable():
    run_python("""
import inspect, chainer_compat
from espnet.utils import dataset, io_utils
from espnet.utils.training import batchfy
chainer_compat.enable()
from espnet.asr import asr_utils
from espnet.utils.training import iterators
for module, names in {
    dataset: ["Transform", "TransformDataset"],
    iterators: ["ShufflingEnabler"],
    asr_utils: ["torch_resume", "torch_snapshot"],
}.items():
    assert all(getattr(module, name) is getattr(chainer_compat, name) for name in names), module
assert issubclass(io_utils.LoadInputsAndTargets, chainer_compat.LoadInputsAndTargets)
assert issubclass(dataset.ChainerDataLoader, chainer_compat.ChainerDataLoader)
assert inspect.unwrap(batchfy.make_batchset) is chainer_compat.make_batchset
assert batchfy.batchfy_by_seq.__module__.startswith("chainer_compat")
assert io_utils.SoundHDF5File.__module__ == io_utils.__name__
assert asr_utils.torch_load.__module__ == asr_utils.__name__
""")


def test_names_imported_before_enable_are_rebound_unless_aliased(tmp_path):
    (tmp_path / "user_module.py").write_text(
        "from espnet.utils.training.batchfy import make_batchset"
    )
    run_python(f"""
import sys; sys.path.append({str(tmp_path)!r})
import chainer_compat, user_module
from espnet.utils import dataset
from espnet.utils.dataset import ChainerDataLoader, ChainerDataLoader as Original
from espnet.utils.training import batchfy
chainer_compat.enable()
assert ChainerDataLoader is dataset.ChainerDataLoader is not Original
assert issubclass(ChainerDataLoader, chainer_compat.ChainerDataLoader)
assert user_module.make_batchset is batchfy.make_batchset
assert user_module.make_batchset.__module__.startswith("chainer_compat")
""")


def test_library_function_imported_before_enabling_is_patched_and_picklable():
    run_python("""
import pickle, chainer_compat
from random import randint
chainer_compat.enable()
import chainer
assert pickle.loads(pickle.dumps(randint))(3, 3.0) == 3
""")


@pytest.mark.parametrize(
    ("earlier_call", "method"), [("Lock()", "fork"), ("set_start_method('spawn')", "spawn")]
)
def test_start_method_is_fork_unless_program_sets_it(earlier_call, method):
    run_python(f"""
import multiprocessing as mp, chainer_compat
mp.context._default_context._default_context = mp.get_context("forkserver")  # As in Python 3.14.
mp.{earlier_call}
chainer_compat.enable()
import chainer
assert mp.get_start_method() == "{method}"
""")


def test_torch_load_reads_espnet_snapshots_after_enable():
    for first_module in ("torch", "chainer_compat.training.snapshot.safe_load"):
        run_python(f"""
import io, chainer_compat
chainer_compat.enable()
import {first_module}, numpy, torch
state = {{"log": numpy.asarray("[]"), "best": numpy.asarray(None)}}
torch.save({{"trainer": state}}, f := io.BytesIO())
assert torch.load(io.BytesIO(f.getvalue()))["trainer"]["log"] == "[]"
""")
