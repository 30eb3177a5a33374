"""ESPnet's ASR trainer as `bench_snapshots` starts it, with a model that sleeps for its step."""

import json
import sys
import time
from pathlib import Path

import torch
from chainer.training import Trainer, extensions
from espnet.bin import asr_train
from espnet.nets.asr_interface import ASRInterface
from espnet.nets.pytorch_backend.e2e_asr import Reporter

from tools.benchmarks.bench_snapshots import SCORES, STEP_SECONDS, STEPS

times: dict[str, list[float]] = {"steps": [], "saves": []}


class Sleeper(ASRInterface, torch.nn.Module):
    """40M parameters in 320 tensors, which the optimizer updates in each epoch's last step only."""

    subsample = (1,)

    def __init__(self, idim, odim, args):
        torch.nn.Module.__init__(self)
        self.output = torch.nn.Linear(idim, odim)
        self.layers = torch.nn.Sequential(*[torch.nn.Linear(500, 500) for _ in range(160)])
        self.reporter = Reporter()
        self.output_directory = Path(args.outdir)

    def forward(self, features, lengths, targets):
        loss = self.output(features[:, 0]).pow(2).mean()
        epoch, step = divmod(len(times["steps"]), STEPS)
        if not self.training:
            validation_loss, accuracy = SCORES[epoch - 1]
            self.reporter.report(None, None, accuracy, None, None, None, validation_loss)
            return loss
        if step == STEPS - 1:  # This waits for an unfinished write, which counts as idle time.
            (self.output_directory / f"snapshot.ep.{epoch}").exists()
        times["steps"].append(time.perf_counter())
        self.reporter.report(None, None, 0.0, None, None, None, loss.item())
        self.layers.zero_grad(set_to_none=True)
        time.sleep(max(times["steps"][-1] + STEP_SECONDS - time.perf_counter(), 0))
        if step < STEPS - 1:
            return loss
        if epoch == len(SCORES):
            (self.output_directory / "times.json").write_text(json.dumps(times))
            sys.exit()
        return loss + sum(parameter.square().sum() for parameter in self.layers.parameters())


def run_trainer(trainer, run=Trainer.run):
    # Its `postprocess` runs just before the best models and the snapshot, whose priority is -100.
    record_time = extensions.LogReport(
        [], postprocess=lambda _: times["saves"].append(time.perf_counter()), log_name=None
    )
    trainer.extend(record_time, name="record_time", priority=-99)
    run(trainer)


if __name__ == "__main__":
    Trainer.run = run_trainer
    asr_train.main(sys.argv[1:])
