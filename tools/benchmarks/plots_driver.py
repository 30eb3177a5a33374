"""ESPnet's ASR trainer as `bench_plots` starts it, with a model that sleeps for its step."""

import json
import sys
import time
from pathlib import Path

import numpy as np
import torch
from espnet.bin import asr_train
from espnet.nets.asr_interface import ASRInterface
from espnet.nets.pytorch_backend.e2e_asr import Reporter
from espnet.nets.pytorch_backend.transformer.plot import PlotAttentionReport

from tools.benchmarks.bench_plots import STEP_SECONDS, STEPS

# The attention layers of the AISHELL transformer.
ENCODER_LAYERS, DECODER_LAYERS, HEADS, SUBSAMPLING = 12, 6, 4, 4

step_times: list[tuple[float, float]] = []


class Sleeper(ASRInterface, torch.nn.Module):
    subsample = (1,)
    attention_plot_class = PlotAttentionReport

    def __init__(self, idim, odim, args):
        torch.nn.Module.__init__(self)
        self.output = torch.nn.Linear(idim, odim)
        self.reporter = Reporter()
        self.output_directory, self.weights = args.outdir, None

    def forward(self, features, lengths, targets):
        start = time.perf_counter()
        loss = self.output(features[:, 0]).pow(2).mean()
        self.reporter.report(None, None, 0.0, None, None, None, loss.item())
        if self.training:
            time.sleep(STEP_SECONDS)
            step_times.append((start, time.perf_counter()))
            if len(step_times) == 2 * STEPS:  # The second epoch's plots would only double the time.
                Path(self.output_directory, "steps.json").write_text(json.dumps(step_times))
                sys.exit()
        return loss

    def calculate_all_attentions(self, features, lengths, targets):
        """Return the same random weights each time: a real forward pass keeps the GPU busy."""
        if self.weights is None:
            frames, tokens = features.shape[1] // SUBSAMPLING, targets.shape[1] + 1
            shapes = {f"encoder.{i}.self_attn": (frames, frames) for i in range(ENCODER_LAYERS)}
            for i in range(DECODER_LAYERS):
                shapes[f"decoder.{i}.self_attn"] = tokens, tokens
                shapes[f"decoder.{i}.src_attn"] = tokens, frames
            rng = np.random.default_rng(0)
            self.weights = {
                name: rng.random((len(features), HEADS, *shape), np.float32) ** 8
                for name, shape in shapes.items()
            }
        return self.weights


if __name__ == "__main__":
    asr_train.main(sys.argv[1:])
