"""States saved by released versions, each with the batches that followed it."""

import itertools
import json
from pathlib import Path

import pytest

from chainer_compat import TransformDataset
from chainer_compat.samplers import CustomBatchSampler, SaveableDataLoader
from tests.loader.samplers import SAMPLER_OPTIONS, SIZE
from tests.loader.support import NoisyDataset, NoisyIterableDataset, draw_noise, make_loader


def read_first_id(batch):
    return (batch[0][0], *draw_noise())


def make_saveable_loader(**options):
    return SaveableDataLoader(NoisyDataset(SIZE), collate_fn=list, **options)


LOADERS = {
    **{
        name: lambda name=name: make_loader(SIZE, **SAMPLER_OPTIONS[name]())
        for name in SAMPLER_OPTIONS
    },
    "batch list": lambda: make_loader(
        TransformDataset([[(f"u{n}", {})] for n in range(70)], read_first_id), shuffle=True
    ),
    "iterable": lambda: make_loader(NoisyIterableDataset(SIZE), batch_size=2, num_workers=2),
    "neural_sp": lambda: make_loader(
        SIZE, batch_sampler=CustomBatchSampler({"xlen": range(SIZE)}, False, 2, shuffle_bucket=True)
    ),
    "saveable": lambda: make_saveable_loader(batch_size=2, shuffle=True),
    "saveable with a sampler": lambda: make_saveable_loader(
        **SAMPLER_OPTIONS["shuffles in place"]()
    ),
}
RECORDS = {
    f"version {version}, {name}": record
    for version in (1, 2)
    for name, record in json.loads(
        Path(__file__).with_name(f"state_v{version}.json").read_text()
    ).items()
}


@pytest.mark.parametrize("record", RECORDS.values(), ids=RECORDS)
def test_stored_state_resumes_with_recorded_batches(record):
    state = {k: bytes.fromhex(v) if isinstance(v, str) else v for k, v in record["state"].items()}
    loader = LOADERS[record["loader"]]()
    loader.load_state_dict(state)
    if "next_loops" in record:
        actual, expected = [list(loader), list(loader)], record["next_loops"]
    else:
        expected = record["next_batches"]
        actual = list(itertools.islice(iter(loader.next, None), len(expected)))
    assert json.loads(json.dumps(actual)) == expected
