"""The exact keys of stored files and of JSON reports, and the public import paths.

`stored_keys.json` lists them. An attribute can be renamed, but its stored key must stay.
"""

import importlib
import json
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest

import chainer_compat
from chainer_compat.training.snapshot.schema import SnapshotMetadata
from tests.legacy.recipes import write_corpora
from tests.loader.test_stored_states import LOADERS, RECORDS
from tests.training import recipe

EXPECTED = json.loads(Path(__file__).with_name("stored_keys.json").read_text())
VERSION_2_RECORDS = {name: r for name, r in RECORDS.items() if name.startswith("version 2")}


def list_keys(value, prefix=""):
    """Return the paths of all keys in nested dicts and lists."""
    if isinstance(value, list):
        return sorted({key for item in value for key in list_keys(item, prefix)})
    items = value.items() if isinstance(value, dict) else ()
    paths = [[f"{prefix}{key}", *list_keys(item, f"{prefix}{key}.")] for key, item in items]
    return sorted(path for group in paths for path in group)


def list_struct_keys(struct):
    """Return the sorted field names of `struct` and of each struct that it contains."""
    definitions = msgspec.json.schema(struct)["$defs"].values()
    return sorted(" ".join(sorted(definition["properties"])) for definition in definitions)


def list_snapshot_keys(directory):
    recipe.train(directory, epochs=1, patience=1)
    snapshot = chainer_compat.load_snapshot(directory / "snapshot.ep.1")
    sections = [f"updater.{key}" for key in snapshot["updater"]]
    return sorted([*snapshot, *sections, *(f"trainer.{key}" for key in snapshot["trainer"])])


def list_report_keys(command, directory):
    write_corpora(directory)
    (directory / "valid.ark").unlink()
    (directory / "path.sh").write_text(f'export PATH="{Path(sys.executable).parent}:$PATH"\n')
    (directory / "run.sh").write_text("sclite\n")
    arguments = {
        "batches": ["asr_train.json", "--batch-size", "4"],
        "check": ["asr_valid.json"],
        "doctor": ["."],
        "inspect": [Path(recipe.__file__).with_name("snapshot_v2.pt")],
    }[command]
    command_line = [sys.executable, "-m", "chainer_compat", command, *arguments, "--json"]
    output = subprocess.run(command_line, cwd=directory, capture_output=True, text=True).stdout
    return list_keys(json.loads(output))


@pytest.mark.parametrize("record", VERSION_2_RECORDS.values(), ids=VERSION_2_RECORDS)
def test_loader_state_is_saved_again_with_the_stored_bytes(record):
    state = {k: bytes.fromhex(v) if isinstance(v, str) else v for k, v in record["state"].items()}
    loader = LOADERS[record["loader"]]()
    loader.load_state_dict(state)
    assert list(loader.state_dict().items()) == list(state.items())


def test_snapshot_metadata_keys_are_unchanged():
    assert list_struct_keys(SnapshotMetadata) == EXPECTED["snapshot metadata"]


def test_snapshot_keys_are_unchanged(enabled, tmp_path):
    assert list_snapshot_keys(tmp_path) == EXPECTED["snapshot"]


@pytest.mark.parametrize("command", ["batches", "check", "doctor", "inspect"])
def test_json_report_keys_are_unchanged(command, tmp_path):
    assert list_report_keys(command, tmp_path) == EXPECTED["reports"][command]


@pytest.mark.parametrize("package", EXPECTED["exports"])
def test_released_names_are_importable(package):
    module = importlib.import_module(package)
    assert [name for name in EXPECTED["exports"][package] if not hasattr(module, name)] == []
