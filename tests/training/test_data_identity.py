"""Changed data is detected, and data that was only moved or dumped again is not rejected."""

import copy
import json
import random
import types

import kaldiio
import msgspec
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import chainer_compat as cc
from chainer_compat.core.dataset_digest import compute_dataset_digest
from chainer_compat.training.auto_resume.settings_diff import describe_differences, identify_files
from chainer_compat.training.snapshot.schema import DatasetIdentity
from chainer_compat.training.state import dataset_fingerprints, dataset_identity
from tests.training.recipe import chainer

UTTERANCE_COUNT = 200


def make_features(seed=0):
    rng = np.random.default_rng(seed)
    return {
        f"u{i:03}": rng.normal(size=(20 + i % 7, 8)).astype("f") for i in range(UTTERANCE_COUNT)
    }


def dump_features(path, features, **options):
    """Write an ark, and return the entries of its data.json."""
    kaldiio.save_ark(str(path), features, scp=f"{path}.scp", **options)
    lines = map(str.split, path.with_name(f"{path.name}.scp").read_text().splitlines())
    return {
        uttid: {
            "input": [{"name": "input1", "feat": feat, "shape": list(features[uttid].shape)}],
            "output": [{"name": "target1", "tokenid": "2 3", "shape": [2, 6]}],
        }
        for uttid, feat in lines
    }


def make_dataset(entries, batch_size=7, config=None):
    load, converter = cc.LoadInputsAndTargets(preprocess_conf=config), cc.PadConverter()
    batches = cc.make_batchset(entries, batch_size, min_batch_size=batch_size)
    return cc.TransformDataset(batches, lambda batch: converter([load(batch)]))


def identify_dataset(dataset):
    """Return the identity as a snapshot stores it."""
    identity = dataset_identity.identify_datasets({"main": types.SimpleNamespace(dataset=dataset)})
    return msgspec.json.decode(msgspec.json.encode(identity), type=dict[str, DatasetIdentity])


def compare_datasets(saved, current):
    return dataset_identity.is_same_data(identify_dataset(saved), identify_dataset(current))


def write_statistics(path, features):
    frames = np.concatenate(list(features.values())).astype(np.float64)
    sums = [[*frames.sum(0), len(frames)], [*(frames**2).sum(0), 0]]
    kaldiio.save_mat(str(path), np.array(sums))
    return {"process": [{"type": "cmvn", "stats": str(path)}, {"type": "time_mask", "T": 3}]}


def add_dither(features):
    """Two of eight bins contain only noise, as in telephone speech that was upsampled."""
    rng = np.random.default_rng(9)
    dithered = {key: x + rng.normal(0, 0.02, x.shape).astype("f") for key, x in features.items()}
    for matrix in dithered.values():
        matrix[:, -2:] = rng.permutation(matrix[:, -2:])
    return dithered


@pytest.fixture(scope="module")
def entries(tmp_path_factory):
    return dump_features(tmp_path_factory.mktemp("features") / "feats.ark", make_features())


@settings(max_examples=15, deadline=None)
@given(
    index=st.integers(0, UTTERANCE_COUNT - 1),
    change=st.sampled_from([("output", "tokenid", "3 2"), ("input", "shape", [99, 8])]),
)
def test_identity_changes_with_any_single_utterance(entries, index, change):
    side, key, value = change
    edited = copy.deepcopy(entries)
    edited[f"u{index:03}"][side][0][key] = value
    assert compare_datasets(make_dataset(entries), make_dataset(edited)) is False


def test_identity_of_manifest_equals_that_of_dict_and_follows_edits(entries, tmp_path):
    (tmp_path / "data.json").write_text(json.dumps({"utts": entries}))
    manifest = cc.load_manifest(tmp_path / "data.json")
    dataset = make_dataset(manifest)
    assert identify_dataset(dataset) == identify_dataset(make_dataset(entries))
    manifest["u199"]["output"][0]["tokenid"] = "3 2"
    assert compare_datasets(make_dataset(entries), dataset) is False


def test_identity_survives_moving_compression_dither_and_batching(entries, tmp_path):
    features = dict(reversed(add_dither(make_features()).items()))
    dumped = dump_features(tmp_path / "other.ark", features, compression_method=2)
    assert compare_datasets(make_dataset(entries), make_dataset(dumped, batch_size=11)) is True


@pytest.mark.parametrize(
    "change",
    [lambda x: x + 0.2, lambda x: x * 1.2, lambda x: x[::-1].copy(), lambda x: x[:, ::-1].copy()],
)
def test_identity_changes_with_feature_values(entries, tmp_path, change):
    features = {uttid: change(matrix) for uttid, matrix in make_features().items()}
    dumped = dump_features(tmp_path / "feats.ark", features)
    identities = (identify_dataset(make_dataset(each)) for each in (entries, dumped))
    assert "has other feature values" in dataset_identity.describe_change(*identities)


