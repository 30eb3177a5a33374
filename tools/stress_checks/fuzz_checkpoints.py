"""Mutated checkpoints load as readable values or raise ValueError, without a crash or a hang.

Random bytes mostly break the pickle's syntax, so half of the cases mutate whole instructions.
"""

import io
import pickletools
import random
import warnings
from argparse import Namespace
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import torch

from chainer_compat.training.snapshot import file_formats
from tests.training.checkpoints import OLD_FILES
from tools.stress_checks.fuzz_state import mutate_bytes, record_outcome

CASE_COUNT = 3000


def split_instructions(data: bytes) -> tuple[bytes, list[tuple[str, bytes]], bytes]:
    """Return the bytes before the contents pickle, its (opcode, bytes) pairs, and the rest."""
    file = io.BytesIO(data)
    for _ in range(4):
        operations = [(opcode.name, offset) for opcode, _, offset in pickletools.genops(file)]
    ends = [offset for _, offset in operations[1:]] + [file.tell()]
    pairs = [(name, data[start:end]) for (name, start), end in zip(operations, ends, strict=True)]
    return data[: operations[0][1]], pairs, data[file.tell() :]


def mutate_instructions(instructions: list[tuple[str, bytes]], rng: random.Random) -> bytes:
    encoded = [data for _, data in instructions]
    for _ in range(rng.choice((1, 1, 2, 4))):
        index = rng.randrange(len(encoded))
        same_opcode = [data for name, data in instructions if name == instructions[index][0]]
        integer = b"\x8a\x09" + rng.choice((-1, 2**31, 2**62, 2**64)).to_bytes(
            9, "little", signed=True
        )
        other = rng.choice(instructions)[1]
        replacements = (*rng.choices(same_opcode, k=4), integer, other, other + encoded[index], b"")
        encoded[index] = rng.choice(replacements)
    return b"".join(encoded)


def read_all_elements(value: Any, visited_ids: set[int]) -> None:
    """Dereference every array, so that an invalid pointer or bound crashes this process."""
    if id(value) in visited_ids:
        return
    visited_ids.add(id(value))
    children: Any = ()
    if isinstance(value, torch.Tensor):
        assert value.untyped_storage().nbytes() < 10**4, "a storage is larger than the file"
        if value.numel() < 10**6:
            value.detach().clone()
    elif isinstance(value, np.ndarray):
        value.tobytes()
        children = value.flat if value.dtype.hasobject else ()
    elif isinstance(value, dict | Namespace):
        children = (value if isinstance(value, dict) else vars(value)).values()
    elif isinstance(value, list | tuple):
        children = value
    for child in children:
        read_all_elements(child, visited_ids)


def fuzz_checkpoint(original: Path, path: Path, rng: random.Random) -> Counter:
    outcomes: Counter = Counter()
    data = original.read_bytes()
    prefix, instructions, suffix = split_instructions(data)
    for index in range(CASE_COUNT):
        mutated = (
            mutate_bytes(data, rng)
            if index % 2
            else prefix + mutate_instructions(instructions, rng) + suffix
        )
        path.write_bytes(mutated)
        with record_outcome(outcomes, f"{original.name}, variant {index}"):
            try:
                read_all_elements(file_formats.read_contents(path), set())
            except file_formats.CorruptFileError:
                outcomes["of which damaged"] += 1
                assert mutated != data, "an intact file is reported as damaged"
                raise
            except ValueError:
                assert not data.startswith(mutated), "a truncated file is not reported as damaged"
                raise
            assert mutated == data or not data.startswith(mutated), "a truncated file loaded"
    return outcomes


def run_check(directory: Path, seed: int) -> None:
    warnings.simplefilter("ignore")
    rng = random.Random(seed)
    for original in OLD_FILES:
        print(f"{original.name}:", dict(fuzz_checkpoint(original, directory / "snapshot", rng)))
