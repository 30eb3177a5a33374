"""The model that `bench_language_model` gives to ESPnet's trainer, which also takes the timings."""

import json
import os
import re
import statistics
import time
from pathlib import Path

import torch
from espnet.nets.lm_interface import LMInterface

STEP_SECONDS = 0.02
STEP_COUNT = 150


class SleepingModel(LMInterface, torch.nn.Module):
    """Sleeps for each step, as the CPU does while a GPU works. After the last, it exits."""

    def __init__(self, n_vocab, args):
        torch.nn.Module.__init__(self)
        self.weight = torch.nn.Parameter(torch.ones(1))
        self.results_path = Path(args.outdir, "timings.json")
        self.results, self.gaps, self.step_end = {}, [], None

    def forward(self, inputs, targets):
        if self.step_end is None:
            self.results["first_step"] = time.time()
            self.results["cpu_seconds"] = time.process_time()
            # Unlike `ru_maxrss`, VmHWM does not include the parent's memory before the exec.
            peak = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
            self.results["peak_megabytes"] = int(peak[1]) / 1024
        else:
            self.gaps.append(time.perf_counter() - self.step_end)
        if len(self.gaps) == STEP_COUNT:
            self.results["gap_milliseconds"] = statistics.median(self.gaps) * 1000
            self.results_path.write_text(json.dumps(self.results))
            os._exit(0)
        outputs = self.weight * 1, torch.ones(1), torch.ones(1)
        time.sleep(STEP_SECONDS)
        self.step_end = time.perf_counter()
        return outputs
