"""Synthetic corpora in every file type, written by the libraries that recipes write them with."""

import functools
import io
import json
from collections.abc import Callable, Mapping
from pathlib import Path

import h5py
import kaldiio
import numpy as np
import soundfile

VOCABULARY_SIZE = 5000
SAMPLE_RATE = 16000
# Ranges of 10 ms frames: for voice commands and short turns, and for read speech.
SHORT_FRAMES, LONG_FRAMES = (50, 300), (800, 1600)

Arrays = Mapping[str, np.ndarray]


def _write_ark(stem: Path, arrays: Arrays, **options: object) -> list[str]:
    kaldiio.save_ark(f"{stem}.ark", arrays, scp=f"{stem}.scp", **options)
    return [line.split(None, 1)[1] for line in Path(f"{stem}.scp").read_text().splitlines()]


def _write_scp(stem: Path, arrays: Arrays) -> list[str]:
    _write_ark(stem, arrays)
    return [f"{stem}.scp:{key}" for key in arrays]


def _write_wav_ark(stem: Path, arrays: Arrays) -> list[str]:
    return _write_ark(stem, {key: (SAMPLE_RATE, samples) for key, samples in arrays.items()})


def _write_hdf5(stem: Path, arrays: Arrays, **options: object) -> list[str]:
    with h5py.File(f"{stem}.h5", "w") as file:
        for key, array in arrays.items():
            file.create_dataset(key, data=array, **options)
    return [f"{stem}.h5:{key}" for key in arrays]


def _write_sound_hdf5(stem: Path, arrays: Arrays, format: str) -> list[str]:
    encoded = {}
    for key, samples in arrays.items():
        file = io.BytesIO()
        soundfile.write(file, samples, SAMPLE_RATE, format=format)
        encoded[key] = np.void(file.getvalue())
    return _write_hdf5(stem, encoded)


def _write_npz(stem: Path, arrays: Arrays, save: Callable[..., None] = np.savez) -> list[str]:
    save(f"{stem}.npz", **arrays)
    return [f"{stem}.npz:{key}" for key in arrays]


def _write_files(stem: Path, arrays: Arrays, suffix: str) -> list[str]:
    paths = [f"{stem}.{key}.{suffix}" for key in arrays]
    for path, array in zip(paths, arrays.values(), strict=True):
        if suffix == "npy":
            np.save(path, array)
        else:
            soundfile.write(path, array, SAMPLE_RATE)
    return paths


# Each format's `filetype`, and a function that writes some arrays and returns their `feat`s.
FEATURE_FORMATS = {
    "compressed ark": ("mat", functools.partial(_write_ark, compression_method=2)),
    "plain ark": ("mat", _write_ark),
    "HDF5": ("hdf5", _write_hdf5),
    "CM2 ark": ("mat", functools.partial(_write_ark, compression_method=3)),
    "CM3 ark": ("mat", functools.partial(_write_ark, compression_method=5)),
    "text ark": ("mat", functools.partial(_write_ark, text=True)),
    "scp": ("scp", _write_scp),
    "gzip HDF5": ("hdf5", functools.partial(_write_hdf5, compression="gzip")),
    "npy": ("npy", functools.partial(_write_files, suffix="npy")),
    "npz": ("npz", _write_npz),
    "compressed npz": ("npz", functools.partial(_write_npz, save=np.savez_compressed)),
}
SOUND_FORMATS = {
    "WAV": ("sound", functools.partial(_write_files, suffix="wav")),
    "FLAC": ("sound", functools.partial(_write_files, suffix="flac")),
    "WAV in an ark": ("mat", _write_wav_ark),
    "WAV in HDF5": ("sound.hdf5", functools.partial(_write_sound_hdf5, format="wav")),
    "FLAC in HDF5": ("sound.hdf5", functools.partial(_write_sound_hdf5, format="flac")),
}
FORMATS = FEATURE_FORMATS | SOUND_FORMATS


def write_items(stem: Path, format: str, arrays: Arrays, name: str = "input1") -> dict[str, dict]:
    """Write `arrays` to paths that start with `stem`, and return a manifest item for each."""
    filetype, write = FORMATS[format]
    stem.parent.mkdir(parents=True, exist_ok=True)
    return {
        key: {"name": name, "feat": feat, "filetype": filetype, "shape": list(arrays[key].shape)}
        for key, feat in zip(arrays, write(stem, arrays), strict=True)
    }


def make_text_item(rng: np.random.Generator, length: int, name: str = "target1") -> dict:
    tokens = " ".join(map(str, rng.integers(1, VOCABULARY_SIZE - 1, length)))
    return {"name": name, "tokenid": tokens, "shape": [length, VOCABULARY_SIZE]}


def write_corpus(
    directory: Path,
    format: str,
    count: int,
    frames: tuple[int, int] = SHORT_FRAMES,
    dim: int = 83,
    shards: int = 8,
    seed: int = 0,
) -> dict[str, dict]:
    """Write an ASR corpus and its data.json, and return the utterances."""
    rng = np.random.default_rng(seed)
    utterances = {}
    for shard, indices in enumerate(np.array_split(range(count), min(shards, count))):
        lengths = {f"utt{n:07}": int(rng.integers(*frames, endpoint=True)) for n in indices}
        arrays = {
            key: (rng.standard_normal(length * SAMPLE_RATE // 100) * 500).astype(np.int16)
            if format in SOUND_FORMATS
            else rng.standard_normal((length, dim), np.float32)
            for key, length in lengths.items()
        }
        for key, item in write_items(directory / f"feats.{shard}", format, arrays).items():
            utterances[key] = {
                "input": [item],
                "output": [make_text_item(rng, lengths[key] // 20 + 1)],
            }
    (directory / "data.json").write_text(json.dumps({"utts": utterances}, indent=4))
    return utterances


def write_mode_corpus(
    directory: Path, mode: str, count: int, frames: tuple[int, int] = SHORT_FRAMES, dim: int = 80
) -> dict[str, dict]:
    """Write a corpus for `mode`. In tts and vc, the second input is a speaker embedding."""
    utterances = write_corpus(directory, "compressed ark", count, frames, dim)
    rng = np.random.default_rng(1)
    if mode in ("tts", "vc"):
        speakers = {key: rng.standard_normal(512, np.float32) for key in utterances}
        for key, item in write_items(
            directory / "xvector", "plain ark", speakers, "input2"
        ).items():
            utterances[key]["input"].append(item | {"filetype": "vec"})
    if mode == "vc":
        targets = write_corpus(directory / "target", "compressed ark", count, frames, dim, seed=1)
        for key, entry in targets.items():
            utterances[key]["output"] = [entry["input"][0] | {"name": "target1"}]
    if mode == "mt":
        for entry in utterances.values():
            length = entry["input"].pop()["shape"][0] // 18 + 1
            entry["output"].append(make_text_item(rng, length, "target2"))
    (directory / "data.json").write_text(json.dumps({"utts": utterances}, indent=4))
    return utterances
