"""Config files, custom steps, in-place writes and error messages of `Transformation`."""

import json
import pickle
import random
import subprocess
import sys

import numpy as np
import pytest
import yaml

from chainer_compat.preprocess import PreprocessError, Transformation
from chainer_compat.preprocess.transformation import is_using_espnet_steps, switch_to_espnet_steps
from tests.originals import load_espnet_module
from tests.preprocess.support import (
    ESPNET_SPEC_AUGMENT,
    make_features,
    make_recording,
    make_transformation,
)

FBANK = {"type": "fbank", "fs": 16000, "n_mels": 40, "n_fft": 512, "n_shift": 160}


class RecordingStep:
    def __init__(self, offset=0):
        self.offset, self.calls = offset, []

    def __call__(self, x, uttid=None, train=None):
        self.calls.append((uttid, train, result := x + self.offset))
        return result


def call_seeded(function, *args, **kwargs):
    random.seed(0)
    np.random.seed(0)
    return function(*args, **kwargs)


@pytest.mark.parametrize("dump", [yaml.safe_dump, json.dumps])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_config_file_is_read_in_any_encoding_with_crlf(tmp_path, dump, encoding):
    config = {"process": [{"type": "utterance_cmvn", "std_floor": 1e-3}]}
    (tmp_path / "conf").write_text(dump(config) + "\n", encoding, newline="\r\n")
    assert Transformation(tmp_path / "conf").conf == config


def test_numeric_option_is_converted_from_yaml_string(tmp_path):
    (tmp_path / "conf").write_text("process: [{type: utterance_cmvn, std_floor: 1e-3}]")
    assert Transformation(tmp_path / "conf").functions[0].std_floor == 0.001


def test_custom_step_gets_arguments_and_its_result_is_not_overwritten():
    custom_step = {"type": f"{__name__}:RecordingStep", "offset": 1}
    transform = make_transformation(
        {"type": "delta"}, custom_step, {"type": "time_mask"}, custom_step
    )
    [result] = call_seeded(transform.apply, [np.ones((50, 2))], ["a"], {"train": True}, owned=True)
    [(uttid, train, step_result)] = transform.functions[1].calls
    assert (uttid, train) == ("a", True)
    np.testing.assert_allclose(step_result, np.tile([2, 2, 1, 1, 1, 1], (50, 1)))
    assert set(result[:, 0]) == {1, 3}


def test_wpe_and_sparse_image_warp_use_espnet_classes():
    warp = make_transformation({"type": "time_warp", "mode": "sparse_image_warp"}).functions[0]
    assert type(warp).__module__ == "espnet.transform.spec_augment"
    assert (
        type(make_transformation({"type": "wpe"}).functions[0]).__module__ == "espnet.transform.wpe"
    )


