"""Results that torch has changed silently. Only old recipe code gets the old results."""

import logging
import sys
from numbers import Real
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.utils._device import _device_constructors

from chainer_compat.legacy.importing.finder import call_after_import
from chainer_compat.legacy.importing.recipe_detection import uses_espnet
from chainer_compat.legacy.options import TF32
from chainer_compat.legacy.patches.torch_version import (
    TorchTarget,
    get_caller_target,
    get_torch_target,
    is_upstream_division,
)
from chainer_compat.legacy.patches.torch_wrapping import wrap_functions
from chainer_compat.legacy.patching import Method

logger = logging.getLogger(__name__)

_logged_locations: set[str] = set()


def patch_torch(_: ModuleType) -> None:
    wrap_functions(Tensor, "__truediv__ div", _divide_tensor)
    wrap_functions(torch, "div", _divide_tensor)
    wrap_functions(Tensor, "__itruediv__ div_", _divide_in_place)
    wrap_functions(Tensor, "__rtruediv__", _divide_reflected)
    wrap_functions(Tensor, "__floordiv__ floor_divide", _floor_divide)
    wrap_functions(torch, "floor_divide", _floor_divide)
    wrap_functions(Tensor, "__ifloordiv__ floor_divide_", _floor_divide_in_place)
    wrap_functions(Tensor, "__rfloordiv__", _floor_divide_reflected)
    # Cache the functions that obey `with torch.device(...)` while `full` is still the original.
    _device_constructors()
    wrap_functions(torch, "full", _create_full_tensor)
    wrap_functions(torch.optim.Optimizer, "zero_grad", _zero_gradients)
    wrap_functions(torch.nn.Module, "zero_grad", _zero_gradients)
    if TF32.get():
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = True
    call_after_import("espnet", _disable_tf32)


def _disable_tf32(espnet: ModuleType) -> None:
    # Since torch 1.7, cuDNN's convolutions and RNNs keep only 10 mantissa bits of each input.
    if get_torch_target(espnet.__file__ or "").version < (1, 7):
        torch.backends.cudnn.allow_tf32 = TF32.get()


def _is_integer(value: Any) -> bool:
    if isinstance(value, Tensor):
        return not (value.dtype.is_floating_point or value.dtype.is_complex)
    return hasattr(type(value), "__index__")


def _is_cpu_array(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_cpu and value.ndim > 0


def _divide_tensor(divide: Method, input: Any, other: Any, **options: Any) -> Any:
    """Round integer division toward zero up to torch 1.5, and raise for torch 1.6."""
    # torch 1.4 accepted a GPU scalar, which the guided attention loss up to ESPnet 0.8 needs.
    if isinstance(other, Tensor) and other.is_cuda and not other.ndim and _is_cpu_array(input):
        other = other.cpu()
    if not (_is_integer(input) and _is_integer(other)) or "rounding_mode" in options:
        return divide(input, other, **options)
    target = get_caller_target(depth=2)
    if target.version >= (1, 7):
        return divide(input, other, **options)
    if target.version == (1, 6):
        raise RuntimeError(
            f"{_format_caller_location(depth=2)} divides integer tensors, which was an error in "
            "torch 1.6, the version of this recipe. Pass --torch-version 1.5 to round toward "
            "zero, or --torch-version 1.7 for true division."
        )
    _report_truncation(target, input, other)
    if torch.result_type(input, other) is torch.bool:
        input = input * 1
    return torch.div(input, other, rounding_mode="trunc", **options)


def _divide_reflected(divide: Method, tensor: Tensor, other: Any) -> Any:
    # Up to torch 1.6, `other / tensor` had the dtype of `tensor`, even for a float `other`.
    is_number = issubclass(type(other), Real)
    if is_number and _is_integer(tensor):  # noqa: SIM102
        if (target := get_caller_target(depth=2)).version < (1, 7):
            _report_truncation(target, other, tensor)
            if target.is_ambiguous:  # The quotient is exact, but a reciprocal would round.
                return torch.div(other, tensor.double()).to(tensor.dtype)
            return (tensor.double().reciprocal() * other).to(tensor.dtype)
    return divide(tensor, other)


def _report_truncation(target: TorchTarget, dividend: Any, divisor: Any) -> None:
    """Log the caller's line once. For edited code of an ambiguous `target`, reject a remainder."""
    location, code = _format_caller_location(depth=3), sys._getframe(3).f_code
    if target.is_ambiguous and not is_upstream_division(code.co_filename, code.co_qualname):
        divisor = torch.as_tensor(divisor).long()
        if not divisor.all() or torch.as_tensor(dividend).fmod(divisor).any():
            raise RuntimeError(
                f"{location} divides integers, and the result depends on the torch version "
                "that this code was written for: torch 1.4 rounds toward zero, and torch 1.7 does "
                "not. ESPnet 0.9.5 to 0.9.10 ran on both, and the checkout has no old environment "
                "that tells which. Pass --torch-version 1.4 or --torch-version 1.7 to "
                "`chainer-compat setup` or `chainer-compat run`."
            )
    elif location not in _logged_locations:
        _logged_locations.add(location)
        message = "%s divides integers, which rounds toward zero as in torch %d.%d."
        logger.warning(message, location, *target.version)


def _format_caller_location(depth: int) -> str:
    frame = sys._getframe(depth + 1)
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def _divide_in_place(divide: Method, tensor: Tensor, other: Any, **options: Any) -> Any:
    # For integers `/=` is an error since torch 1.6, so in any recipe it means truncation.
    is_integer_division = _is_integer(tensor) and _is_integer(other) and not options
    if is_integer_division and uses_espnet(sys._getframe(2).f_code.co_filename):
        return tensor.div_(other, rounding_mode="trunc")
    return divide(tensor, other, **options)


def _is_truncating(*operands: Any) -> bool:
    # Up to torch 1.12, `//` and `floor_divide` rounded toward zero.
    is_numeric = all(isinstance(operand, Tensor | Real) for operand in operands)
    return is_numeric and get_caller_target(depth=3).version < (1, 13)


def _floor_divide(divide: Method, input: Any, other: Any, **options: Any) -> Any:
    if _is_truncating(input, other):
        return torch.div(input, other, rounding_mode="trunc", **options)
    return divide(input, other, **options)


def _floor_divide_in_place(divide: Method, tensor: Tensor, other: Any) -> Any:
    if _is_truncating(other):
        return tensor.div_(other, rounding_mode="trunc")
    return divide(tensor, other)


def _floor_divide_reflected(divide: Method, tensor: Tensor, other: Any) -> Any:
    if _is_truncating(other):
        return torch.div(other, tensor, rounding_mode="trunc")
    return divide(tensor, other)


def _create_full_tensor(full: Method, *args: Any, **kwargs: Any) -> Any:
    # Up to torch 1.5, `torch.full(shape, 1)` returned floats.
    infers_dtype = kwargs.get("dtype") is None and kwargs.get("out") is None
    if infers_dtype and get_caller_target(depth=2).version < (1, 6):
        kwargs["dtype"] = torch.get_default_dtype()
    return full(*args, **kwargs)


def _zero_gradients(zero_grad: Method, owner: Any, *args: Any, **kwargs: Any) -> Any:
    # Before torch 2, gradients were set to zero, so momentum still updated unused parameters.
    if not args and not kwargs and get_caller_target(depth=2).version < (2, 0):
        return zero_grad(owner, set_to_none=False)
    return zero_grad(owner, *args, **kwargs)
