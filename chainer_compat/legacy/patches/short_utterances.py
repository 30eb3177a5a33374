"""Logging the id of each utterance that has too few frames for a CTC alignment of its labels.

A loss sees no ids, and its rows may have been sorted, filtered and split among GPUs. So an
utterance is looked up by its labels, in the last batch.
"""

import contextlib
import logging
import threading
from collections import defaultdict, deque
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch

from chainer_compat.batching.shapes import Stream, read_shape
from chainer_compat.core.last_batch import BatchReference, get_last_batch
from chainer_compat.core.utterances import Utterance

logger = logging.getLogger(__name__)

Labels = tuple[int, ...]


class _LossCall(NamedTuple):
    """Host copies of a loss's arguments, which are complete once all `events` have occurred."""

    tensors: list[torch.Tensor]
    events: list[torch.Event]
    batch: BatchReference | None


# `data_parallel` calls the loss from one thread for each GPU.
_lock = threading.Lock()
_pending_calls: deque[_LossCall] = deque()
_reported_names: set[str] = set()


def report_short_utterances(targets: Any, input_lengths: Any, target_lengths: Any) -> None:
    """Warn once for each utterance whose CTC loss is infinite. The arguments are `ctc_loss`'s.

    This function never synchronizes with a GPU. GPU tensors are copied asynchronously, and are
    checked by the first call after the copies complete.
    """
    tensors = [torch.as_tensor(value) for value in (targets, input_lengths, target_lengths)]
    copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
    devices = {tensor.device for tensor in tensors if not tensor.is_cpu}
    events = [torch.accelerator.current_stream(device).record_event() for device in devices]
    with _lock:
        _pending_calls.append(_LossCall(copies, events, get_last_batch()))
        while _pending_calls and all(event.query() for event in _pending_calls[0].events):
            call = _pending_calls.popleft()
            for labels, frame_counts in _find_short_rows(*call.tensors).items():
                _report_rows(labels, sorted(frame_counts), call.batch)


def _find_short_rows(
    targets: torch.Tensor, input_lengths: torch.Tensor, target_lengths: torch.Tensor
) -> dict[Labels, list[int]]:
    """Map label sequences to the frame counts of the rows that are too short for them."""
    short_rows, end = defaultdict(list), 0
    flat_targets = targets.numpy().ravel()
    lengths = zip(input_lengths.ravel().tolist(), target_lengths.ravel().tolist(), strict=False)
    for row, (frame_count, label_count) in enumerate(lengths):
        start = row * targets.shape[1] if targets.ndim == 2 else end
        end = start + label_count
        if frame_count < 2 * label_count:  # Twice as many frames always suffice.
            labels = flat_targets[start:end]
            if frame_count < _count_required_frames(labels):
                short_rows[tuple(labels.tolist())].append(frame_count)
    return short_rows


def _count_required_frames(labels: np.ndarray) -> int:
    # An alignment has a frame for each label, and a blank between equal neighbours.
    return len(labels) + int(np.count_nonzero(labels[1:] == labels[:-1]))


def _report_rows(labels: Labels, frame_counts: list[int], batch: BatchReference | None) -> None:
    # If several utterances have the same `labels`, the shortest ones are those that fail.
    utterance_ids = _find_utterance_ids(batch.read_utterances() if batch else [], labels)
    names = [f"Utterance {uttid!r}" for uttid in utterance_ids]
    names = names or [f"The utterance with the token ids {list(labels)}"]
    for name, frame_count in zip(names, frame_counts, strict=False):
        if name not in _reported_names:
            _reported_names.add(name)
            logger.warning(
                "%s is too short for its text, so its CTC loss and gradient are zero: it has %d "
                "encoder frames, and its %d tokens need %d.",
                *(name, frame_count, len(labels), _count_required_frames(np.array(labels))),
            )


def _find_utterance_ids(utterances: Iterable[Utterance], labels: Labels) -> list[str]:
    """Return the ids of the `utterances` that have `labels` as an output, shortest input first."""
    input_lengths, stream = {}, Stream("input", 0)
    for uttid, entry in utterances:
        if labels in _parse_labels(entry):
            with contextlib.suppress(ValueError):
                input_lengths[uttid] = read_shape(uttid, entry, stream, all_dimensions=False)
    return sorted(input_lengths, key=input_lengths.__getitem__)


def _parse_labels(entry: Any) -> list[Labels]:
    """Return the token ids of each output, or none for an `entry` of another layout."""
    try:
        return [tuple(map(int, output.get("tokenid", "").split())) for output in entry["output"]]
    except (AttributeError, LookupError, TypeError, ValueError):
        return []