def test_transformation_runs_without_espnet_or_optional_libraries():
    blocked_modules = ["espnet", "librosa", "scipy", "PIL", "kaldiio", "torch"]
    steps = [{"type": "speed_perturbation"}, FBANK, {"type": "delta"}, *ESPNET_SPEC_AUGMENT]
    script = f"""
import sys; sys.modules.update(dict.fromkeys({blocked_modules}))
import numpy, chainer_compat.preprocess as preprocess
print(preprocess.Transformation({{"process": {steps}}})(numpy.ones(16000), train=True).shape)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "(101, 120)\n"


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "step",
    [
        {"type": "time_warp", "max_time_warp": 9},
        {"type": "freq_mask"},
        {"type": "time_mask", "replace_with_zero": False},
        {"type": "spec_augment", "inplace": False},
        {"type": "utterance_cmvn", "norm_vars": True},
        {"type": "utterance_cmvn", "norm_vars": True, "norm_means": False},
        {"type": "cmvn", "stats": {None: np.ones((2, 41), np.float32)}},
        {"type": "bandpass_perturbation", "axes": [1]},
        {"type": "delta"},
    ],
    ids=lambda step: step["type"],
)
def test_inputs_are_modified_only_if_owned_with_same_result(step, dtype):
    transform, x = make_transformation(step), make_features(200, 40, dtype=dtype)
    before = x.copy()
    expected = call_seeded(transform, x, train=True)
    assert np.array_equal(x, before)
    read_only = np.frombuffer(x.tobytes(), dtype).reshape(x.shape)
    for array in (x.copy(), read_only):
        [result] = call_seeded(transform.apply, [array], None, {"train": True}, owned=True)
        assert result.dtype == expected.dtype and np.array_equal(result, expected)
    column_major = call_seeded(transform, np.asfortranarray(x), train=True)
    np.testing.assert_allclose(column_major, expected, atol=1e-5)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_inplace_steps_return_input_array(dtype):
    x = make_features(200, 40, dtype=dtype)
    assert make_transformation(*ESPNET_SPEC_AUGMENT)(x, train=True) is x


def test_deltas_are_written_to_allocated_arrays():
    padded = np.zeros((2, 9, 6), np.float32)

    def allocate_rows(shapes, dtype):
        return [row[: shape[0]] for row, shape in zip(padded, shapes, strict=True)]

    xs, transform = (
        [make_features(9, 2), make_features(4, 2)],
        make_transformation({"type": "delta"}),
    )
    transform.apply(xs, None, {}, allocate=allocate_rows)
    assert np.array_equal(padded[1], np.pad(transform(xs)[1], ((0, 5), (0, 0))))


def test_mask_options_can_change_through_kwargs():
    transform = make_transformation({"type": "time_mask"})
    transform.functions[0].kwargs["n_mask"] = 0
    assert transform(np.ones((50, 3)), train=True).all()


def test_transformation_gives_same_result_after_pickling():
    transform = make_transformation({"type": "speed_perturbation"}, FBANK, *ESPNET_SPEC_AUGMENT)
    copies = transform, pickle.loads(pickle.dumps(transform))
    assert np.array_equal(*(call_seeded(item, make_recording(9000), train=True) for item in copies))


@pytest.mark.parametrize("shape", [(0, 5), (1, 5), (3, 1), (40, 2, 5)])
def test_masks_wider_than_features_give_finite_results(shape):
    transform = make_transformation(
        {"type": "utterance_cmvn"}, {"type": "delta"}, *ESPNET_SPEC_AUGMENT
    )
    for result in transform([make_features(*shape)] * 20, train=True):
        assert result.shape == (shape[0], 3 * shape[1], *shape[2:]) and np.isfinite(result).all()


@pytest.mark.parametrize(
    ("step", "message"),
    [
        ({"type": "time_msk"}, r"step 2 \(time_msk\): unknown type; .* time_mask"),
        ({"type": "time_mask", "F": 3}, "unknown option 'F'; the options are T, n_mask"),
        ({"type": "identity", "F": 3}, "unknown option 'F'; it takes none"),
        ({"type": "stft"}, "give a value for n_fft and n_shift"),
        ({"T": 3}, "step 2 has no type"),
        ("delta", "step 2 has no type"),
        ({"type": "time_mask", "T": 0.2}, "T must be an integer, not 0.2"),
        ({"type": "time_mask", "T": -1}, "T must be at least 0"),
        ({"type": "time_warp", "mode": "pil"}, "unknown warp mode 'pil'"),
        ({"type": "delta", "window": 51}, "at most 100"),
        ({"type": "no_such_module:Step"}, "cannot import no_such_module:Step"),
        ({"type": "cmvn", "stats": "nowhere.ark"}, "nowhere.ark: no such file"),
        ({"type": "cmvn", "stats": "x", "filetype": "scp"}, "filetype must be"),
        ({"type": "channel_selector", "eval_channel": "first"}, "not 'first'"),
        (FBANK | {"win_length": 600}, "win_length must be from 1 to n_fft"),
        (FBANK | {"window": "povey"}, "unknown window 'povey'"),
    ],
)
def test_invalid_step_error_names_file_and_step(tmp_path, step, message):
    (tmp_path / "conf").write_text(json.dumps({"process": [{"type": "delta"}, step]}))
    with pytest.raises(PreprocessError, match=f"^{tmp_path}/conf: .*{message}"):
        Transformation(tmp_path / "conf")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "list of steps under 'process'"),
        ("process: [", "not valid YAML"),
        ("process: !!python/object/apply:list [[]]", "not valid YAML"),
        ("{process: [], mode: parallel}", "unknown mode 'parallel'"),
    ],
)
def test_invalid_config_file_raises_error(tmp_path, text, message):
    (tmp_path / "conf").write_text(text)
    with pytest.raises(PreprocessError, match=message):
        Transformation(tmp_path / "conf")


@pytest.mark.parametrize(
    ("step", "x", "message"),
    [
        ({"type": "freq_mask"}, make_recording(99), r"expected \(frames, bins\)"),
        ({"type": "delta"}, make_recording(99), r"expected \(frames, bins\)"),
        ({"type": "time_warp"}, make_recording(999, 2), "floating point"),
        (FBANK, make_recording(0), "the recording is empty"),
        (FBANK, np.full(999, np.nan), "not finite"),
        (
            {"type": "channel_selector", "train_channel": 2},
            make_recording(9, 2),
            "no channel 2 among 2",
        ),
        ({"type": "cmvn", "stats": {None: np.ones((2, 9))}}, make_features(4, 7), "8 bins, not 7"),
    ],
)
def test_invalid_input_error_names_utterance(step, x, message):
    with pytest.raises(PreprocessError, match=f"step 1 .*utterance odd: .*{message}"):
        make_transformation(step)([x], ["odd"], train=True)


def test_spec_augment_requires_train_argument():
    with pytest.raises(PreprocessError, match="pass train=True or train=False"):
        make_transformation(*ESPNET_SPEC_AUGMENT)(make_features(50, 40))


def test_switch_to_espnet_steps_gives_bitwise_equal_results():
    steps = [FBANK, {"type": "utterance_cmvn"}, {"type": "delta"}, *ESPNET_SPEC_AUGMENT]
    original = load_espnet_module("transform.transformation").Transformation({"process": steps})
    builtin, x = make_transformation(*steps), make_recording(20_000)
    assert not np.array_equal(
        call_seeded(builtin, x, train=True), call_seeded(original, x, train=True)
    )
    switch_to_espnet_steps()
    assert np.array_equal(call_seeded(builtin, x, train=True), call_seeded(original, x, train=True))
    assert is_using_espnet_steps()
