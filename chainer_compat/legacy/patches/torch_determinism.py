"""`--deterministic`, and the operations that `torch.use_deterministic_algorithms` does not cover.

The two wrappers also take effect in a program that enables deterministic algorithms itself.
"""

import os
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from chainer_compat.legacy.options import DETERMINISTIC
from chainer_compat.legacy.patches.torch_wrapping import wrap_functions
from chainer_compat.legacy.patching import Method


def patch_torch(_: ModuleType) -> None:
    """Wrap the CTC loss and the RNN modules, and apply `--deterministic`."""
    wrap_functions(torch.nn.functional, "ctc_loss", _compute_ctc_loss)
    for module_class in (torch.nn.RNN, torch.nn.LSTM, torch.nn.GRU):
        wrap_functions(module_class, "forward", _reseed_rnn_dropout)
    if DETERMINISTIC.get():
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
        # Otherwise `torch.empty` returns NaN, which changes a recipe that multiplies it by zero.
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]


def _compute_ctc_loss(
    ctc_loss: Callable[..., Tensor], log_probs: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    # The CTC loss has a deterministic backward pass on the CPU, and none on CUDA.
    if log_probs.is_cuda and torch.are_deterministic_algorithms_enabled():
        return compute_ctc_loss_on_cpu(ctc_loss, log_probs, *args, **kwargs)
    return ctc_loss(log_probs, *args, **kwargs)


def compute_ctc_loss_on_cpu(
    ctc_loss: Callable[..., Tensor],
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    """Return `ctc_loss(log_probs, targets, ...)`, computed on the CPU.

    Only the columns of the labels in `targets` are copied. All other columns are merged into one,
    because the gradient of `ctc_loss` assumes that each frame's probabilities sum to 1.
    """
    # Padding in a two-dimensional `targets` may hold any value.
    targets = targets.cpu().long().clamp(0, log_probs.shape[-1] - 1)
    labels = torch.cat([targets.flatten(), torch.tensor([blank])])
    columns, indices = labels.unique(return_inverse=True)
    columns = columns.to(log_probs.device)
    remainder = log_probs.index_fill(-1, columns, torch.finfo(log_probs.dtype).min)
    merged = torch.cat([log_probs.index_select(-1, columns), remainder.logsumexp(-1, True)], -1)
    merged = merged.to("cpu", torch.promote_types(merged.dtype, torch.float32))
    lengths = [torch.as_tensor(value, device="cpu") for value in (input_lengths, target_lengths)]
    loss = ctc_loss(
        merged, indices[:-1].view_as(targets), *lengths, int(indices[-1]), *args, **kwargs
    )
    return loss.to(log_probs.device)


def _reseed_rnn_dropout(forward: Method, rnn: Any, *args: Any, **kwargs: Any) -> Any:
    """Make the dropout masks of `rnn` a function of the CUDA generator's state.

    cuDNN has a dropout generator that `get_rng_state` omits. torch seeds it from the CUDA generator
    on the first call after `set_rng_state`.
    """
    if rnn.training and rnn.dropout and torch.are_deterministic_algorithms_enabled():
        device = rnn.weight_ih_l0.device
        if device.type == "cuda":
            torch.cuda.set_rng_state(torch.cuda.get_rng_state(device), device)
    return forward(rnn, *args, **kwargs)
