"""Giving `--ctc-type warpctc` the results of warp-ctc.

From 0.6.3 on, ESPnet replaces warp-ctc with `torch.nn.CTCLoss` when torch is recent. That loss is
infinite for an utterance too short for its text, where warp-ctc's was zero, and the trainer then
skips the update. With `reduce=False`, as in the multi-speaker models, ESPnet also divides it by the
batch size, which warp-ctc did not.
"""

import functools
import importlib
import inspect
import logging
import re
from types import ModuleType
from typing import Any

import torch

from chainer_compat.legacy.patches.short_utterances import report_short_utterances
from chainer_compat.legacy.patches.torch_version import get_torch_target
from chainer_compat.legacy.patching import Method, wrap_method
from chainer_compat.training.state.ctc_scale import get_keeps_builtin_ctc

logger = logging.getLogger(__name__)


def restore_warpctc(module: ModuleType) -> None:
    """Patch the class `CTC` in `module`, `espnet.nets.pytorch_backend.ctc`, even if edited."""
    if isinstance(getattr(module, "CTC", None), type):
        wrap_method(module.CTC, "__init__", _initialize_ctc)


def _initialize_ctc(initialize: Method, ctc: Any, *args: Any, **kwargs: Any) -> None:
    initialize(ctc, *args, **kwargs)
    call = inspect.signature(initialize).bind(ctc, *args, **kwargs)
    call.apply_defaults()
    is_warpctc = call.arguments.get("ctc_type") == "warpctc"
    if is_warpctc and not call.arguments.get("reduce", True) and _ran_warpctc(initialize):
        ctc.register_forward_pre_hook(_switch_to_warpctc)
    for loss in ctc.modules():
        if isinstance(loss, torch.nn.CTCLoss):
            loss.zero_infinity |= is_warpctc
            if loss.zero_infinity:
                loss.register_forward_pre_hook(_check_lengths, with_kwargs=True)


def _ran_warpctc(initialize: Method) -> bool:
    """Return whether the recipe's torch is older than the version that `initialize` tests for."""
    code = inspect.unwrap(initialize).__code__
    matches = (re.fullmatch(r"(\d+)\.(\d+)\.\d+", str(value)) for value in code.co_consts)
    thresholds = [(int(match[1]), int(match[2])) for match in matches if match]
    return bool(thresholds) and get_torch_target(code.co_filename).version < thresholds[0]


def _switch_to_warpctc(ctc: Any, args: tuple[Any, ...]) -> None:
    # Not in `__init__`: a recipe resumes after it has built its model.
    if getattr(ctc, "ctc_type", None) == "builtin" and not get_keeps_builtin_ctc():
        loss_class = importlib.import_module("warpctc_pytorch").CTCLoss
        ctc.ctc_type, ctc.ctc_loss = "warpctc", loss_class(size_average=True, reduce=False)
        _log_switch()


@functools.cache
def _log_switch() -> None:
    logger.warning(
        "CTC was set back to warpctc, whose per-utterance losses are not divided by the batch "
        "size. If this recipe ran on a torch for which ESPnet chose builtin, pass --torch-version."
    )


def _check_lengths(loss: torch.nn.CTCLoss, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    names = ("log_probs", "targets", "input_lengths", "target_lengths")
    arguments = dict(zip(names, args, strict=False)) | kwargs
    report_short_utterances(*(arguments[name] for name in names[1:]))
