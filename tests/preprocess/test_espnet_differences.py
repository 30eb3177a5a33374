"""Steps that crash in ESPnet, or that repeat their random draws there."""

import io

import h5py
import kaldiio
import numpy as np
import pytest
import soundfile

from chainer_compat import ChainerDataLoader, TransformDataset
from chainer_compat.preprocess import PreprocessError
from tests.preprocess.support import (
    compute_cmvn_statistics,
    make_features,
    make_recording,
    make_transformation,
)


def test_global_cmvn_works_with_utterance_ids(tmp_path):
    x = make_features(500, 7)
    kaldiio.save_mat(str(tmp_path / "cmvn.ark"), compute_cmvn_statistics(x))
    step = {"type": "cmvn", "stats": tmp_path / "cmvn.ark", "norm_vars": True}
    [result] = make_transformation(step)([x], ["a"])
    np.testing.assert_allclose([result.mean(0), result.std(0)], [[0] * 7, [1] * 7], atol=1e-9)
    with pytest.raises(PreprocessError, match="give filetype: mat"):
        make_transformation(step | {"filetype": "ark"})


def test_cmvn_error_names_speaker_without_statistics(tmp_path):
    sums = {"ann": compute_cmvn_statistics(make_features(9, 7)), "mute": np.zeros((2, 8))}
    kaldiio.save_ark(str(tmp_path / "ark"), sums)
    (tmp_path / "utt2spk").write_text("a ann\r\n\r\nb bo\r\nc mute\r\n", "utf-8-sig")
    step = {"type": "cmvn", "stats": tmp_path / "ark", "filetype": "ark"}
    transform, x = (
        make_transformation(step | {"utt2spk": tmp_path / "utt2spk"}),
        make_features(9, 7),
    )
    np.testing.assert_allclose(transform(x, "a").mean(0), 0, atol=1e-9)
    for uttid, message in [("b", "for 'bo'"), ("c", "for 'mute'"), ("d", "no entry for 'd'")]:
        with pytest.raises(PreprocessError, match=message):
            transform(x, uttid)
    with pytest.raises(PreprocessError, match="give utt2spk"):
        make_transformation(step)(x, "a")


@pytest.mark.parametrize("size", [2, 10, 40, 150])
def test_truncated_statistics_raise_error(tmp_path, size):
    kaldiio.save_ark(str(ark := tmp_path / "ark"), dict.fromkeys(["ann", "bo"], np.ones((2, 8))))
    ark.write_bytes(ark.read_bytes()[:size])
    with pytest.raises(PreprocessError, match="ark: truncated"):
        make_transformation({"type": "cmvn", "stats": ark, "filetype": "ark"})


@pytest.mark.parametrize("filetype", ["list", "sound.hdf5"])
@pytest.mark.parametrize("length", [300, 1000, 2500])
def test_recorded_noise_is_added_at_listed_ratio(tmp_path, filetype, length):
    noise = np.resize(np.array([900, -900], np.int16), length)
    soundfile.write(wav := io.BytesIO(), noise, 16000, format="wav")
    if filetype == "list":
        (tmp_path / "a.wav").write_bytes(wav.getvalue())
        (tmp_path / "noises").write_text(f"a {tmp_path}/a.wav\n")
    else:
        with h5py.File(tmp_path / "noises", "w") as file:
            file["a"] = np.void(wav.getvalue())
    (tmp_path / "ratios").write_text("a -20\n")
    tables = {"utt2noise": tmp_path / "noises", "utt2ratio": tmp_path / "ratios"}
    transform = make_transformation({"type": "noise_injection", "filetype": filetype, **tables})
    x = np.full(1000, 500, np.int16)
    added = transform(x, "a", train=True) - x
    np.testing.assert_allclose(added, np.sign(added[0]) * np.resize([50, -50], 1000), rtol=1e-5)
    with pytest.raises(PreprocessError, match="no entry for 'b'"):
        transform(x, "b", train=True)


def test_multichannel_impulse_response_gives_multichannel_output(tmp_path):
    response = np.zeros((9, 2), np.int16)
    response[4, 0], response[5, 1] = 1, 2
    soundfile.write(tmp_path / "room.wav", response, 16000)
    (tmp_path / "rooms").write_text(f"a {tmp_path}/room.wav\n")
    x = make_recording(100)
    result = make_transformation({"type": "rir_convolve", "utt2rir": tmp_path / "rooms"})(x, "a")
    np.testing.assert_allclose(result.T, [x, [0, *(2.0 * x[:-1])]], atol=1e-3)


def test_speed_perturbation_resamples_each_channel_identically():
    x, step = make_recording(999, 2), {"type": "speed_perturbation", "lower": 1.1, "upper": 1.1}
    transform = make_transformation(step)
    assert np.array_equal(transform(x).T, [transform(channel) for channel in x.T])


def test_seed_option_applies_to_single_array_calls():
    step = {"type": "noise_injection", "seed": 3}
    runs = [
        [run(make_recording(9), "a") for _ in range(2)]
        for run in map(make_transformation, [step] * 2)
    ]
    assert np.array_equal(*runs) and not np.array_equal(*runs[0])


def test_perturbations_differ_by_epoch_and_resume_exactly_with_any_workers():
    names = ("speed_perturbation", "volume_perturbation", "noise_injection")
    transform = make_transformation(*({"type": name, "seed": 1} for name in names))

    def make_loader(workers):
        dataset = TransformDataset(
            [make_recording(99)] * 2, lambda x: transform([x], train=True)[0]
        )
        return ChainerDataLoader(dataset=dataset, batch_size=None, num_workers=workers)

    with make_loader(0) as uninterrupted, make_loader(2) as resumed:
        outputs = [uninterrupted.next().numpy().tobytes()]
        resumed.load_state_dict(uninterrupted.state_dict())
        outputs += [uninterrupted.next().numpy().tobytes() for _ in range(5)]
        assert [resumed.next().numpy().tobytes() for _ in range(5)] == outputs[1:]
    assert len(set(outputs)) == 6


@pytest.mark.parametrize(
    ("step", "message"),
    [
        ({"type": "bandpass_perturbation"}, "zeroes entire utterances"),
        (
            {"type": "fbank", "fs": 8000, "n_mels": 9, "n_fft": 256, "n_shift": 80, "fmin": 80},
            "ignores fmin",
        ),
    ],
)
def test_option_ignored_by_espnet_logs_warning(caplog, step, message):
    make_transformation(step)
    assert message in caplog.text
