import functools
import inspect
import itertools
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from chainer_compat import ChainerDataLoader, LoadInputsAndTargets, TransformDataset
from chainer_compat.core.utterances import EmptyBatch
from chainer_compat.corpus import CorpusError
from tests.corpus.support import (
    assert_same,
    make_batch,
    make_espnet_reader,
    make_matrix,
    make_task_batch,
    make_utterance,
)
from tests.originals import load_espnet_module

FLAGS = (
    "load_input",
    "load_output",
    "sort_in_input_length",
    "use_speaker_embedding",
    "use_second_target",
)


def test_signature_matches_espnet():
    expected = inspect.signature(type(make_espnet_reader())).parameters.values()
    *actual, last = inspect.signature(LoadInputsAndTargets).parameters.values()
    assert [(p.name, p.default) for p in actual] == [(p.name, p.default) for p in expected]
    assert (last.name, last.default) == ("allow_commands", False)


@pytest.mark.parametrize(
    ("mode", "inputs", "outputs"),
    [
        *[("asr", *counts) for counts in [(1, 1), (2, 1), (1, 2), (2, 3)]],
        *[("mt", inputs, 2) for inputs in (0, 1)],
        *itertools.product(["tts", "vc"], [1, 2, 3], [1, 2]),
    ],
)
def test_all_option_combinations_match_espnet(tmp_path, mode, inputs, outputs):
    batch = make_batch(tmp_path, inputs, outputs, mode)
    if mode in ("asr", "mt"):
        batch[2][1]["output"][0]["tokenid"] = ""
    comparison_count = 0
    for values in itertools.product([True, False], repeat=len(FLAGS)):
        options = dict(zip(FLAGS, values, strict=True), mode=mode)
        try:
            expected = make_espnet_reader(**options)(batch, return_uttid=True)
        except (IndexError, TypeError, ValueError):
            continue
        assert_same(LoadInputsAndTargets(**options)(batch, return_uttid=True), expected)
        comparison_count += 1
    assert comparison_count >= 6


@pytest.mark.parametrize(("mode", "inputs"), [("asr", 1), ("mt", 0)])
def test_unsorted_batch_keeps_order_with_two_outputs(tmp_path, mode, inputs):
    batch = make_batch(tmp_path, inputs, 2)
    columns, uttids = LoadInputsAndTargets(mode, sort_in_input_length=False)(batch, True)
    assert uttids == [key for key, _ in batch]
    assert {len(column) for column in columns} == {6}


@pytest.mark.parametrize(("mode", "index"), [("asr", 0), ("asr", 1), ("asr", 2), ("tts", 0)])
def test_empty_target_drops_utterance(tmp_path, mode, index, caplog):
    batch = make_batch(tmp_path, 1, 3)
    batch[4][1]["output"][index]["tokenid"] = " "
    load = LoadInputsAndTargets(mode)
    assert_same(load(batch, True), load(batch[:4] + batch[5:], True))
    assert "utt4" in caplog.text


@pytest.mark.parametrize("mode", ["asr", "tts"])
def test_all_empty_targets_raise_empty_batch(tmp_path, mode, caplog):
    batch = make_batch(tmp_path)
    for _, entry in batch:
        entry["output"][0]["tokenid"] = ""
    with pytest.raises(EmptyBatch, match=r"every utterance.*empty.*utt0"):
        LoadInputsAndTargets(mode)(batch)
    assert "utt0, utt1, utt2, utt3, utt4, utt5" in caplog.text


@pytest.mark.parametrize("workers", [0, 1])
def test_loader_skips_batch_of_empty_targets(tmp_path, workers):
    batch = make_batch(tmp_path)
    for _, entry in batch[2:4]:
        entry["output"][0]["tokenid"] = ""
    load = functools.partial(LoadInputsAndTargets(), return_uttid=True)
    dataset = TransformDataset([batch[:2], batch[2:4], batch[4:]], load)
    loader = ChainerDataLoader(dataset=dataset, batch_size=None, num_workers=workers)
    seen = [sorted(loader.next()[1]) for _ in range(4)]
    assert (seen, loader.epoch) == ([["utt0", "utt1"], ["utt4", "utt5"]] * 2, 2)
    loader.finalize()


def test_vc_matches_espnet_with_speaker_embedding_on_both_sides(tmp_path):
    batch = make_task_batch(tmp_path, 1, 1, "vc", use_speaker_embedding=True)
    for _, entry in batch:
        entry["output"].append(entry["input"][1])
    options = {"mode": "vc", "use_speaker_embedding": True}
    assert_same(LoadInputsAndTargets(**options)(batch), make_espnet_reader(**options)(batch))


def test_shape_is_required_only_in_tts_mode(tmp_path):
    batch = make_batch(tmp_path)
    expected = LoadInputsAndTargets()(batch)
    for _, entry in batch:
        del entry["input"][0]["shape"], entry["output"][0]["shape"]
    assert_same(LoadInputsAndTargets()(batch), expected)
    with pytest.raises(CorpusError, match=r"utt0.*shape"):
        LoadInputsAndTargets("tts")(batch)


@pytest.mark.parametrize("shape", [[14, 31], ["14", "31"], "14,31"])
def test_eos_id_is_parsed_from_every_shape_notation(shape):
    text = {"name": "target1", "tokenid": "7 " * 14, "shape": shape}
    ((ids,),) = LoadInputsAndTargets("tts", load_input=False)([("utt", {"output": [text]})])
    assert ids.tolist() == [7] * 14 + [30]


