"""A recipe's own `torch.load`, and that of other programs in the same environment."""

import io
import os
import pickle
import subprocess
import sys
from argparse import Namespace

import numpy as np
import pytest
import torch

from tests.training.checkpoints import OLD_FILES, Call, save_to_buffer

pytestmark = pytest.mark.usefixtures("enabled")


@pytest.fixture(params=["legacy", "zip"])
def path(request, tmp_path):
    """A snapshot with NumPy values and a Namespace, whose float32 storages are tagged cuda:0."""
    if request.param == "legacy":
        return OLD_FILES[-1]
    contents = torch.load(OLD_FILES[-1], map_location="cpu")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:0")
        torch.save(contents, tmp_path / "snapshot")
    return tmp_path / "snapshot"


@pytest.mark.parametrize(
    ("map_location", "device"),
    [
        ("cpu", "cpu"),
        ("meta", "meta"),
        (torch.device("cpu"), "cpu"),
        ({"cuda:0": "cpu", "cuda:1": "meta"}, "cpu"),
        ({"cuda:0": "meta", "cuda:1": "cpu"}, "meta"),
        (lambda storage, location: storage, "cpu"),
    ],
)
def test_map_location_applies_to_paths_and_file_objects(path, map_location, device):
    with open(path, "rb") as file:
        for source in (path, str(path), file, io.BytesIO(path.read_bytes())):
            snapshot = torch.load(source, map_location)
            assert snapshot["model"]["0.bias"].device.type == device
            assert device == "meta" or snapshot["model"]["0.bias"].tolist() == [0, 0.25]
            assert snapshot["trainer"]["extensions/snapshot/best_value"][()] is None
            assert snapshot["args"].lr == 0.5


def test_map_location_callable_gets_filled_storages_and_their_tags():
    locations = set()

    def copy_storage(storage, location):
        locations.add(location)
        return storage.clone()

    assert torch.load(OLD_FILES[0], copy_storage)["model"]["0.bias"].tolist() == [0, 0.25]
    assert locations == {"cpu", "cuda:0", "cuda:1"}


def test_weights_only_true_and_mmap_load(path, monkeypatch):
    monkeypatch.setenv("TORCH_FORCE_WEIGHTS_ONLY_LOAD", "1")
    assert torch.load(f=path, map_location="cpu", weights_only=True, mmap=True)["args"].lr == 0.5


@pytest.mark.parametrize("is_zip", [False, True])
def test_code_runs_only_if_the_caller_turns_weights_only_off(is_zip, monkeypatch):
    def load(**options):
        return torch.load(save_to_buffer([np.ones(1), Call(os.getpid)], is_zip), **options)[1]

    with pytest.raises(pickle.UnpicklingError, match=r"Weights only load failed.*posix\.getpid"):
        load()
    assert load(weights_only=False) == load(pickle_module=pickle) == os.getpid()
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    with pytest.warns(UserWarning, match="TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"):
        assert load() == os.getpid()


@pytest.mark.parametrize("is_zip", [False, True])
def test_object_array_over_file_bytes_is_rejected(is_zip):
    with pytest.raises(pickle.UnpicklingError, match=r"numpy\.ndarray"):
        torch.load(save_to_buffer(Call(np.ndarray, (1,), np.dtype(object), bytes(8)), is_zip))


def test_truncated_file_raises_runtime_error_as_in_torch():
    with pytest.raises(RuntimeError, match="truncated"):
        torch.load(io.BytesIO(OLD_FILES[0].read_bytes()[:-10]), "cpu")


def test_patch_leaves_the_allowlist_unchanged_and_load_picklable():
    assert not {np.ndarray, np.dtype, Namespace} & set(torch.serialization.get_safe_globals())
    assert pickle.loads(pickle.dumps(torch.load)) is torch.load


def test_setup_patches_torch_load_only_once_the_process_imports_chainer():
    script = """
import sys
import torch
original = torch.load
from chainer_compat.legacy.activation import activate
before = set(torch.serialization.get_safe_globals())
activate("chainer_compat.pth")
assert torch.load is original and set(torch.serialization.get_safe_globals()) == before
import chainer
assert torch.load(sys.argv[1], "cpu")["args"].lr == 0.5
"""
    result = subprocess.run([sys.executable, "-c", script, OLD_FILES[0]], capture_output=True)
    assert result.returncode == 0, result.stderr.decode()
