"""From data.json to a batch list, and each count of make_batchset, beside ESPnet."""

import gc
import json
import multiprocessing
import pickle
import random
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import msgspec
import psutil

from chainer_compat.batching import make_batchset
from chainer_compat.corpus.manifest import load_manifest
from tests.originals import load_espnet_module
from tools.benchmarks.harness import compare_times, report_costs

LARGE, SMALL = 200_000, 2_000
MEGABYTE = 1e6
RECIPE = {"batch_size": 32, "max_length_in": 800, "max_length_out": 150}
COUNTS = {
    "seq": RECIPE,
    "seq, sortagrad": RECIPE | {"shortest_first": True},
    "seq, swap_io": RECIPE | {"swap_io": True},
    "bin": {"batch_bins": 3_000_000},
    "bin, legacy_budget": {"batch_bins": 3_000_000, "legacy_budget": True},
    "frame": {"batch_frames_in": 20_000},
    "frame, tiny batches": {"batch_frames_inout": 2_500},
}

espnet = load_espnet_module("utils.training.batchfy")


def write_corpus(path: Path, utterances: int, word_mark: str) -> Path:
    """Write entries like those of ESPnet's LibriSpeech recipe, laid out as its scripts do."""
    rng = random.Random(0)
    words = ["".join(rng.choices("ETAOINSHRDLU", k=rng.randint(2, 8))) for _ in range(5000)]
    utts = {}
    for number in range(utterances):
        frames = rng.randint(100, 1600)
        tokens = rng.choices(range(len(words)), k=frames // 35 + rng.randint(0, 6))
        speaker = rng.randrange(9000)
        ark = f"/corpora/librispeech/asr1/dump/train/deltafalse/feats.{number % 32}.ark"
        source = {"feat": f"{ark}:{rng.randrange(10**9)}", "name": "input1", "shape": [frames, 83]}
        target = {
            "name": "target1",
            "shape": [len(tokens), len(words) + 2],
            "text": " ".join(words[token] for token in tokens),
            "token": " ".join(word_mark + words[token] for token in tokens),
            "tokenid": " ".join(map(str, tokens)),
        }
        entry = {"input": [source], "output": [target], "utt2spk": str(speaker)}
        utts[f"{speaker}-{rng.randrange(200_000)}-{number:06d}"] = entry
    compact = msgspec.json.encode({"utts": utts}, order="sorted")
    path.write_bytes(msgspec.json.format(compact, indent=4))
    return path


def make_manifest_batches(path: Path) -> object:
    return make_batchset(load_manifest(path), **RECIPE)


def make_espnet_batches(path: Path) -> object:
    return espnet.make_batchset(json.loads(path.read_bytes())["utts"], **RECIPE)


def make_msgspec_batches(path: Path) -> object:
    return espnet.make_batchset(msgspec.json.decode(path.read_bytes())["utts"], **RECIPE)


CONTENDERS = {
    "ours": make_manifest_batches,
    "ESPnet": make_espnet_batches,
    "ESPnet with msgspec": make_msgspec_batches,
}


def measure_costs(contender: str, path: Path) -> tuple[float, float, float]:
    """Return the seconds taken, and the megabytes of resident memory kept and at the peak."""
    process = psutil.Process()
    before = process.memory_info().rss
    Path("/proc/self/clear_refs").write_text("5")  # Forgets the peak so far.
    start = time.perf_counter()
    batches = CONTENDERS[contender](path)
    seconds = time.perf_counter() - start
    gc.collect()
    kept = process.memory_info().rss - before
    peak = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 - before
    del batches
    return seconds, kept / MEGABYTE, peak / MEGABYTE


def measure_in_new_processes(
    path: Path, contenders: list[str], rounds: int = 3
) -> list[dict[str, float]]:
    """Return the median time, kept memory and peak memory of each way, as at a recipe's start."""
    samples: dict[str, list[tuple[float, ...]]] = {contender: [] for contender in contenders}
    for contender in contenders * rounds:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            samples[contender].append(pool.submit(measure_costs, contender, path).result())
    return [
        {
            contender: statistics.median(sample[kind] for sample in samples[contender])
            for contender in contenders
        }
        for kind in range(3)
    ]


def time_loading(directory: Path) -> None:
    for name, word_mark in (("ASCII", ""), ("word pieces", "\N{LOWER ONE EIGHTH BLOCK}")):
        path = write_corpus(directory / "large.json", LARGE, word_mark)
        case = f"{LARGE:,} utterances, {name}"
        seconds, kept, peak = measure_in_new_processes(
            path, list(CONTENDERS)[: 3 if word_mark else 2]
        )
        report_costs(f"data.json to batches: {case}", seconds, min_ratio=8)
        report_costs("  memory kept", kept, "MB", min_ratio=8)
        report_costs("  memory at the peak", peak, "MB")

    tenth = write_corpus(directory / "tenth.json", LARGE // 10, word_mark)
    tenth_seconds, tenth_kept, _ = measure_in_new_processes(tenth, ["ours"])
    for name, unit, large, small in (
        ("time", "s", seconds, tenth_seconds),
        ("memory kept", "MB", kept, tenth_kept),
    ):
        costs = small | {"ten times the utterances": large["ours"]}
        report_costs(f"{name} for {LARGE // 10:,} utterances", costs, unit)

    small_path = write_corpus(directory / "small.json", SMALL, word_mark)
    utf16_path = directory / "utf16.json"
    utf16_path.write_text(tenth.read_text("utf-8"), "utf-16")
    for case, path in ((f"{SMALL:,}", small_path), (f"{LARGE // 10:,} in UTF-16", utf16_path)):
        contenders = {
            contender: partial(CONTENDERS[contender], path) for contender in ("ours", "ESPnet")
        }
        compare_times(f"data.json to batches: {case}", contenders)


def time_counts(path: Path) -> None:
    data = json.loads(path.read_bytes())["utts"]
    for name, options in COUNTS.items():
        espnet_options = {key: value for key, value in options.items() if key != "legacy_budget"}
        compare_times(
            f"make_batchset, dict of {len(data):,}: {name}",
            {
                "ours": partial(make_batchset, data, **options),
                "ESPnet": partial(espnet.make_batchset, data, **espnet_options),
            },
            min_ratio=2,
            rounds=3 if len(data) == LARGE else 9,
        )


def time_reading(path: Path) -> None:
    """Measure a batch list's pickled size, and the time to read one batch's entries from `path`."""
    lazy = make_batchset(load_manifest(path), 32)
    plain = list(make_batchset(load_manifest(path), 32))
    sizes = {"ours": len(pickle.dumps(lazy)), "lists": len(pickle.dumps(plain))}
    report_costs(
        "batch list sent to a spawned worker", {k: v / MEGABYTE for k, v in sizes.items()}, "MB"
    )
    start = time.perf_counter()
    batches = sum(1 for _ in lazy)
    microseconds = (time.perf_counter() - start) / batches * 1e6
    report_costs("reading a batch's 32 entries from a manifest", {"ours": microseconds}, "us")


def run_suite(directory: Path) -> None:
    time_loading(directory)
    time_counts(directory / "small.json")
    time_counts(directory / "large.json")
    time_reading(directory / "tenth.json")
