import os
import re
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from chainer_compat import load_snapshot, torch_resume
from tests.training import recipe
from tests.training.recipe import chainer, make_trainer


@pytest.fixture(scope="module")
def snapshot_paths(uninterrupted_run, tmp_path_factory):
    directory = tmp_path_factory.mktemp("formats")
    chainer.serializers.save_npz(str(directory / "npz"), uninterrupted_run)
    chainer.serializers.save_hdf5(str(directory / "hdf5"), uninterrupted_run)
    paths = {"npz": directory / "npz", "hdf5": directory / "hdf5"}
    return {**paths, "torch": Path(uninterrupted_run.out, "snapshot.ep.6")}


class Settings:
    def __init__(self, lr):
        self.lr = lr


def get_training_state(trainer):
    weights = recipe.to_bytes(trainer.updater.model.state_dict())
    loader = trainer.updater.get_iterator("main")
    optimizer = trainer.updater.get_optimizer("main").state_dict()
    counters = trainer.updater.iteration, trainer.updater.scheduler.last_epoch
    return weights, loader.state_dict(), str(optimizer), counters, torch.get_rng_state().tolist()


def test_load_snapshot_reads_all_formats_without_chainer(snapshot_paths):
    script = """
import sys
sys.modules["chainer"] = None
import chainer_compat
for path in sys.argv[1:]:
    state = chainer_compat.load_snapshot(path)
    state = state.get("trainer", state)
    print(state["updater/iteration"], str(state["extensions/LogReport/_log"])[:3])
chainer_compat.ShufflingEnabler([])
chainer_compat.torch_snapshot()
"""
    run = subprocess.run(
        [sys.executable, "-c", script, *snapshot_paths.values()], capture_output=True
    )
    assert run.stdout.decode().splitlines() == ['15 [{"'] * 3
    assert b"chainer-compat install-chainer" in run.stderr.splitlines()[-1]


def test_weights_only_torch_load_reads_snapshot(snapshot_paths):
    script = "import sys, torch; print(*torch.load(sys.argv[1], weights_only=True)['model'])"
    assert b"layers.0.weight" in subprocess.check_output(
        [sys.executable, "-c", script, snapshot_paths["torch"]]
    )


def test_best_model_shares_storage_with_equal_current_weights(uninterrupted_run):
    snapshot = load_snapshot(f"{uninterrupted_run.out}/snapshot.ep.1")
    best = snapshot["best_models"]["model.loss.best"]["weights"]
    assert all(best[name].data_ptr() == w.data_ptr() for name, w in snapshot["model"].items())


def test_npz_with_pickled_none_loads(tmp_path):
    np.savez(tmp_path / "a.npz", nothing=np.asarray(None), large=np.asarray(2**70))
    assert {k: v[()] for k, v in load_snapshot(tmp_path / "a.npz").items()} == {
        "nothing": None,
        "large": 2**70,
    }


def test_loading_does_not_run_pickled_code(tmp_path):
    class MkdirCall:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"trainer": {}, "model": MkdirCall(), "optimizer": {}}, tmp_path / "a.pt")
    np.savez(tmp_path / "a.npz", a=np.asarray(MkdirCall()))
    for name in ("a.pt", "a.npz"):
        for load in (load_snapshot, lambda path: torch_resume(path, make_trainer(tmp_path))):
            with pytest.raises(ValueError, match=f"{name}.*never loaded: posix.mkdir"):
                load(tmp_path / name)
    with pytest.raises(ValueError, match="never loaded"):
        chainer.serializers.load_npz(tmp_path / "a.npz", chainer.Chain())
    with pytest.raises(Exception, match="Weights only"):
        torch.load(tmp_path / "a.pt")
    assert not (tmp_path / "ran").exists()


def test_custom_class_loads_only_as_safe_global(tmp_path):
    torch.save({"optimizer": {"args": Settings(lr=1)}}, tmp_path / "a")
    with pytest.raises(ValueError, match=r"never loaded: .*Settings"):
        load_snapshot(tmp_path / "a")
    with torch.serialization.safe_globals([Settings]):
        assert load_snapshot(tmp_path / "a")["optimizer"]["args"].lr == 1


