"""Recording the rest of an iteration that a snapshot interrupts, so that a resume can finish it."""

from typing import Any

import numpy as np

from chainer_compat.core.optional_imports import get_loaded_torch
from chainer_compat.training.snapshot.schema import PendingIteration, ReportedValue, UpdaterProgress
from chainer_compat.training.state.object_graph import is_tensor
from chainer_compat.training.trainer_protocol import ExtensionEntry, TrainerAdapter


def get_updater_progress(updater: Any) -> UpdaterProgress:
    return UpdaterProgress(int(updater.iteration), float(getattr(updater, "epoch_detail", 0)))


def capture_pending_iteration(
    adapter: TrainerAdapter, extension_name: str, previous: UpdaterProgress
) -> PendingIteration:
    """Describe the iteration just after the trigger of `extension_name` has fired."""
    entries = adapter.list_extensions_in_call_order()
    names = [entry.name for entry in entries]
    index = names.index(extension_name)
    observation = {}
    for key, reported in adapter.trainer.observation.items():
        values = list(map(_encode_value, reported if isinstance(reported, tuple) else [reported]))
        if None not in values:
            observation[key] = [value for value in values if value]
    priority = entries[index].priority
    return PendingIteration(extension_name, priority, names[index + 1 :], previous, observation)


def is_extension_pending(
    pending: PendingIteration, entry: ExtensionEntry, saved_name: str | None
) -> bool:
    """Return whether `entry` has yet to be called; by priority if rank 0's snapshot lacks it."""
    if saved_name is None:
        return entry.priority <= pending.priority
    return saved_name in (pending.triggered_extension, *pending.pending_extensions)


def decode_observation(pending: PendingIteration) -> dict[str, Any]:
    """Return the reported values in their original dtypes, on which a log's sums depend."""
    decoded = {key: tuple(map(_decode_value, each)) for key, each in pending.observation.items()}
    return {key: values[0] if len(values) == 1 else values for key, values in decoded.items()}


def _encode_value(value: Any) -> ReportedValue | None:
    value = getattr(value, "array", value)  # A chainer.Variable.
    if type(value) in (bool, int, float):
        return ReportedValue(value + 0, "")
    if getattr(value, "ndim", None) != 0 or not isinstance(value.item(), int | float):
        return None
    dtype = str(value.dtype) if is_tensor(value) else value.dtype.name
    return ReportedValue(value.item() + 0, dtype)


def _decode_value(reported: ReportedValue) -> Any:
    library, _, dtype = reported.dtype.rpartition(".")
    if library:
        torch = get_loaded_torch()
        return torch.tensor(reported.value, dtype=getattr(torch, dtype))
    return np.dtype(dtype).type(reported.value) if dtype else reported.value
