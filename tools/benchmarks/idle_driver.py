"""A trainer as `bench_idle` starts it: `idle_driver TASK upstream|own ARGUMENTS...`."""

import importlib
import json
import sys
import time
from pathlib import Path

import chainer
import torch
from espnet.nets.asr_interface import ASRInterface
from espnet.nets.mt_interface import MTInterface
from espnet.nets.st_interface import STInterface
from espnet.nets.tts_interface import TTSInterface
from torch.optim.optimizer import register_optimizer_step_post_hook

from tools.benchmarks.bench_idle import STEP_SECONDS, VALIDATION_STEP_SECONDS, StepTimes

step_times: list[StepTimes] = []


class Sleeper(torch.nn.Module):
    subsample = (1,)
    base_plot_keys = ["loss"]  # noqa: RUF012

    def __init__(self, idim, odim, args):
        torch.nn.Module.__init__(self)
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.reporter = chainer.Chain()

    def forward(self, *args, **kwargs):
        start_time = time.perf_counter()
        for value in (*args, *kwargs.values()):
            if torch.is_tensor(value):
                value.sum()  # Reads the batch, as its copy to a GPU does.
        loss = self.weight**2
        chainer.reporter.report({"loss": loss.item(), "acc": 0.0}, self.reporter)
        time.sleep(STEP_SECONDS if self.training else VALIDATION_STEP_SECONDS)
        end_time = time.perf_counter()
        step_times.append(StepTimes(self.training, start_time, end_time, end_time))
        return loss


class ASRSleeper(Sleeper, ASRInterface):
    pass


class STSleeper(Sleeper, STInterface):
    pass


class MTSleeper(Sleeper, MTInterface):
    pass


class TTSSleeper(Sleeper, TTSInterface):
    pass


def record_step_end(*_: object) -> None:
    step_times[-1] = step_times[-1]._replace(end=time.perf_counter())


def run_trainer(task: str, converter: str, *arguments: str) -> None:
    register_optimizer_step_post_hook(record_step_end)
    if converter == "own":
        trainer = importlib.import_module(f"espnet.{task}.pytorch_backend.{task}")

        class OwnConverter(trainer.CustomConverter):
            def __call__(self, batch, device="cpu"):
                return super().__call__(batch, device)

        trainer.CustomConverter = OwnConverter
    importlib.import_module(f"espnet.bin.{task}_train").main(list(arguments))
    output_directory = arguments[arguments.index("--outdir") + 1]
    Path(output_directory, "steps.json").write_text(json.dumps(step_times))


if __name__ == "__main__":
    run_trainer(*sys.argv[1:])
