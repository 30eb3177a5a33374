"""Corrupt feature files and malformed `feat` strings give the correct value or a clear error.

Each matrix that our reader accepts is compared with Kaldi's result. Kaldi never reads a file that
we reject, since it trusts the sizes in a header.
"""

import random
import struct
import time
from pathlib import Path

import kaldi_native_io
import kaldiio
import numpy as np

from chainer_compat import LoadInputsAndTargets, PadConverter
from chainer_compat.corpus import CorpusError
from tests.corpora import FORMATS, write_corpus, write_items

FILE_CASES, FEAT_CASES = 40_000, 40_000
SECONDS_PER_CASE = 5

INTEGERS = (0, 1, -1, 2, 255, 65535, 10**6, 2**30, 2**31 - 1, -(2**31))
WORDS = [struct.pack("<i", n) for n in INTEGERS]
WORDS += [struct.pack("<f", x) for x in (np.nan, np.inf, 3e38, -3e38, 1e-45)]
WORDS += [b"\0B", b"FM ", b"DM ", b"FV ", b"CM ", b"CM2 ", b"CM3 ", b"\4", b"PKL", b"NPY", b"AUDIO"]
WORDS += [
    b"RIFF",
    b"data",
    b"fmt ",
    b"[",
    b"]",
    b"\n",
    b" ",
    b"|",
    b"nan",
    b"1e99",
    b"-",
    b"(",
    b"'",
]
FRAGMENTS = [
    *":[],|-/ \n\0.",
    "",
    "0",
    "1",
    "11",
    "9" * 30,
    "9" * 5000,
    "²",
    "٣",
    "\udc80",
    "\ud800",
]


def try_load_feature(load: LoadInputsAndTargets, feat: str, filetype: str) -> np.ndarray | None:
    """Return the feature, or None for a clear error. Fail on anything else."""
    item = {"name": "input1", "feat": feat, "filetype": filetype}
    batch = [("the-utterance", {"input": [item], "output": [{"name": "target1", "tokenid": "1"}]})]
    start = time.monotonic()
    try:
        (values,), _ = load(batch)
    except CorpusError as error:
        assert "the-utterance" in str(error) and (feat in str(error) or not feat), str(error)
        values = None
    assert time.monotonic() - start < SECONDS_PER_CASE, "too slow"
    if values is not None and values.dtype.kind != "c" and values.size < 10**6:
        with np.errstate(all="ignore"):
            padded, _, _ = PadConverter().load_and_convert(load, batch)
            np.testing.assert_array_equal(padded[0], values.astype(np.float32))
    return values


def mutate_bytes(data: bytes, rng: random.Random) -> bytes:
    mutant = bytearray(data)
    for _ in range(rng.choice((1, 1, 2, 4))):
        # Headers come first in most formats.
        at = rng.randrange(min(len(mutant), rng.choice((48, 160, 1 << 20))) + 1)
        word = rng.choice(WORDS) if rng.random() < 0.6 else rng.randbytes(1)
        match rng.randrange(8):
            case 0:
                del mutant[at:]
            case 1:
                del mutant[at : at + rng.randint(1, 8)]
            case 2:
                mutant[at:at] = word
            case _:
                mutant[at : at + len(word)] = word
    return bytes(mutant)


def make_seeds(directory: Path) -> list[tuple[str, str, Path, bytes]]:
    """Return the feat, filetype, path and content of one small file of each kind."""
    items = []
    for number, format in enumerate(FORMATS):
        utterances = write_corpus(directory / str(number), format, 1, (9, 9), 3)
        items += [entry["input"][0] for entry in utterances.values()]
    arrays = [np.ones((4, 3)), np.ones(5), np.ones(5, np.float32), np.arange(5, dtype=np.int32)]
    for number, array in enumerate(arrays):
        items += write_items(directory / f"more{number}", "plain ark", {"a": array}).values()
    for function, value in [("numpy", arrays[0]), ("soundfile", (8000, arrays[1] / 2))]:
        kaldiio.save_ark(f"{directory}/{function}.ark", {"a": value}, write_function=function)
        items.append({"feat": f"{directory}/{function}.ark:2", "filetype": "mat"})
    paths = [Path(item["feat"].partition(":")[0]) for item in items]
    return [
        (item["feat"], item["filetype"], path, path.read_bytes())
        for item, path in zip(items, paths, strict=True)
    ]


def compare_with_kaldi(values: np.ndarray, feat: str) -> None:
    is_double = values.dtype == np.float64
    reader = kaldi_native_io.DoubleMatrix if is_double else kaldi_native_io.FloatMatrix
    expected = reader.read(feat).numpy()
    # Near float32's limit, Kaldi's products overflow where this package's do not.
    if np.isfinite(expected).all():
        np.testing.assert_allclose(
            values, expected, rtol=0, atol=1e-6 * np.abs(expected).max() + 1e-37
        )


def fuzz_files(seeds: list, rng: random.Random) -> int:
    load = LoadInputsAndTargets()
    compared = 0
    for _ in range(FILE_CASES):
        feat, filetype, path, original = rng.choice(seeds)
        data = mutate_bytes(original, rng)
        path.unlink()  # Truncating instead would have the file system flush each version.
        path.write_bytes(data)
        try:
            values = try_load_feature(load, feat, filetype)
            if values is None or filetype != "mat" or values.ndim != 2 or not values.size:
                continue
            if data[int(feat.rpartition(":")[2]) :].startswith(b"\0B"):
                compare_with_kaldi(values, feat)
                compared += 1
        except Exception as error:
            raise AssertionError(f"{filetype} {feat} holding {data[:200]!r}: {error!r}") from error
    return compared


def fuzz_feats(seeds: list, rng: random.Random) -> int:
    load = LoadInputsAndTargets()
    ranges = 0
    for _ in range(FEAT_CASES):
        feat, filetype, _, _ = rng.choice(seeds)
        if filetype == "mat" and rng.random() < 0.3:
            check_range(load, feat, *(rng.randint(-1, 10) for _ in range(2)))
            ranges += 1
            continue
        feat += rng.choice(("", "[1:2]", "[1:2,0:1]"))
        for _ in range(rng.randint(1, 3)):
            at = len(feat) - rng.randrange(14)
            feat = feat[:at] + rng.choice(FRAGMENTS) + feat[at + rng.randrange(3) :]
        try:
            try_load_feature(load, feat, rng.choice((filetype, filetype, rng.choice(seeds)[1])))
        except Exception as error:
            raise AssertionError(f"{feat!r:.300}: {error!r:.300}") from error
    return ranges


def check_range(load: LoadInputsAndTargets, feat: str, first: int, last: int) -> None:
    original, part = (
        try_load_feature(load, feat, "mat"),
        try_load_feature(load, f"{feat}[{first}:{last}]", "mat"),
    )
    assert original is not None, feat
    if 0 <= first <= min(last, len(original)) and last < len(original) + 3:  # As Kaldi allows.
        assert np.array_equal(part, original[first : last + 1]), f"{feat}[{first}:{last}]"
    else:
        assert part is None, f"{feat}[{first}:{last}] was accepted"


def run_check(directory: Path, seed: int) -> None:
    rng = random.Random(seed)
    seeds = make_seeds(directory)
    assert fuzz_feats(seeds, rng), "no range was tried"
    assert fuzz_files(seeds, rng), "nothing was compared with Kaldi"
