"""ESPnet's ASR trainer as `bench_recipe` starts it: `recipe_driver ours|espnet ARGUMENTS...`."""

import sys

import chainer_compat

# ESPnet cannot start without the patches. With "espnet", everything else is its own.
chainer_compat.enable(keep=["all"] if sys.argv[1:2] == ["espnet"] else None)

import torch  # noqa: E402
from espnet.bin import asr_train  # noqa: E402
from espnet.nets.asr_interface import ASRInterface  # noqa: E402
from espnet.nets.pytorch_backend.e2e_asr import Reporter  # noqa: E402


class Weightless(ASRInterface, torch.nn.Module):
    """A model that costs the CPU next to nothing, as one that runs on a fast GPU does."""

    subsample = (1,)

    def __init__(self, idim, odim, args):
        torch.nn.Module.__init__(self)
        self.output = torch.nn.Linear(idim, odim)
        self.reporter = Reporter()

    def get_total_subsampling_factor(self):
        return 1

    def forward(self, features, lengths, targets):
        loss = self.output(features[:, 0]).pow(2).mean()
        self.reporter.report(None, None, 0.0, None, None, None, loss.item())
        return loss


if __name__ == "__main__":
    asr_train.main(sys.argv[2:])
