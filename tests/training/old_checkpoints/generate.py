"""Write this directory's checkpoint for the running Python and torch: `python generate.py`.

Run it with torch 1.0 to 1.5, on Python 2.7 or later. It needs no GPU.
"""

import argparse
import os
import sys

import numpy as np
import torch


def make_contents():
    """Return the checkpoint's contents. The tests call this too, for the expected values."""
    model = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2))
    for parameter in model.parameters():
        values = torch.arange(parameter.numel(), dtype=torch.float32)
        parameter.data.copy_(values.view_as(parameter) / 4)
    base = torch.arange(12, dtype=torch.float64).view(3, 4)
    dtypes = ("uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64")
    return {
        "model": model.state_dict(),
        "trainer": {
            "updater/iteration": np.asarray(150),
            "extensions/LogReport/_log": np.asarray(b'[{"loss": 1.5}]'.decode()),
            "extensions/snapshot/best_value": np.asarray(None),
        },
        "shared": {"base": base, "transposed": base.t(), "slice": base[1:, ::2]},
        "dtypes": {name: torch.tensor([1, 2, 3]).to(getattr(torch, name)) for name in dtypes},
        "empty": torch.zeros(0, 3),
        "expanded": torch.ones(1).expand(2, 3),
        "parameter": torch.nn.Parameter(torch.ones(2)),
        "frozen": torch.nn.Parameter(torch.ones(2), requires_grad=False),
        "numpy": {
            "scalars": [np.float32(0.1), np.int64(-3), np.bool_(True)],
            "fortran": np.asfortranarray(np.arange(600, dtype=np.float32).reshape(20, 30) - 9.5),
            "big_endian": np.arange(3).astype(">i4"),
            "empty": np.zeros((0, 2)),
            "dtype": np.dtype("float32"),
        },
        "args": argparse.Namespace(lr=0.5, char_list=["<blank>", b"\xe3\x81\x82".decode("utf-8")]),
        "plain": [None, True, 2**70, -1.5, (1, (2,)), {3}, "text" * 100],
    }


def tag_storage(storage):
    """Tag float32 storages as cuda:0 and float64 ones as cuda:1, as training on GPUs would."""
    return {"FloatStorage": "cuda:0", "DoubleStorage": "cuda:1"}.get(type(storage).__name__)


if __name__ == "__main__":
    torch.serialization.register_package(0, tag_storage, lambda storage, location: None)
    name = "torch" + torch.__version__[:3] + "_python" + sys.version[:3] + ".pt"
    torch.save(make_contents(), os.path.join(os.path.dirname(os.path.abspath(__file__)), name))
