"""Each step type makes ESPnet's random draws and gives ESPnet's results."""

import h5py
import kaldiio
import numpy as np
import pytest
import soundfile
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from tests.preprocess.support import (
    ESPNET_SPEC_AUGMENT,
    compute_cmvn_statistics,
    make_features,
    make_recording,
)

seeds = st.integers(0, 2**32 - 1)
lengths = st.lists(st.integers(1, 30) | st.integers(1, 400), min_size=1, max_size=5)
floats = st.sampled_from([np.float32, np.float32, np.float64])
channels = st.sampled_from([(), (), (1,), (3,)])
few_examples = settings(max_examples=25)


def build_step_strategy(type_name, required=None, **optional):
    fixed = {"type": st.just(type_name), **(required or {})}
    return st.fixed_dictionaries(fixed, optional=optional)


masking = {"inplace": st.booleans(), "replace_with_zero": st.booleans()}
counts = st.integers(0, 4)
spec_augments = st.one_of(
    build_step_strategy("time_warp", max_time_warp=st.integers(1, 90), inplace=st.booleans()),
    build_step_strategy("time_warp", {"max_time_warp": st.integers(1, 6)}, inplace=st.booleans()),
    build_step_strategy("freq_mask", F=st.integers(1, 30), n_mask=counts, **masking),
    build_step_strategy("time_mask", T=st.integers(1, 120), n_mask=counts, **masking),
    build_step_strategy(
        "spec_augment",
        max_time_warp=st.integers(1, 40),
        max_freq_width=st.integers(1, 30),
        max_time_width=st.integers(1, 120),
        n_freq_mask=counts,
        n_time_mask=counts,
        **masking,
    ),
    build_step_strategy("identity"),
)


@settings(max_examples=200)
@given(st.lists(spec_augments, min_size=1, max_size=4), lengths, st.integers(30, 83), floats, seeds)
def test_spec_augment_matches_espnet(espnet, steps, lengths, bins, dtype, seed):
    xs = [make_features(length, bins, seed=seed + length, dtype=dtype) for length in lengths]
    espnet.assert_matches(steps, xs, seed, train=True)


@pytest.mark.parametrize("train", [True, False])
def test_default_config_matches_espnet_on_long_utterances(espnet, train):
    xs = [
        make_features(length, 83, seed=length) + 10 for length in (30_000, *range(3000, 10, -150))
    ]
    espnet.assert_matches(ESPNET_SPEC_AUGMENT, xs, train=train)


@few_examples
@given(st.integers(1, 4), st.integers(0, 3), lengths, channels, floats)
def test_deltas_match_espnet(espnet, window, order, lengths, channels, dtype):
    xs = [make_features(length, 7, *channels, dtype=dtype) for length in lengths]
    espnet.assert_matches([{"type": "delta", "window": window, "order": order}], xs)


@few_examples
@given(st.booleans(), st.booleans(), lengths, channels, floats)
def test_utterance_cmvn_matches_espnet(espnet, means, variances, lengths, channels, dtype):
    xs = [make_features(length + 9, *channels, 7, dtype=dtype) for length in lengths]
    steps = [{"type": "utterance_cmvn", "norm_means": means, "norm_vars": variances}]
    espnet.assert_matches(steps, xs, tolerance=1e-5)


@pytest.fixture(scope="module")
def cmvn_files(tmp_path_factory):
    """Return the options for each form of statistics, with matching utterance ids."""
    directory = tmp_path_factory.mktemp("cmvn")
    sums = {
        name: compute_cmvn_statistics(make_features(50, 7, seed=n))
        for n, name in enumerate(["ann", "bo"])
    }
    kaldiio.save_mat(str(directory / "global"), sums["ann"])
    np.save(directory / "global.npy", sums["ann"].astype(np.float32))
    kaldiio.save_ark(str(directory / "ark"), sums)
    kaldiio.save_ark(str(directory / "text"), sums, text=True)
    with h5py.File(directory / "h5", "w") as file:
        file.update(sums)
    (directory / "utt2spk").write_text("u1 bo\nu2 ann\n")
    (directory / "spk2utt").write_text("ann u0 u2\nbo u1\n")
    return [
        ({"stats": f"{directory}/global"}, None),
        ({"stats": f"{directory}/global.npy", "filetype": "npy"}, None),
        ({"stats": f"{directory}/ark", "filetype": "ark"}, ["bo", "ann"]),
        ({"stats": f"{directory}/text", "filetype": "ark"}, ["bo", "ann"]),
        ({"stats": f"{directory}/ark", "filetype": "ark", "utt2spk": f"{directory}/utt2spk"}, "u1"),
        ({"stats": f"{directory}/h5", "filetype": "hdf5", "spk2utt": f"{directory}/spk2utt"}, "u2"),
    ]


