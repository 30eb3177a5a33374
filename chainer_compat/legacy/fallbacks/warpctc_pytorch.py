"""The CTC loss of `warpctc_pytorch`, implemented with `torch.nn.functional.ctc_loss`."""

import torch
from torch import Tensor

from chainer_compat.legacy.patches.short_utterances import report_short_utterances


class CTCLoss(torch.nn.Module):
    """The CTC loss. An utterance with too few frames for its labels has zero loss and gradient.

    Args:
        blank: The index of the blank.
        size_average: Divide the summed loss by the number of utterances.
        length_average: Divide the summed loss by the number of frames instead.
        reduce: If True, return the sum in shape (1,); if False, the losses in shape (batch, 1).
    """

    def __init__(
        self,
        blank: int = 0,
        size_average: bool = False,
        length_average: bool = False,
        reduce: bool = True,
    ) -> None:
        super().__init__()
        self.blank, self.reduce = blank, reduce
        self.size_average, self.length_average = size_average, length_average

    def forward(self, acts: Tensor, labels: Tensor, act_lens: Tensor, label_lens: Tensor) -> Tensor:
        """Return the loss on the CPU, as the original did.

        `acts` are logits of shape (frames, batch, vocabulary), and `labels` are concatenated.
        `act_lens` and `label_lens` are the frame and label counts of each utterance.
        """
        report_short_utterances(labels, act_lens, label_lens)
        log_probs = acts.log_softmax(2, dtype=torch.promote_types(acts.dtype, torch.float32))
        # With 32-bit labels torch may choose cuDNN, which requires short targets and blank 0.
        targets = labels.to(acts.device, torch.long)
        losses = torch.nn.functional.ctc_loss(
            log_probs, targets, act_lens, label_lens, self.blank, "none", zero_infinity=True
        ).cpu()
        if not self.reduce:
            return losses[:, None]
        count = len(losses) if self.size_average else 1
        return losses.sum(0, keepdim=True) / (int(act_lens.sum()) if self.length_average else count)
