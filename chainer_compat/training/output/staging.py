"""Copying a state dict to host memory, so that training can continue while the copy is written."""

import copy
import mmap
from collections import defaultdict
from typing import Any

import torch

# A smaller storage is not worth a memory mapping of its own.
_MIN_BUFFER_BYTES = 2**16
_DEVICE_ATTRIBUTE = "_chainer_compat_device"

# `torch.save` records a copy under the device of its source, so `torch.load` puts it back there.
torch.serialization.register_package(
    3, lambda storage: getattr(storage, _DEVICE_ATTRIBUTE, None), lambda storage, location: None
)


class StagingArea:
    """Copies each tensor's storage once, into buffers that are reused from one write to the next.

    Filling a new buffer takes about three times as long, because of its page faults. The buffers
    are shared mappings, which a fork neither duplicates nor makes copy-on-write.
    """

    def __init__(self) -> None:
        # Each value holds the source too, so that its address is not reused.
        self._copies: dict[tuple[torch.device, int, int], tuple[Any, Any]] = {}
        self._used_buffers: list[mmap.mmap] = []
        self._free_buffers: defaultdict[int, list[mmap.mmap]] = defaultdict(list)

    def copy_value(self, value: Any) -> Any:
        """Return a deep copy of `value`. Tensors that share a storage still share one.

        A large storage is shared with earlier results too. A small one is read again, since a
        report may have updated a sum or a batch normalization's statistics.
        """
        self._copies = {k: v for k, v in self._copies.items() if k[2] >= _MIN_BUFFER_BYTES}
        return self._copy_recursively(value)

    def _copy_recursively(self, value: Any) -> Any:
        if _is_plain_tensor(value):
            return self._copy_tensor(value)
        if isinstance(value, dict):
            copied = copy.copy(value)  # This keeps the `_metadata` of a state dict.
            for key, item in value.items():
                copied[key] = self._copy_recursively(item)
            return copied
        if type(value) in (list, tuple):
            return type(value)(map(self._copy_recursively, value))
        return copy.deepcopy(value.detach() if _is_computed_tensor(value) else value)

    def invalidate_copies(self) -> None:
        """Make `copy_value` read its sources again. Call this before they can change."""
        self._copies.clear()

    def recycle_buffers(self) -> None:
        """Allow the memory of all earlier copies to be overwritten."""
        self.invalidate_copies()
        while self._used_buffers:
            buffer = self._used_buffers.pop()
            self._free_buffers[len(buffer)].append(buffer)

    def _copy_tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        source = tensor.untyped_storage()
        key = source.device, source.data_ptr(), source.nbytes()
        if key not in self._copies:
            storage = self._allocate_storage(source.nbytes())
            storage.copy_(source)  # From a GPU, this returns when the transfer is complete.
            if source.device.type != "cpu":
                setattr(storage, _DEVICE_ATTRIBUTE, torch.serialization.location_tag(source))
            self._copies[key] = source, storage
        copied = torch.empty(0, dtype=tensor.dtype, device="cpu")
        copied.set_(self._copies[key][1], tensor.storage_offset(), tensor.shape, tensor.stride())
        if isinstance(tensor, torch.nn.Parameter):
            return torch.nn.Parameter(copied, tensor.requires_grad)
        return copied.requires_grad_(tensor.requires_grad)

    def _allocate_storage(self, byte_count: int) -> torch.UntypedStorage:
        if byte_count < _MIN_BUFFER_BYTES:
            return torch.empty(byte_count, dtype=torch.uint8, device="cpu").untyped_storage()
        if not self._free_buffers[byte_count]:
            self._free_buffers.clear()  # Buffers of obsolete sizes must not accumulate.
            self._free_buffers[byte_count].append(mmap.mmap(-1, byte_count))
        self._used_buffers.append(buffer := self._free_buffers[byte_count].pop())
        return torch.frombuffer(buffer, dtype=torch.uint8).untyped_storage()


def _is_computed_tensor(value: Any) -> bool:
    return torch.is_tensor(value) and not value.is_leaf


def _is_plain_tensor(value: Any) -> bool:
    """Return whether the storage, the dtype and the strides describe `value` completely."""
    return (
        type(value) in (torch.Tensor, torch.nn.Parameter)
        and value.layout == torch.strided
        and value.device.type in ("cpu", "cuda")
        and value.numel() > 0
        and not (value.is_quantized or value.is_nested or value.is_conj() or value.is_neg())
        and not vars(value)
    )
