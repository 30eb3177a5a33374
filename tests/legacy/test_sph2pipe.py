"""sph2pipe, against libsndfile's SPHERE reader and a shorten encoder written here."""

import numpy as np
import pytest
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st

from chainer_compat.legacy.setup.tools.shorten import decode_shorten
from chainer_compat.legacy.setup.tools.sph2pipe import main

PCM16, MULAW = 5, 8


def encode_unsigned(value, width):
    return "0" * (value >> width) + f"{value % (1 << width) | 1 << width:b}"


def encode_signed(values, width):
    return "".join(encode_unsigned(2 * v if v >= 0 else -2 * v - 1, width + 1) for v in values)


def encode_parameter(value):
    return encode_unsigned(value.bit_length(), 2) + encode_unsigned(value, value.bit_length())


def encode_block(order, residuals):
    return encode_unsigned(order, 2) + encode_unsigned(9, 3) + encode_signed(residuals, 9)


def encode_stream(commands, block_size, sample_type=PCM16, channel_count=1, mean_count=0):
    header = (sample_type, channel_count, block_size, 0, mean_count, 0)
    bits = "".join([*map(encode_parameter, header), *commands, encode_unsigned(4, 2)])
    bits += "0" * (-len(bits) % 32)
    return b"ajkg\x02" + int(bits, 2).to_bytes(len(bits) // 8)


def decode_to_lists(data):
    return [channel.tolist() for channel in decode_shorten(data)]


@pytest.mark.parametrize(
    ("subtype", "endian"),
    [("PCM_16", "LITTLE"), ("PCM_16", "BIG"), ("ULAW", "FILE"), ("ALAW", "FILE")],
)
@pytest.mark.parametrize(
    ("options", "selection"),
    [
        ("", np.s_[:]),
        ("-c 2 -s 100:", np.s_[100:, 1:]),
        ("-p -c 1 -t 0.25:0.5", np.s_[2000:4000, :1]),
    ],
)
def test_main_matches_libsndfile(tmp_path, subtype, endian, options, selection):
    samples = np.arange(-32768, 32768, 4, dtype=np.int16).reshape(-1, 2)
    soundfile.write(tmp_path / "a.sph", samples, 8000, subtype, endian, "NIST")
    main(["-f", "wav", *options.split(), str(tmp_path / "a.sph"), str(tmp_path / "a.wav")])
    expected = soundfile.read(tmp_path / "a.sph", dtype="int16")[0][selection]
    actual, sample_rate = soundfile.read(tmp_path / "a.wav", dtype="int16", always_2d=True)
    assert sample_rate == 8000 and np.array_equal(actual, expected)


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.lists(st.integers(0, 3), min_size=1, max_size=5), st.integers(1, 9), st.integers(1, 2))
def test_decode_shorten_inverts_differences(orders, block_size, channel_count):
    shape = (channel_count, len(orders) * block_size)
    samples = np.random.default_rng(block_size).integers(-32768, 32768, shape)
    commands = [
        encode_block(
            order, np.diff([0] * order + channel, order)[index * block_size :][:block_size]
        )
        for index, order in enumerate(orders)
        for channel in samples.tolist()
    ]
    data = encode_stream(commands, block_size, channel_count=channel_count)
    assert decode_to_lists(data) == samples.tolist()


def test_decode_shorten_applies_mean_prediction_shift_and_silence():
    prediction = encode_unsigned(7, 2) + encode_unsigned(3, 3) + encode_unsigned(1, 2)
    commands = [
        encode_block(0, [10, 30]),
        encode_block(0, [1, -9]),
        prediction + encode_signed([16], 5) + encode_signed([2, -3], 3),
        encode_unsigned(6, 2) + encode_unsigned(2, 2) + encode_block(0, [1, 2]),
        encode_unsigned(5, 2) + encode_parameter(1) + encode_unsigned(8, 2),
    ]
    data = encode_stream(commands, block_size=2, mean_count=1)
    assert decode_to_lists(data) == [[10, 30, 21, 11, 16, 14, 16, 20, 0]]


def test_main_expands_shortened_mulaw(tmp_path):
    header = b"NIST_1A\n   1024\nchannel_count -i 1\nsample_rate -i 8000\n"
    header += b"sample_coding -s27 ulaw,embedded-shorten-v2.00\nend_head\n"
    stream = encode_stream([encode_block(0, [0, -1, 1, -2, 127, -128])], 6, MULAW)
    (tmp_path / "a.sph").write_bytes(header.ljust(1024) + stream)
    main(["-f", "wav", str(tmp_path / "a.sph"), str(tmp_path / "a.wav")])
    samples = soundfile.read(tmp_path / "a.wav", dtype="int16")[0]
    assert samples.tolist() == [0, 0, 8, -8, 32124, -32124]

    (tmp_path / "a.sph").write_bytes(header.ljust(1024) + stream[:-8])
    with pytest.raises(SystemExit, match=r"a\.sph: the shorten stream is truncated"):
        main(["-f", "wav", str(tmp_path / "a.sph")])


def test_main_names_file_that_is_not_sphere(tmp_path):
    (tmp_path / "a.wav").write_bytes(b"RIFF")
    with pytest.raises(SystemExit, match=r"a\.wav: expected a SPHERE file"):
        main(["-f", "wav", str(tmp_path / "a.wav")])
