import re
import struct

import kaldi_native_io as native
import kaldiio
import numpy as np
import pytest
import soundfile

from chainer_compat.corpus import CorpusError
from tests.corpus.support import assert_same, read_feature
from tests.originals import load_espnet_module

SAMPLES = np.random.default_rng(0).integers(-32768, 32768, (3000, 2)).astype(np.int16)
MONO = SAMPLES[:, 0]


@pytest.mark.parametrize("samples", [SAMPLES, MONO], ids=["stereo", "mono"])
@pytest.mark.parametrize(
    ("format", "subtype"),
    [
        *[("WAV", subtype) for subtype in ("PCM_16", "PCM_24", "PCM_U8", "ULAW", "IMA_ADPCM")],
        *[(format, "PCM_16") for format in ("WAVEX", "FLAC", "NIST", "AIFF", "RF64", "AU", "W64")],
        ("OGG", "VORBIS"),
    ],
)
def test_sound_matches_soundfile(tmp_path, samples, format, subtype):
    soundfile.write(tmp_path / "a", samples, 16000, subtype, format=format)
    assert_same(
        read_feature(tmp_path / "a", "sound"), soundfile.read(tmp_path / "a", dtype="int16")[0]
    )


@pytest.mark.parametrize("subtype", ["FLOAT", "DOUBLE"])
@pytest.mark.parametrize("scale", [32768, 1], ids=["unit", "16-bit"])
def test_float_wav_keeps_signal_on_either_scale(tmp_path, subtype, scale):
    soundfile.write(tmp_path / "a.wav", SAMPLES / scale, 16000, subtype)
    assert_same(read_feature(tmp_path / "a.wav", "sound"), SAMPLES)


def test_float_peaks_are_clipped_and_nan_raises(tmp_path):
    soundfile.write(tmp_path / "a.wav", np.array([1.0, -1.2, 0.5]), 16000, "FLOAT")
    assert read_feature(tmp_path / "a.wav", "sound").tolist() == [32767, -32768, 16384]
    soundfile.write(tmp_path / "a.wav", np.array([0.5, np.nan]), 16000, "FLOAT")
    with pytest.raises(CorpusError, match="nan"):
        read_feature(tmp_path / "a.wav", "sound")


@pytest.mark.parametrize("subtype", ["PCM_16", "PCM_24"])
@pytest.mark.parametrize("size", [0, 0x7FFFF000, 0xFFFFFFFF])
def test_streamed_wav_is_read_to_end(tmp_path, subtype, size):
    soundfile.write(tmp_path / "a.wav", MONO, 16000, subtype)
    data = bytearray((tmp_path / "a.wav").read_bytes())
    for offset in (4, data.index(b"data") + 4):
        struct.pack_into("<I", data, offset, size)
    (tmp_path / "a.wav").write_bytes(data)
    assert_same(read_feature(tmp_path / "a.wav", "sound"), MONO)


def test_tags_after_empty_recording_are_not_samples(tmp_path):
    soundfile.write(tmp_path / "a.wav", MONO[:0], 16000)
    with (tmp_path / "a.wav").open("ab") as file:
        file.write(b"LIST\4\0\0\0INFO")
    assert_same(read_feature(tmp_path / "a.wav", "sound"), MONO[:0])


def test_streamed_flac_without_length_raises(tmp_path):
    soundfile.write(tmp_path / "a.flac", MONO, 16000)
    data = bytearray((tmp_path / "a.flac").read_bytes())
    data[22:26] = bytes(4)  # The number of samples.
    (tmp_path / "a.flac").write_bytes(data)
    with pytest.raises(CorpusError, match="gives no length"):
        read_feature(tmp_path / "a.flac", "sound")


def test_empty_format_chunk_raises(tmp_path):
    (tmp_path / "a.wav").write_bytes(b"RIFF\x14\0\0\0WAVEfmt \0\0\0\0data\0\0\0\0")
    with pytest.raises(CorpusError, match="no format chunk"):
        read_feature(tmp_path / "a.wav", "sound")


def test_chunks_around_samples_are_skipped(tmp_path):
    soundfile.write(tmp_path / "a.wav", MONO, 16000)
    extra_chunk = b"note\3\0\0\0abc\0"
    data = (tmp_path / "a.wav").read_bytes().replace(
        b"data", extra_chunk + b"data", 1
    ) + extra_chunk
    (tmp_path / "a.wav").write_bytes(data)
    assert_same(read_feature(tmp_path / "a.wav", "sound"), MONO)


@pytest.mark.parametrize(
    "format", ["WAV", "WAVEX", "FLAC", "NIST", "AIFF", "RF64", "AU", "W64", "OGG"]
)
@pytest.mark.parametrize("truncated_size", [0, 30, 3000, -100])
def test_truncated_sound_raises(tmp_path, format, truncated_size):
    path = tmp_path / "a.snd"
    soundfile.write(path, MONO, 16000, format=format)
    path.write_bytes(path.read_bytes()[:truncated_size])
    with pytest.raises(CorpusError, match=r"utt-a.*a\.snd"):
        read_feature(path, "sound")


def test_wav_in_kaldi_ark_is_read(tmp_path):
    with native.WaveWriter(f"ark,scp:{tmp_path}/a.ark,{tmp_path}/a.scp") as writer:
        for key in ("a", "b"):
            samples = native.FloatMatrix(np.ascontiguousarray(SAMPLES.T, np.float32))
            writer.write(key, native.WaveData(16000, samples))
    assert_same(read_feature(f"{tmp_path}/a.ark:2"), SAMPLES)
    assert_same(read_feature(f"{tmp_path}/a.ark:2[10:19]"), SAMPLES[10:20])
    assert_same(read_feature(f"{tmp_path}/a.scp:b", "scp"), SAMPLES)