@given(st.data(), st.booleans(), st.booleans(), st.booleans(), floats)
def test_cmvn_matches_espnet(espnet, cmvn_files, data, means, variances, reverse, dtype):
    options, uttids = data.draw(st.sampled_from(cmvn_files))
    reverse &= not espnet.is_old  # Before 0.8, ESPnet reversed in the wrong order.
    options = {**options, "norm_means": means, "norm_vars": variances, "reverse": reverse}
    xs = [make_features(length, 7, dtype=dtype) for length in (1, 20)]
    espnet.assert_matches([{"type": "cmvn", **options}], xs, uttids=uttids)


@st.composite
def draw_framing(draw):
    n_fft = draw(st.sampled_from([64, 255, 400, 512, 1024]))
    return {
        "n_fft": n_fft,
        "n_shift": draw(st.integers(8, 200)),
        "win_length": draw(st.none() | st.integers(n_fft // 2, n_fft)),
        "window": draw(st.sampled_from(["hann", "hamming", "blackman", "boxcar", "bartlett"])),
    }


def assume_regular_padding(framing, sample_count):
    """Exclude inputs for which current librosa, unlike 0.7, pads the last frame incorrectly.

    It reflects only the last `n_fft // 2` samples if the last frame is centred on the end and is
    the only frame that needs padding there, so the last sample of that frame is wrong.
    """
    assume(sample_count % framing["n_shift"] or 2 * framing["n_shift"] < framing["n_fft"])


samples = st.integers(1024, 30_000)
mel_bands = st.fixed_dictionaries(
    {"fs": st.sampled_from([8000, 16000, 22050]), "n_mels": st.sampled_from([1, 23, 40, 80])},
    optional={"fmin": st.integers(0, 300), "fmax": st.integers(3000, 4000), "eps": st.just(1.0)},
)


@few_examples
@given(
    draw_framing(), samples, channels, st.booleans(), st.sampled_from([None, "constant", "edge"])
)
def test_stft_matches_espnet(espnet, framing, samples, channels, center, pad_mode):
    assume_regular_padding(framing, samples)
    options = {"center": center, **framing, **({"pad_mode": pad_mode} if pad_mode else {})}
    espnet.assert_matches([{"type": "stft", **options}], [make_recording(samples, *channels)])


@few_examples
@given(draw_framing(), samples | st.integers(2, 300), channels)
def test_spectrogram_matches_espnet(espnet, framing, samples, channels):
    assume_regular_padding(framing, samples)
    espnet.assert_matches(
        [{"type": "spectrogram", **framing}], [make_recording(samples, *channels)]
    )


@few_examples
@given(draw_framing(), mel_bands, samples, channels)
def test_fbank_matches_espnet(espnet, framing, bands, samples, channels):
    assume_regular_padding(framing, samples)
    xs = [
        make_recording(samples, *channels),
        np.zeros(2000, np.int16),
        make_recording(samples) / 32768,
    ]
    espnet.assert_matches([{"type": "fbank", **framing, **bands}], xs, tolerance=2e-4)


@few_examples
@given(draw_framing(), mel_bands, samples, channels)
def test_stft2fbank_matches_espnet(espnet, framing, bands, samples, channels):
    assume_regular_padding(framing, samples)
    steps = [
        {"type": "stft", **framing},
        {"type": "stft2fbank", "n_fft": framing["n_fft"], **bands},
    ]
    espnet.assert_matches(steps, [make_recording(samples, *channels)], tolerance=2e-4)


@few_examples
@given(st.sampled_from([64, 512]), st.integers(8, 32), st.booleans(), st.booleans(), channels)
def test_istft_matches_espnet(espnet, n_fft, shift, is_shorter, center, channels):
    options = {"n_shift": shift, "win_length": n_fft - 9 if is_shorter else None, "center": center}
    spectra = make_features(40, *channels, n_fft // 2 + 1, 2).view(np.complex64)[..., 0]
    espnet.assert_matches(
        [{"type": "istft", "window": "hamming", **options}], [spectra], tolerance=1e-5
    )


@few_examples
@given(st.sampled_from(["random", 0]), st.integers(-1, 2), channels, st.booleans(), seeds)
def test_channel_selector_matches_espnet(espnet, channel, axis, channels, train, seed):
    steps = [{"type": "channel_selector", "train_channel": channel, "axis": axis}]
    espnet.assert_matches(steps, [make_features(9, *channels)] * 4, seed, train=train)


@few_examples
@given(st.sampled_from(["kaiser_best", "kaiser_fast"]), st.booleans(), samples, seeds)
def test_speed_perturbation_matches_espnet(espnet, res_type, keep_length, samples, seed):
    options = {"res_type": res_type, "keep_length": keep_length, "lower": 0.7, "upper": 1.4}
    steps = [{"type": "speed_perturbation", **options}]
    espnet.assert_matches(
        steps, [make_recording(samples // 4), make_recording(9)], seed, tolerance=1e-5
    )


@few_examples
@given(
    build_step_strategy(
        "volume_perturbation", lower=st.just(0.5), upper=st.just(3), dbunit=st.booleans()
    )
    | build_step_strategy(
        "noise_injection", lower=st.just(-30), upper=st.just(1), dbunit=st.booleans()
    ),
    channels,
    st.booleans(),
    seeds,
)
def test_volume_and_white_noise_match_espnet(espnet, step, channels, train, seed):
    espnet.assert_matches(
        [step], [make_recording(500, *channels), make_recording(90)], seed, train=train
    )


@few_examples
@given(
    build_step_strategy("bandpass_perturbation", axes=st.lists(st.integers(-1, 2))), channels, seeds
)
def test_bandpass_perturbation_matches_espnet(espnet, step, channels, seed):
    spectra = make_features(9, *channels, 17, 2).view(np.complex64)[..., 0]
    espnet.assert_matches([step], [spectra, make_features(5, 17)], seed, train=True)


@pytest.mark.parametrize("type_name", ["speed_perturbation", "volume_perturbation"])
def test_perturbation_matches_espnet_with_utt2ratio(espnet, tmp_path, type_name):
    (tmp_path / "ratios").write_text("a 0.9\nb 1.0\nc 1.1\n")
    steps = [{"type": type_name, "utt2ratio": str(tmp_path / "ratios")}]
    espnet.assert_matches(steps, [make_recording(4000)] * 3, 0, ["c", "a", "b"], tolerance=1e-5)


@pytest.mark.parametrize("shape", [(1,), (200,), (301,), (900,), (2, 100)])
def test_rir_convolve_matches_espnet(espnet, tmp_path, shape):
    soundfile.write(tmp_path / "room.wav", (make_features(*shape) * 100).astype(np.int16), 16000)
    (tmp_path / "rooms").write_text(f"a {tmp_path}/room.wav\n")
    steps = [{"type": "rir_convolve", "utt2rir": str(tmp_path / "rooms")}]
    espnet.assert_matches(steps, [make_recording(500)], uttids=["a"], train=True)


def test_complete_front_end_matches_espnet(espnet):
    steps = [
        {"type": "channel_selector"},
        {"type": "volume_perturbation"},
        {"type": "noise_injection"},
        {"type": "fbank", "fs": 16000, "n_mels": 80, "n_fft": 512, "n_shift": 160},
        {"type": "utterance_cmvn", "norm_vars": True},
        {"type": "delta"},
        *ESPNET_SPEC_AUGMENT,
    ]
    xs = [make_recording(samples, 2, seed=samples) for samples in (40_000, 16_000, 3000)]
    espnet.assert_matches(steps, xs, tolerance=1e-3, train=True)
