"""Runs a script without Chainer, in forks of one process, which saves seconds of imports.

Each line of stdin is a JSON list: the script, its argument, and the number of training batches
after which it receives SIGTERM. The response is the exit status.
"""

import contextlib
import importlib
import json
import multiprocessing
import runpy
import signal
import sys

import torch

import chainer_compat

sys.modules["chainer"] = None  # Python then treats the package as not installed.
PRELOADED_MODULES = ("chainer_compat.porting", "espnet.nets.pytorch_backend.e2e_asr_conformer")


def run_script(script, argument, stop_batch_count):
    batch_count = 0

    def count_batch(module, inputs):
        nonlocal batch_count
        if type(module).__name__ == "E2E" and module.training:
            batch_count += 1
            if batch_count == stop_batch_count:
                signal.raise_signal(signal.SIGTERM)

    torch.nn.modules.module.register_module_forward_pre_hook(count_batch)
    sys.argv, sys.stdout = [script, argument], sys.stderr
    runpy.run_path(script, run_name="__main__")


if __name__ == "__main__":
    chainer_compat.enable()
    with contextlib.redirect_stdout(sys.stderr):
        for module in PRELOADED_MODULES:
            importlib.import_module(module)
    torch.optim.SGD([torch.zeros(1)])  # The first optimizer imports much of torch.
    for line in sys.stdin:
        fork = multiprocessing.get_context("fork").Process(target=run_script, args=json.loads(line))
        fork.start()
        fork.join()
        print(fork.exitcode, flush=True)
