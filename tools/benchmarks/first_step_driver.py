"""The model that `bench_first_step` gives to ESPnet's trainer, which also takes the timings."""

import contextlib
import json
import os
import re
import time
from pathlib import Path

import torch
from espnet.nets.asr_interface import ASRInterface


class ExitingModel(ASRInterface, torch.nn.Module):
    """Reports the costs up to its first step, and exits."""

    subsample = (1,)

    def __init__(self, idim, odim, args):
        from espnet.nets.pytorch_backend.e2e_asr import Reporter

        torch.nn.Module.__init__(self)
        self.weight = torch.nn.Parameter(torch.ones(1))
        self.reporter = Reporter()

    def forward(self, features, lengths, targets):
        report_and_exit()


def report_and_exit():
    results = {"first_step": time.time(), "cpu_seconds": sum(os.times()[:4])}
    # Unlike `ru_maxrss`, VmHWM does not include the parent's memory before the exec.
    kilobytes = _read_kilobytes("self/status", "VmHWM")
    for path in Path("/proc/self/task").glob("*/children"):
        for pid in path.read_text().split():  # A worker adds the pages that it does not share.
            with contextlib.suppress(OSError):  # It has exited.
                kilobytes += _read_kilobytes(f"{pid}/smaps_rollup", "Private_Dirty")
    print(json.dumps(results | {"peak_megabytes": kilobytes / 1024}), flush=True)
    os._exit(0)


def _read_kilobytes(path, field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc", path).read_text())[1])
