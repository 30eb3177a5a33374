"""The model and the data pipeline, which a port does not change."""

from pathlib import Path
from typing import NamedTuple

import torch

from chainer_compat import (
    ChainerDataLoader,
    LoadInputsAndTargets,
    PadConverter,
    Transform,
    TransformDataset,
    load_manifest,
    make_batchset,
)
from chainer_compat.demo.corpus import FEATURE_DIM, VOCABULARY_SIZE

EPOCHS = 5
SORTED_EPOCHS = 1
SNAPSHOT_INTERVAL = 10
# A recipe's conf/specaug.yaml, scaled down to these short utterances.
SPEC_AUGMENT = {
    "process": [
        {"type": "time_warp", "max_time_warp": 2},
        {"type": "freq_mask", "F": 4, "n_mask": 2, "replace_with_zero": False},
        {"type": "time_mask", "T": 3, "n_mask": 2, "replace_with_zero": False},
    ]
}


class TrainingResult(NamedTuple):
    weights: dict[str, torch.Tensor]
    epoch_losses: list[float]
    epoch_detail: float


class Recognizer(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder = torch.nn.Conv1d(FEATURE_DIM, 48, kernel_size=5, padding=2)
        self.dropout = torch.nn.Dropout(0.1)
        self.output = torch.nn.Linear(48, VOCABULARY_SIZE)

    def forward(self, xs: torch.Tensor, lengths: torch.Tensor, ys: torch.Tensor) -> torch.Tensor:
        hidden = self.encoder(xs.transpose(1, 2)).relu().permute(2, 0, 1)
        scores = self.output(self.dropout(hidden)).log_softmax(-1)
        return torch.nn.functional.ctc_loss(scores, ys[ys >= 0], lengths, (ys >= 0).sum(1))


def make_loader(manifest: Path, num_workers: int) -> ChainerDataLoader:
    batches = make_batchset(load_manifest(manifest), batch_size=10, shortest_first=True)
    load = LoadInputsAndTargets(
        mode="asr", preprocess_conf=SPEC_AUGMENT, preprocess_args={"train": True}
    )
    return ChainerDataLoader(
        dataset=TransformDataset(batches, Transform(PadConverter(), load)),
        batch_size=1,
        shuffle=False,
        collate_fn=ChainerDataLoader.get_first_element,
        num_workers=num_workers,
    )