def test_identity_covers_cmvn_statistics_by_value(entries, tmp_path):
    def identify_with_statistics(name, features):
        config = write_statistics(tmp_path / name, features)
        return identify_dataset(make_dataset(entries, config=config))

    saved = identify_with_statistics("cmvn.ark", make_features())
    assert (
        dataset_identity.is_same_data(
            saved, identify_with_statistics("moved.ark", add_dither(make_features()))
        )
        is True
    )
    shifted = identify_with_statistics(
        "cmvn.ark", {key: x + 0.2 for key, x in make_features().items()}
    )
    assert (
        dataset_identity.describe_change(saved, shifted)
        == f"{tmp_path}/cmvn.ark has other contents"
    )


def test_identify_draws_no_random_number_and_runs_no_command(entries, tmp_path):
    def get_states():
        return random.getstate(), np.random.get_state()[1:3], torch.get_rng_state().tolist()

    edited = copy.deepcopy(entries)
    for entry in list(edited.values())[::2]:
        entry["input"][0]["feat"] = f"touch {tmp_path}/ran |"
    dataset = make_dataset(edited, config=write_statistics(tmp_path / "cmvn", make_features()))
    states = get_states()
    assert identify_dataset(dataset)["main"].feature_sample
    np.testing.assert_equal(get_states(), states)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("convert", [np.array, list, lambda ids: " ".join(map(str, ids))])
def test_identity_covers_every_sentence(monkeypatch, convert):
    monkeypatch.setattr(dataset_fingerprints, "_SAMPLED_ITEMS", 10)
    sentences = [convert([i, i + 1, 5]) for i in range(40)]
    assert compare_datasets(sentences, list(sentences)) is True
    for index in range(40):
        edited = [*sentences[:index], convert([5, index + 1, index]), *sentences[index + 1 :]]
        assert compare_datasets(sentences, edited) is (index == 5)


def test_version_2_identity_is_compared_by_its_own_digest(entries):
    saved = {"main": DatasetIdentity(18446744073, is_conclusive=True, size=0)}
    current = identify_dataset(make_dataset(entries))
    assert dataset_identity.is_same_data(saved, current) is False
    saved = {"main": DatasetIdentity(compute_dataset_digest(entries), is_conclusive=True, size=0)}
    assert dataset_identity.is_same_data(saved, current) is True


def test_settings_compare_named_files_by_contents(tmp_path):
    def describe_settings(name, text):
        (tmp_path / name).write_bytes(text)
        (tmp_path / "results.txt").write_bytes(text)
        values = {
            "--conf": {"table": str(tmp_path / name)},
            "--result-file": f"{tmp_path}/results.txt",
        }
        return values, identify_files(values)

    def list_differences(name, text):
        current, current_files = describe_settings(name, text)
        return describe_differences(saved, current, 0, (saved_files, current_files))

    saved, saved_files = describe_settings("table", b"a /old/a.wav\nb 2\n")
    assert list_differences("moved", b"\xef\xbb\xbfa\t/new/a.wav\r\nb 2\r\n\r\n") == []
    assert list_differences("table", b"a /old/a.wav\nb 3\n") == [
        f"--conf: table names {tmp_path}/table, which has other contents"
    ]


def make_trainer(dataset, output_directory, iteration_count):
    class Updater(chainer.training.StandardUpdater):
        def update_core(self):
            self.get_iterator("main").next()

    optimizer = chainer.optimizers.SGD().setup(chainer.links.Linear(1, 1))
    updater = Updater(cc.ChainerDataLoader(dataset, batch_size=None), optimizer)
    trainer = chainer.training.Trainer(updater, (iteration_count, "iteration"), output_directory)
    trainer.extend(chainer.training.extensions.snapshot(), trigger=(1, "iteration"))
    return trainer


def test_resume_rejects_changed_transcript_only_mid_epoch(entries, tmp_path):
    make_trainer(make_dataset(entries, 100), tmp_path, 2).run()
    edited = copy.deepcopy(entries)
    edited["u199"]["output"][0]["tokenid"] = "3 2"
    trainer = make_trainer(make_dataset(edited, 100), tmp_path, 3)
    with pytest.raises(ValueError, match="the data has changed in the middle of an epoch"):
        chainer.serializers.load_npz(tmp_path / "snapshot_iter_1", trainer)
    chainer.serializers.load_npz(tmp_path / "snapshot_iter_2", trainer)
    assert trainer.updater.iteration == 2


def test_version_3_digests_never_change(entries):
    assert identify_dataset(make_dataset(entries))["main"].full_digest == 1986112848705586
    assert (
        identify_dataset([np.array([1, 2], np.int32), "a b"])["main"].full_digest
        == 25445050101063320
    )
