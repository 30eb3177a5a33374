"""Damaged loader states and snapshots: a working value or a ValueError, and promptly."""

import contextlib
import random
import time
import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import torch
from torch.utils.data import DistributedSampler, RandomSampler

from chainer_compat import ChainerDataLoader, load_snapshot
from tests.corpora import write_corpus
from tools.stress_checks.job import DIMENSIONS, TrainingJob, chainer

STATE_COUNT, FILE_COUNT = 6000, 1500
TIMEOUT_SECONDS = 5
BOUNDARY_VALUES = (
    -1,
    0,
    1,
    2,
    3,
    7,
    999,
    2**16,
    2**31,
    2**48,
    2**63,
    2**200,
    0.5,
    None,
    "",
    b"",
    [],
    {},
)
OPTIONS = (
    lambda: {"shuffle": True, "batch_size": 3},
    lambda: {"sampler": RandomSampler(range(20), generator=torch.Generator())},
    lambda: {"sampler": DistributedSampler(range(20), num_replicas=2, rank=0)},
)


def mutate_bytes(data: bytes, rng: random.Random) -> bytes:
    if rng.random() < 0.2:
        return data[: rng.randrange(len(data))]
    changed = bytearray(data)
    for _ in range(rng.choice((1, 1, 2, 8))):
        start = rng.randrange(len(changed))
        patch = rng.choice((rng.randbytes(1), b"\xff" * 4, b"\0" * 4, b"\xff\xff\xff\x7f"))
        changed[start : start + len(patch)] = patch
    return bytes(changed)


@contextlib.contextmanager
def record_outcome(outcomes: Counter, case: str) -> Iterator[None]:
    start = time.monotonic()
    try:
        yield
        outcomes["loaded"] += 1
    except ValueError:
        outcomes["rejected"] += 1
    except BaseException as error:
        raise AssertionError(f"{case}: {error!r}") from error
    assert time.monotonic() - start < TIMEOUT_SECONDS, f"{case} took too long"


def fuzz_states(rng: random.Random) -> Counter:
    outcomes: Counter = Counter()
    for _ in range(STATE_COUNT):
        options = rng.choice(OPTIONS)
        source, target = (ChainerDataLoader(range(20), **options()) for _ in range(2))
        for _ in range(rng.randrange(12)):
            next(source)
        if rng.random() < 0.5:
            next(iter(source))
        state, before = source.state_dict(), target.state_dict()
        for name in rng.sample(list(state), rng.choice((1, 1, 2, 4))):
            if isinstance(state[name], bytes):
                state[name] = mutate_bytes(state[name], rng)
            elif rng.random() < 0.1:
                del state[name]
            else:
                state[name] = rng.choice(BOUNDARY_VALUES)
        rejection_count = outcomes["rejected"]
        with record_outcome(outcomes, f"state {state!r:.600}"):
            target.load_state_dict(state)
        if outcomes["rejected"] > rejection_count:
            assert target.state_dict() == before, f"a rejected state changed the loader: {state}"
        else:
            assert all(0 <= next(target).max() < 20 for _ in range(12))
            with contextlib.suppress(ValueError):  # A loop may be checked only as it goes on.
                assert all(0 <= batch.max() < 20 for batch in target)
    return outcomes


def fuzz_file(path: Path, rng: random.Random) -> Counter:
    outcomes: Counter = Counter()
    original, expected = path.read_bytes(), load_snapshot(path)
    for number in range(FILE_COUNT):
        path.write_bytes(mutate_bytes(original, rng))
        with record_outcome(outcomes, f"{path.name}, variant {number}"):
            try:
                loaded = load_snapshot(path)
            except MemoryError as error:
                if path.suffix != ".h5":
                    raise
                # HDF5 has no checksum here, and allocates whatever a corrupt length field says.
                raise ValueError(error) from error
            if "model" in expected:
                torch.testing.assert_close(loaded["model"], expected["model"], rtol=0, atol=0)
    return outcomes


def run_check(directory: Path, seed: int) -> None:
    warnings.simplefilter("ignore")
    rng = random.Random(seed)
    print("loader states:", dict(fuzz_states(rng)))

    write_corpus(directory, "plain ark", count=12, dim=DIMENSIONS)
    job = TrainingJob(directory / "data.json", directory / "out", workers=0, epochs=1)
    job.run_to_completion()
    loader = ChainerDataLoader(range(20), **OPTIONS[1]())
    chainer.serializers.save_npz(str(directory / "snapshot.npz"), loader)
    chainer.serializers.save_hdf5(directory / "snapshot.h5", loader)
    for path in (job.list_snapshots()[-1], directory / "snapshot.npz", directory / "snapshot.h5"):
        print(f"{path.name}:", dict(fuzz_file(path, rng)))
