"""Runs ESPnet's programs in forks of one process, which saves seconds of imports for each.

The server reads one JSON request per line, and responds with the fork's pid and its exit status.
"""

import contextlib
import importlib
import json
import os
import runpy
import sys
import traceback

import matplotlib.figure
import matplotlib.pyplot
import torch

TASKS = ("asr", "lm", "mt", "st", "tts", "vc")
PRELOADED_MODULES = (
    *(f"espnet.{task}.pytorch_backend.{task}" for task in TASKS),
    *(f"espnet.nets.pytorch_backend.e2e_{task}_transformer" for task in TASKS),
    "espnet.nets.pytorch_backend.e2e_asr",
)


def run_request(request):
    os.setpgid(0, 0)
    output = os.open(request["output"], os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    os.dup2(output, 1)
    os.dup2(output, 2)
    try:
        if "--ngpu 2" in " ".join(request["arguments"]):
            path = os.path.join(os.path.dirname(__file__), "fake_gpus.py")
            runpy.run_path(path)["install_fake_gpus"]()
        importlib.import_module(f"espnet.bin.{request['program']}").main(request["arguments"])
    except SystemExit as exit:
        return exit.code or 0
    except BaseException:
        traceback.print_exc()
        return 1
    finally:
        sys.stdout.flush()
    return 0


def serve_requests():
    responses = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # ESPnet prints while it is imported.
    for module in PRELOADED_MODULES:
        with contextlib.suppress(ModuleNotFoundError):  # Old releases lack some.
            importlib.import_module(module)
    torch.optim.SGD([torch.zeros(1)])  # The first optimizer imports much of torch.
    # Drawing would take most of the time.
    matplotlib.figure.Figure.savefig = matplotlib.figure.Figure.tight_layout = lambda *_, **__: None
    for line in sys.stdin:
        if (pid := os.fork()) == 0:
            os._exit(run_request(json.loads(line)))
        print(pid, file=responses)
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), file=responses)


if __name__ == "__main__":
    serve_requests()
