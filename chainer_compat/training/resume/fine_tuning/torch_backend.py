"""The `Backend` of a torch model."""

from typing import Any

import torch

from chainer_compat.training.resume.fine_tuning.transfer import Backend, Weights
from chainer_compat.training.snapshot.reader import Snapshot
from chainer_compat.training.state import torch_modules
from chainer_compat.training.state.torch_discovery import TorchObjects


class TorchBackend(Backend):
    """Its names are those of the innermost module that has all of the file's weights."""

    def __init__(self, objects: TorchObjects, file: Snapshot) -> None:
        contents = file.contents
        saved = dict(
            contents if any(map(torch.is_tensor, contents.values())) else contents["model"]
        )
        self.model = torch_modules.unwrap_module(objects.model, ("module", "_orig_mod"))
        if not hasattr(self.model, "module"):  # A fork may have saved its DataParallel.
            torch.nn.modules.utils.consume_prefix_in_state_dict_if_present(saved, "module.")
        self._module = torch_modules.find_matching_module(self.model, saved)
        self.saved_weights = torch_modules.adapt_weights(self._module, saved)
        self.other_models = [name for name in objects.modules if name != "model"]
        self._run_load_hooks()

    def _run_load_hooks(self) -> None:
        """Rename the keys of an earlier release now, as `load_state_dict` would do too late."""
        for name, child in self._module.named_modules(remove_duplicate=False):
            prefix = name and f"{name}."
            for hook in child._load_state_dict_pre_hooks.values():
                hook(self.saved_weights, prefix, {}, True, [], [], [])
            # torch 0.4.0 had no such counter.
            if torch.is_tensor(counter := getattr(child, "num_batches_tracked", None)):
                self.saved_weights.setdefault(f"{prefix}num_batches_tracked", counter)

    def get_weights(self, model: Any) -> Weights:
        module = torch_modules.find_matching_module(model, self.saved_weights)
        return torch_modules.adapt_weights(self._module, module.state_dict())

    def list_tied_names(self) -> list[list[str]]:
        groups: dict[int, list[str]] = {}
        for name, parameter in self._module.named_parameters(remove_duplicate=False):
            groups.setdefault(id(parameter), []).append(name)
        return list(groups.values())

    def load_weights(self, weights: Weights) -> None:
        self._module.load_state_dict(weights)
