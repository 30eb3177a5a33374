"""Unwrapping a torch module, and saving the state that its `state_dict()` omits."""

import re
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.nn import Module
from torch.nn.parameter import is_lazy

from chainer_compat.training.snapshot.reader import Snapshot
from chainer_compat.training.state.weight_shapes import WeightShapes, describe_shape_mismatch

# The attributes under which DataParallel, DDP and `torch.compile` wrap a module.
_TORCH_WRAPPERS = ("module", "_orig_mod")
# ESPnet's snapshots also unwrap the `model` of its language models. Its best models do not.
_ALL_WRAPPERS = ("model", *_TORCH_WRAPPERS)
_COMPILED_PREFIX = re.compile(r"(?<![^.])_orig_mod(\.|$)")


def _list_wrapped_modules(model: Module, attributes: Sequence[str] = _ALL_WRAPPERS) -> list[Module]:
    """Return `model` and the modules that it wraps under `attributes`, outermost first."""
    children = dict(model.named_children())
    inner = next((children[name] for name in attributes if name in children), None)
    return [model] if inner is None else [model, *_list_wrapped_modules(inner, attributes)]


def unwrap_module(model: Module, attributes: Sequence[str] = _ALL_WRAPPERS) -> Module:
    """Return the innermost module, under any of `attributes`, that has all of `model`'s state."""
    modules = reversed(_list_wrapped_modules(model, attributes))
    return max(modules, key=lambda module: len(module.state_dict()))


def find_matching_module(model: Module, weights: Mapping[str, Any]) -> Module:
    """Return the module, among `model` and those it wraps, whose keys best match `weights`."""
    names = set(map(_to_uncompiled_name, weights))
    modules = reversed(_list_wrapped_modules(model))
    return min(modules, key=lambda module: len(get_weights(module).keys() ^ names))


def get_weights(module: Module) -> dict[str, Any]:
    """Return `module.state_dict()` under the names that it has without `torch.compile`."""
    return _rename_weights(module.state_dict(), _to_uncompiled_name)


def get_model_weights(model: Any) -> dict[str, Any]:
    """Return the weights for a best-model file. `model` may be any object with a `state_dict`."""
    if not isinstance(model, Module):
        return getattr(model, "module", model).state_dict()
    return get_weights(unwrap_module(model, _TORCH_WRAPPERS))


def adapt_weights(module: Module, weights: Mapping[str, Any]) -> dict[str, Any]:
    """Rename `weights` for `module`, whichever submodules are or were compiled."""
    current = module.state_dict()
    names = {_to_uncompiled_name(n): n for n in (*current, *getattr(current, "_metadata", ()))}
    return _rename_weights(weights, lambda name: names.get(_to_uncompiled_name(name), name))


def load_weights(model: Module, weights: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
    """Call `load_state_dict` on the result of `find_matching_module`, with `args` and `kwargs`."""
    module = find_matching_module(model, weights)
    return module.load_state_dict(adapt_weights(module, weights), *args, **kwargs)


def _to_uncompiled_name(name: str) -> str:
    return _COMPILED_PREFIX.sub("", name).removesuffix(".") if "_orig_mod" in name else name


def _rename_weights(weights: Mapping[str, Any], rename: Callable[[str], str]) -> dict[str, Any]:
    renamed: Any = OrderedDict((rename(name), value) for name, value in weights.items())
    if metadata := getattr(weights, "_metadata", None):  # Each submodule's version.
        renamed._metadata = OrderedDict((rename(name), value) for name, value in metadata.items())
    return renamed


def describe_weight_mismatch(module: Module, weights: Mapping[str, Any]) -> str | None:
    """Describe how the names or shapes of `weights` differ from those of `module`, if they do."""
    saved, current = adapt_weights(module, weights), module.state_dict()
    return describe_shape_mismatch(_get_shapes(saved), _get_shapes(current))


def _get_shapes(weights: Mapping[str, Any]) -> WeightShapes:
    return {
        name: tuple(value.shape) if torch.is_tensor(value) and not is_lazy(value) else None
        for name, value in weights.items()
    }


def copy_to_cpu(value: Any) -> Any:
    """Copy an item of a state dict, since loading overwrites a module's tensors."""
    return value.to("cpu", copy=True) if torch.is_tensor(value) and not is_lazy(value) else value


def get_gradient(parameter: torch.Tensor) -> torch.Tensor | None:
    return parameter.grad if _owns_gradient(parameter) else None


def _owns_gradient(parameter: torch.Tensor) -> bool:
    """Return False for chainer-pytorch-migration's parameters, whose `grad` is a Chainer link's."""
    return not isinstance(type(parameter).grad, property)


def capture_gradients_and_modes(modules: Mapping[str, Module]) -> dict[str, Any]:
    """Return the gradients of `modules`, and the names of their submodules in eval mode."""
    saved: dict[str, Any] = {"gradients": {}, "zero_gradients": {}, "in_eval_mode": {}}
    for name, module in modules.items():
        named = ((key, get_gradient(parameter)) for key, parameter in module.named_parameters())
        gradients = {key: gradient for key, gradient in named if gradient is not None}
        # Zero is not None: an optimizer steps a parameter with a zero gradient.
        zeros = {key for key, grad in gradients.items() if not grad.is_sparse and not grad.any()}
        saved["gradients"][name] = {key: g for key, g in gradients.items() if key not in zeros}
        saved["zero_gradients"][name] = sorted(zeros)
        saved["in_eval_mode"][name] = [key for key, m in module.named_modules() if not m.training]
    return saved


def restore_gradients_and_modes(modules: Mapping[str, Module], snapshot: Snapshot) -> None:
    """Restore `grad` and `training` of unwrapped `modules`; the main model's key is "model"."""
    saved = snapshot.contents.get("updater", {"gradients": {}})
    for name in modules.keys() & saved["gradients"].keys():
        gradients = _rename_weights(saved["gradients"][name], _to_uncompiled_name)
        zeros = set(map(_to_uncompiled_name, saved.get("zero_gradients", {}).get(name, ())))
        in_eval_mode = set(map(_to_uncompiled_name, saved["in_eval_mode"][name]))
        for compiled_name, parameter in modules[name].named_parameters():
            key = _to_uncompiled_name(compiled_name)
            if parameter.requires_grad and key in gradients:
                parameter.grad = gradients[key].to(parameter, copy=True)
                snapshot.release()
            elif _owns_gradient(parameter):
                is_zero = parameter.requires_grad and key in zeros
                parameter.grad = torch.zeros_like(parameter) if is_zero else None
        for key, child in modules[name].named_modules():
            child.training = _to_uncompiled_name(key) not in in_eval_mode