@pytest.mark.parametrize("write_function", [None, "soundfile"])
def test_wav_in_kaldiio_ark_is_read(tmp_path, write_function):
    recordings = {"a": (16000, MONO), "b": (16000, SAMPLES)}
    kaldiio.save_ark(f"{tmp_path}/a.ark", recordings, write_function=write_function)
    assert_same(read_feature(f"{tmp_path}/a.ark:2"), MONO)


def test_sound_in_espnet_hdf5_is_read(tmp_path):
    with load_espnet_module("utils.io_utils").SoundHDF5File(f"{tmp_path}/a.flac.h5", "w") as file:
        file["a"] = (SAMPLES, 16000)
    assert_same(read_feature(f"{tmp_path}/a.flac.h5:a", "sound.hdf5"), SAMPLES)


def write_with_header(path, subtype, **fields):
    """Write a WAV, then add each of `fields` to its header field; `[value]` replaces the field."""
    soundfile.write(path, MONO, 16000, subtype)
    data = bytearray(path.read_bytes())
    offsets = {"riff": 4, "byte_rate": data.index(b"fmt ") + 16, "data": data.index(b"data") + 4}
    for field, change in fields.items():
        (old,) = struct.unpack_from("<I", data, offsets[field])
        new = change[0] if isinstance(change, list) else old + change
        struct.pack_into("<I", data, offsets[field], new)
    path.write_bytes(data)


@pytest.mark.parametrize("filetype", ["sound", "mat"])
@pytest.mark.parametrize("subtype", ["PCM_16", "PCM_24"])
@pytest.mark.parametrize(
    "fields",
    [
        {"data": 1},
        {"data": 36, "riff": 36},
        {"data": 44, "riff": 8},
        {"riff": 5000},
        {"byte_rate": 70_000},
        {"byte_rate": -16_000},
        {"riff": [0xFFFFFFFF], "data": 1 << 20},
        {"riff": [0], "data": 1 << 20},
    ],
)
def test_inexact_wav_header_loses_no_samples(tmp_path, filetype, subtype, fields):
    write_with_header(tmp_path / "a.wav", subtype, **fields)
    assert_same(read_feature(tmp_path / "a.wav", filetype), MONO)


def write_floats(path, peak, seed=0):
    samples = np.random.default_rng(seed).uniform(-peak, peak, 2000).astype(np.float32)
    soundfile.write(path, samples, 16000, "FLOAT")
    return samples


@pytest.mark.parametrize("peak", [2, 7, 9])
def test_quiet_float_wav_on_int16_scale_is_not_amplified(tmp_path, peak):
    write_floats(tmp_path / "a.wav", peak)
    expected = soundfile.read(tmp_path / "a.wav", dtype="int16")[0]
    assert_same(read_feature(tmp_path / "a.wav", "sound"), expected)


@pytest.mark.parametrize("other_path", ["a/{}.wav", "{}/a.wav"], ids=["same directory", "siblings"])
@pytest.mark.parametrize("other_peaks", [[], [3000], [3000] * 5, [0.9, 3000]])
def test_float_wav_scale_is_independent_of_other_files(tmp_path, other_path, other_peaks):
    (tmp_path / "a").mkdir()
    samples = write_floats(tmp_path / "a/a.wav", 0.4)
    for index, peak in enumerate(other_peaks):
        (path := tmp_path / other_path.format(index)).parent.mkdir(exist_ok=True)
        write_floats(path, peak)
    assert_same(
        read_feature(tmp_path / "a/a.wav", "sound"), np.rint(samples * 32768).astype(np.int16)
    )


ID3_TAG = b"ID3\3\0\0\0\0\1\4" + bytes(132)


def make_mp3_frames(path, rate, mode="CONSTANT"):
    """Return the frames of noise and then silence. The first holds the Xing header."""
    samples = np.concatenate([MONO // 4] * 5 + [MONO * 0] * 15)
    soundfile.write(path, samples, rate, bitrate_mode=mode, compression_level=0.5)
    data = path.read_bytes()
    return re.findall(rb"(?s)%s.[\xc0-\xcf].*?(?=%s.\xc4|\Z)" % (data[:2], data[:2]), data)


@pytest.mark.parametrize("rate", [8000, 22050, 44100])
@pytest.mark.parametrize("has_header", [True, False])
def test_mp3_is_read_completely_or_raises(tmp_path, rate, has_header):
    path = tmp_path / "a.mp3"
    data = ID3_TAG + b"".join(make_mp3_frames(path, rate)[not has_header :])
    path.write_bytes(data + b"TAG" + bytes(125))
    with soundfile.SoundFile(path) as sound:
        assert_same(read_feature(path, "sound"), sound.read(dtype="int16"))
    path.write_bytes(data[:-30])
    with pytest.raises(CorpusError, match=r"a\.mp3: truncated"):
        read_feature(path, "sound")


def test_mp3_truncated_between_frames_raises(tmp_path):
    path = tmp_path / "a.mp3"
    path.write_bytes(b"".join(make_mp3_frames(path, 16000)[:-3]))
    with pytest.raises(CorpusError, match="truncated: the header claims"):
        read_feature(path, "sound")


@pytest.mark.parametrize("is_joined", [False, True], ids=["no header", "two joined"])
def test_mp3_with_misestimated_length_raises(tmp_path, is_joined):
    path = tmp_path / "a.mp3"
    frames = make_mp3_frames(path, 16000, "VARIABLE")
    path.write_bytes(b"".join(frames * 2 if is_joined else frames[1:]))
    with pytest.raises(CorpusError, match="convert it to WAV"):
        read_feature(path, "sound")
