"""Making a resumed DistributedDataParallel reduce its first gradients as the saved run would.

After its first step, DDP rebuilds its buckets in the order in which the gradients became ready.
With three or more ranks, the rounding of a sum depends on its offset in a bucket. That order is
therefore recorded in one run, and replayed to the DDP of the next.
"""

from functools import partial
from typing import Any

from chainer_compat.core.optional_imports import get_loaded_torch


class GradientOrder:
    """Records the parameters' `indices` in the order in which their first gradients are ready."""

    def __init__(self) -> None:
        self.indices: list[int] = []
        self._ddp: Any = None
        self._parameters: list[Any] = []
        self._hooks: list[Any] = []

    def start_recording(self, model: Any) -> None:
        """Start to record the order, if `model` contains a DDP that rebuilds its buckets."""
        torch = get_loaded_torch()
        if self._ddp or not (torch and isinstance(model, torch.nn.Module)):
            return
        ddp_class = torch.nn.parallel.DistributedDataParallel
        ddp = next((module for module in model.modules() if isinstance(module, ddp_class)), None)
        if ddp is None or ddp.process_group.size() < 3:
            return
        if ddp.static_graph or not ddp.find_unused_parameters:
            self._ddp, self._parameters = ddp, [p for p in ddp.parameters() if p.requires_grad]
            self._hooks = [
                parameter.register_post_accumulate_grad_hook(partial(self._record_index, index))
                for index, parameter in enumerate(self._parameters)
            ]

    def _record_index(self, index: int, parameter: Any) -> None:
        self.indices.append(index)
        self._hooks[index].remove()

    def list_inexact_reasons(self) -> list[str]:
        if self._ddp is None or self._can_replay(self.indices):
            return []
        return ["three or more ranks may add up their first gradients in another order"]

    def _can_replay(self, order: list[int]) -> bool:
        return not self._ddp.static_graph and sorted(order) == list(range(len(self._parameters)))

    def rebuild_buckets(self, order: list[int]) -> None:
        """Send zero gradients through DDP in `order`, and then restore the gradients."""
        if self._ddp is None or self.indices or not self._can_replay(order):
            return
        gradients = [parameter.grad for parameter in self._parameters]
        self._ddp.reducer.prepare_for_backward([])
        for index in order:
            parameter = self._parameters[index]
            parameter.grad = None
            parameter.backward(parameter.new_zeros(parameter.shape))
        for parameter, gradient in zip(self._parameters, gradients, strict=True):
            parameter.grad = gradient
