"""`chainer_ctc.warpctc`, the CTC loss of ESPnet's Chainer backend, computed by torch."""

import sys
from collections.abc import Sequence
from typing import Any

import chainer
import numpy as np
import torch

from chainer_compat.legacy.fallbacks.warpctc_pytorch import CTCLoss

# This file is both the package `chainer_ctc` and its submodule `warpctc`.
warpctc = sys.modules["chainer_ctc.warpctc"] = sys.modules[__name__]


def ctc(x: Any, seq_lengths: Sequence[int], labels: Sequence[Any]) -> Any:
    """Return the mean loss of a batch, in shape (1,).

    Args:
        x: Logits of shape (frames, utterances, vocabulary), with the blank at index 0.
        seq_lengths: The number of frames of each utterance.
        labels: An array of labels for each utterance.
    """
    return _CTCFunction(seq_lengths, labels)(x)


class _CTCFunction(chainer.Function):
    def __init__(self, frames: Sequence[int], labels: Sequence[Any]) -> None:
        self._labels = torch.from_numpy(np.concatenate(labels))
        self._frames = torch.tensor([int(count) for count in frames])
        self._lengths = torch.tensor([len(row) for row in labels])

    def forward(self, inputs: tuple[Any]) -> tuple[Any]:
        device = chainer.backend.get_device_from_array(*inputs)
        logits = torch.tensor(chainer.backend.CpuDevice().send(*inputs), requires_grad=True)
        with torch.enable_grad():
            loss = CTCLoss(size_average=True)(logits, self._labels, self._frames, self._lengths)
        self._gradient = device.send(torch.autograd.grad(loss, logits)[0].numpy())
        return (device.send(loss.detach().to(logits.dtype).numpy()),)

    def backward(self, inputs: tuple[Any], grad_outputs: tuple[Any]) -> tuple[Any]:
        return (self._gradient * grad_outputs[0],)
