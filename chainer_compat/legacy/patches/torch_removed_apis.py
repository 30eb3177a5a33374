"""Calls that torch 1.4 accepted and the current torch rejects."""

import itertools
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from chainer_compat.legacy.importing.recipe_detection import is_old_caller
from chainer_compat.legacy.patches.torch_script import restore_torchscript
from chainer_compat.legacy.patches.torch_wrapping import wrap_functions
from chainer_compat.legacy.patching import Method, restore_names

_MASKED_OPS = "masked_fill masked_scatter masked_select"


def patch_torch(_: ModuleType) -> None:
    wrap_functions(Tensor, f"{_MASKED_OPS} masked_fill_ masked_scatter_", _accept_byte_mask)
    wrap_functions(torch, _MASKED_OPS, _accept_byte_mask)
    wrap_functions(Tensor, "__rsub__", _invert_mask)
    wrap_functions(Tensor, "__iadd__ __imul__ __isub__", _preserve_relu_result)
    wrap_functions(torch.nn.functional, "conv1d", _preserve_conv_input)
    wrap_functions(torch, "stft", _compute_real_stft)
    wrap_functions(torch.nn.utils.rnn, "pack_padded_sequence", _move_lengths)
    wrap_functions(torch.nn.Module, "parameters", _iter_replica_parameters)
    restore_names(torch, {"gesv": _solve_system})
    vars(torch).update(solve=_solve_system, symeig=_find_eigenpairs)  # Both now raise.
    restore_torchscript()


def _accept_byte_mask(function: Method, input: Any, mask: Any, *args: Any, **kwargs: Any) -> Any:
    if type(mask) is Tensor and mask.dtype is torch.uint8:
        mask = mask.bool()
    return function(input, mask, *args, **kwargs)


def _invert_mask(subtract: Method, tensor: Tensor, minuend: Any) -> Any:
    # Up to torch 1.1 a comparison returned uint8, and `1 - mask` was the way to invert it.
    if tensor.dtype is torch.bool and type(minuend) is int and minuend == 1:
        return ~tensor
    return subtract(tensor, minuend)


def _preserve_relu_result(operate: Method, tensor: Tensor, other: Any) -> Any:
    # ReLU used to save its input for the backward pass. It now saves its result, which `+=` edits.
    node: Any = tensor.grad_fn
    if type(node).__name__ == "ReluBackward0" and is_old_caller(until=2021, depth=2):
        node._raw_saved_result.register_hooks(lambda saved: saved.detach().clone(), lambda x: x)
    return operate(tensor, other)


def _preserve_conv_input(convolve: Method, input: Any, *args: Any, **kwargs: Any) -> Any:
    # For the backward pass, torch 1.4 saved a contiguous copy of a transposed `input`. torch now
    # saves `input` itself, which `x += conv(x)` overwrites. The copy changes no result.
    is_saved = type(input) is Tensor and input.requires_grad
    return convolve(input.contiguous() if is_saved else input, *args, **kwargs)


def _compute_real_stft(stft: Method, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    if len(args) < 9 and kwargs.get("return_complex") is None and not input.is_complex():
        return torch.view_as_real(stft(input, *args, **{**kwargs, "return_complex": True}))
    return stft(input, *args, **kwargs)


def _move_lengths(pack: Method, input: Any, lengths: Any, *args: Any, **kwargs: Any) -> Any:
    return pack(input, lengths.cpu() if isinstance(lengths, Tensor) else lengths, *args, **kwargs)


def _iter_replica_parameters(parameters: Method, module: Any, recurse: bool = True) -> Any:
    # `DataParallel`'s replicas list no parameters, and recipes read the device from the first.
    if vars(module).get("_is_replica") and is_old_caller(until=2021, depth=2):
        modules = module.modules() if recurse else [module]
        return itertools.chain.from_iterable(m._former_parameters.values() for m in modules)
    return parameters(module, recurse)


def _solve_system(input: Tensor, A: Tensor) -> tuple[Tensor, Tensor]:
    factors, pivots = torch.linalg.lu_factor(A)
    return torch.linalg.lu_solve(factors, pivots, input), factors


def _find_eigenpairs(
    input: Tensor, eigenvectors: bool = False, upper: bool = True
) -> tuple[Tensor, Tensor]:
    values, vectors = torch.linalg.eigh(input, UPLO="U" if upper else "L")
    return values, vectors if eigenvectors else input.new_empty(0)