def test_resume_ignores_best_model_paths_outside_output_directory(uninterrupted_run, tmp_path):
    snapshot = torch.load(f"{uninterrupted_run.out}/snapshot.ep.6")
    file = snapshot["best_models"]["model.loss.best"]
    snapshot["best_models"] = {"../a": file, "model.loss.best": {**file, "link": "../b"}}
    torch.save(snapshot, tmp_path / "snapshot")
    recipe.train(tmp_path / "out", resume=tmp_path / "snapshot")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "snapshot"]


def test_hdf5_dataset_larger_than_its_storage_is_rejected(tmp_path):
    with h5py.File(tmp_path / "a", "w") as file:
        file.create_dataset("huge", (2**40,), "f", chunks=(1024,))
    with pytest.raises(ValueError, match="huge is larger"):
        load_snapshot(tmp_path / "a")


@pytest.mark.parametrize("file_format", ["torch", "npz", "hdf5"])
@settings(max_examples=20)
@given(fraction=st.floats(0, 0.999))
def test_truncated_file_error_names_path(snapshot_paths, file_format, fraction):
    contents, path = (
        snapshot_paths[file_format].read_bytes(),
        snapshot_paths["npz"].with_name("truncated"),
    )
    path.write_bytes(contents[: int(fraction * len(contents))])
    with pytest.raises(ValueError, match=re.escape(str(path))):
        load_snapshot(path)


@pytest.mark.parametrize(
    "defect", ["truncated", "chainer_compat/format_version", "updater/iterator:main/format_version"]
)
def test_truncated_or_newer_snapshot_leaves_trainer_unchanged(snapshot_paths, tmp_path, defect):
    path, snapshot = tmp_path / "snapshot.bad", torch.load(snapshot_paths["torch"])
    snapshot["trainer"][defect] = 99
    torch.save(snapshot, path)
    if defect == "truncated":
        os.truncate(path, path.stat().st_size // 2)
    trainer = make_trainer(tmp_path)
    before = get_training_state(trainer)
    with pytest.raises(ValueError, match=r"snapshot\.bad (is truncated|has format version 99)"):
        torch_resume(path, trainer)
    assert get_training_state(trainer) == before


@pytest.mark.parametrize("mismatch", ["data", "model", "optimizer"])
def test_mismatched_snapshot_leaves_trainer_unchanged(uninterrupted_run, tmp_path, mismatch):
    trainer = make_trainer(tmp_path, batches=7 if mismatch == "data" else 5)
    if mismatch == "model":
        trainer.updater.model.layers[3] = torch.nn.Linear(8, 2)
    if mismatch == "optimizer":
        trainer.updater.get_optimizer("main").param_groups[0]["params"].pop()
    before = get_training_state(trainer)
    with pytest.raises(ValueError, match=r"cannot resume from .*snapshot\.iter\.4: "):
        torch_resume(f"{uninterrupted_run.out}/snapshot.iter.4", trainer)
    assert get_training_state(trainer) == before


def test_resume_error_names_changed_data_or_missing_file(uninterrupted_run, tmp_path):
    with pytest.raises(ValueError, match=r"snapshot\.iter\.1: the data has changed"):
        torch_resume(f"{uninterrupted_run.out}/snapshot.iter.1", make_trainer(tmp_path, batches=7))
    with pytest.raises(FileNotFoundError, match="absent"):
        torch_resume(tmp_path / "absent", make_trainer(tmp_path))


def test_flipped_tensor_bit_fails_checksum(tmp_path):
    path = tmp_path / "snapshot"
    torch.save({"model": {"weight": torch.full((64,), 7, dtype=torch.uint8)}}, path)
    path.write_bytes(path.read_bytes().replace(b"\7" * 64, b"\7" * 63 + b"\6"))
    with pytest.raises(ValueError, match=r"snapshot is .*damaged.* checksum"):
        load_snapshot(path)