@pytest.mark.parametrize("mode", ["asr", "tts", "vc"])
def test_output_with_input_name_raises(tmp_path, mode):
    batch = make_batch(tmp_path, mode=mode)
    for _, entry in batch:
        entry["output"][0]["name"] = "input1"
    with pytest.raises(CorpusError, match="utt0: an input and an output share a name"):
        LoadInputsAndTargets(mode)(batch)


@pytest.mark.parametrize(
    "corrupt_entry",
    [
        lambda entry: entry.pop("output"),
        lambda entry: entry["input"].clear(),
        lambda entry: entry["input"].append(entry["input"][0]),
        lambda entry: entry["input"][0].pop("feat"),
        lambda entry: entry["input"][0].pop("name"),
        lambda entry: entry["input"][0].update(name="other"),
        lambda entry: entry["output"][0].update(tokenid="1 two"),
        lambda entry: entry["output"][0].update(tokenid="1 " + "9" * 20),
        lambda entry: entry["output"][0].update(tokenid=[1, 2]),
    ],
)
def test_malformed_entry_error_names_utterance(tmp_path, corrupt_entry):
    batch = make_batch(tmp_path)
    corrupt_entry(batch[3][1])
    with pytest.raises(CorpusError, match="utterance utt3"):
        LoadInputsAndTargets()(batch)


@given(st.lists(st.from_regex(r"[ \t]?(-?[0-9]{1,18}[ \t]{1,2}){0,3}[0-9]{1,3} ?", fullmatch=True)))
def test_tokens_are_split_on_any_whitespace(texts):
    texts = ["7 8", *texts]
    load = LoadInputsAndTargets(load_input=False, sort_in_input_length=False)
    (ys,) = load([make_utterance("unused", tokens=text) for text in texts])
    assert [y.tolist() for y in ys] == [[int(n) for n in text.split()] for text in texts]


@pytest.mark.parametrize("mode", ["asr", "tts"])
def test_preprocessing_config_matches_espnet(tmp_path, mode):
    batch = make_batch(tmp_path, 2)
    path = tmp_path / "preprocess.yaml"
    path.write_text("process:\n  - type: utterance_cmvn\n")
    options = {"mode": mode, "preprocess_args": {"train": True}}
    expected = make_espnet_reader(preprocess_conf=str(path), **options)(batch)
    for conf in (path, {"process": [{"type": "utterance_cmvn"}]}):
        actual = LoadInputsAndTargets(preprocess_conf=conf, **options)(batch)
        torch.testing.assert_close(actual, expected)


def test_preprocessing_callable_receives_sorted_arrays_ids_and_arguments(tmp_path):
    def label_arrays(xs, uttids, train):
        return [(uttid, len(x), train) for x, uttid in zip(xs, uttids, strict=True)]

    batch = make_batch(tmp_path)
    (xs, ys), uttids = LoadInputsAndTargets()(batch, True)
    load = LoadInputsAndTargets(preprocess_conf=label_arrays, preprocess_args={"train": False})
    assert_same(load(batch), (label_arrays(xs, uttids, False), ys))


def test_cached_features_survive_file_deletion_and_edits(tmp_path):
    batch = make_batch(tmp_path, mode="vc")
    expected = LoadInputsAndTargets("vc")(batch)
    load = LoadInputsAndTargets("vc", keep_all_data_on_mem=True)
    unused_size = len(pickle.dumps(load))
    for _ in range(3):
        sources, targets, *_ = result = load(batch)
        assert_same(result, expected)
        for array in sources + targets:
            array[:] = 0
        for path in tmp_path.iterdir():
            path.unlink()
    assert len(pickle.dumps(load)) == unused_size


def test_subclass_overrides_match_espnet(tmp_path):
    def make_subclass_instance(base):
        class Custom(base):
            def _get_from_loader(self, filepath, filetype):
                try:
                    return super()._get_from_loader(filepath=filepath, filetype=filetype) + 1
                except NotImplementedError:
                    return self._loaders.setdefault(filepath, make_matrix(9, 3))

            def _create_batch_asr(self, x_feats_dict, y_feats_dict, uttid_list):
                columns, uttids = super()._create_batch_asr(x_feats_dict, y_feats_dict, uttid_list)
                return {**columns, "ids": uttids}, uttids

        return Custom()

    batch = make_batch(tmp_path)
    batch[1][1]["input"][0]["filetype"] = "mine"
    original = load_espnet_module("utils.io_utils").LoadInputsAndTargets
    assert_same(
        make_subclass_instance(LoadInputsAndTargets)(batch), make_subclass_instance(original)(batch)
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mode": "lm"}, "mode must be"),
        ({"mode": "tts", "use_second_target": True, "use_speaker_embedding": True}, "choose one"),
        ({"mode": "tts", "use_speaker_embedding": True}, "utt0.*speaker embedding"),
        ({"mode": "vc", "use_second_target": True}, "no second target"),
        ({"mode": "mt"}, "utt0.*second output"),
    ],
)
def test_invalid_options_raise(tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        LoadInputsAndTargets(**options)(make_batch(tmp_path))


def test_reading_imports_no_heavy_packages():
    code = (
        "import sys, chainer_compat.cli.check.errors; chainer_compat.LoadInputsAndTargets();"
        "sys.exit(bool({'torch', 'chainer', 'espnet', 'kaldiio'} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("values", [make_matrix(0), make_matrix().T, make_matrix() * 1j])
def test_cached_feature_keeps_shape_and_dtype(tmp_path, values):
    np.save(tmp_path / "a.npy", values)
    load = LoadInputsAndTargets(keep_all_data_on_mem=True)
    assert_same(load._get_from_loader(f"{tmp_path}/a.npy", "npy"), values)
