"""The transducer loss of `warprnnt_pytorch`, implemented with torch operations."""

import torch
from torch import Tensor

# Replaces log(0), since subtracting -inf from a cumulative sum would give NaN.
_LOG_ZERO = -1e6


def rnnt_loss(
    acts: Tensor,
    labels: Tensor,
    act_lens: Tensor,
    label_lens: Tensor,
    blank: int = 0,
    reduction: str = "mean",
    fastemit_lambda: float = 0.0,
) -> Tensor:
    """Return the negative log-likelihood of each utterance, or their sum or mean in shape (1,).

    Args:
        acts: The joint network's logits, of shape (batch, frames, labels + 1, vocabulary).
        labels: The padded labels of each utterance.
        act_lens: The number of frames of each utterance.
        label_lens: The number of labels of each utterance.
        blank: The index of the blank.
        reduction: "none", "sum" or "mean".
        fastemit_lambda: FastEmit scales label gradients by 1 + this value. The loss is unchanged.
    """
    if reduction not in ("none", "sum", "mean"):
        raise ValueError(f"reduction must be 'none', 'sum' or 'mean', not {reduction!r}")
    labels, frames, lengths = (
        x.to(acts.device, torch.long) for x in (labels, act_lens, label_lens)
    )
    _check_sizes(acts, labels, frames, lengths)
    blanks, emissions = _gather_scores(acts, labels, lengths, blank)
    if fastemit_lambda:
        emissions = emissions + fastemit_lambda * (emissions - emissions.detach())
    losses = -_sum_alignments(blanks, emissions, frames, lengths).to(_get_dtype(acts))
    if reduction == "none":
        return losses
    return losses.sum(0, keepdim=True) / (len(losses) if reduction == "mean" else 1)


class RNNTLoss(torch.nn.Module):
    """`rnnt_loss` as a module."""

    def __init__(self, blank: int = 0, reduction: str = "mean", fastemit_lambda: float = 0.0):
        super().__init__()
        self.blank, self.reduction, self.fastemit_lambda = blank, reduction, fastemit_lambda

    def forward(self, acts: Tensor, labels: Tensor, act_lens: Tensor, label_lens: Tensor) -> Tensor:
        options = (self.blank, self.reduction, self.fastemit_lambda)
        return rnnt_loss(acts, labels, act_lens, label_lens, *options)


def _check_sizes(acts: Tensor, labels: Tensor, frames: Tensor, lengths: Tensor) -> None:
    if (
        acts.dim() != 4
        or labels.dim() != 2
        or {len(labels), len(frames), len(lengths)} != {len(acts)}
    ):
        shapes = [tuple(x.shape) for x in (acts, labels, frames, lengths)]
        raise ValueError(f"expected shapes (B, T, U + 1, V), (B, U), (B,) and (B,), not {shapes}")
    max_frames, max_labels = acts.shape[1], min(acts.shape[2] - 1, labels.shape[1])
    if ((frames < 1) | (frames > max_frames) | (lengths < 0) | (lengths > max_labels)).any():
        raise ValueError(
            f"expected 1 to {max_frames} frames and 0 to {max_labels} labels in each utterance, "
            f"not {frames.tolist()} and {lengths.tolist()}"
        )


def _get_dtype(acts: Tensor) -> torch.dtype:
    return torch.promote_types(acts.dtype, torch.float32)


def _gather_scores(acts: Tensor, labels: Tensor, lengths: Tensor, blank: int) -> tuple[Tensor, ...]:
    """Return each cell's log-probabilities of the blank and of the next label."""
    _, frames, positions, _ = acts.shape
    padded = torch.nn.functional.pad(labels, (0, positions - labels.shape[1]))
    is_label = torch.arange(positions, device=acts.device) < lengths[:, None]
    indices = torch.stack([torch.full_like(padded, blank), padded.where(is_label, blank)], dim=2)
    log_probs = acts.log_softmax(3, dtype=_get_dtype(acts))
    scores = log_probs.gather(3, indices[:, None].expand(-1, frames, -1, -1))
    # The cumulative sums cancel, so they need double precision, which only Apple's GPUs lack.
    return (scores if scores.is_mps else scores.double()).clamp(min=_LOG_ZERO).unbind(3)


def _sum_alignments(blanks: Tensor, emissions: Tensor, frames: Tensor, lengths: Tensor) -> Tensor:
    """Return the log-likelihoods by the forward algorithm, one label position at a time.

    A path enters a position at some frame and then emits only blanks. With `blank_sums` subtracted,
    the sum over the entry frames is a `logcumsumexp`.
    """
    blank_sums = blanks.cumsum(1) - blanks
    increments = (blank_sums[:, :, :-1] + emissions[:, :, :-1] - blank_sums[:, :, 1:]).unbind(2)
    columns = [torch.zeros_like(blank_sums[:, :, 0])]
    for increment in increments:
        columns.append((columns[-1] + increment).logcumsumexp(1))
    ends = (torch.arange(len(frames), device=frames.device), frames - 1, lengths)
    return (torch.stack(columns, 2) + blank_sums + blanks)[ends]
