"""Naming the batch on which a recipe's own `for` loop raises, as in decoding.

Such a loop calls no hook, and translation does not even call the loader. So the batch is inferred
from the traceback, which costs a step nothing. Every script that imports ESPnet loads this module,
so its other imports wait for an exception.
"""

import contextlib
import sys

from chainer_compat.legacy.importing.finder import call_after_import
from chainer_compat.legacy.importing.recipe_detection import is_library

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import ModuleType, TracebackType
    from typing import Any

_DECODER_MODULES = (
    "espnet.asr.chainer_backend.asr",
    *(f"espnet.asr.pytorch_backend.{name}" for name in ("asr", "asr_mix", "recog")),
    *(f"espnet.{task}.pytorch_backend.{task}" for task in ("mt", "st", "tts", "vc")),
)
_DECODER_NAMES = ("ctc_align", "decode", "enhance", "recog", "recog_v2", "trans")

_original_hooks: "list[Callable[..., Any]]" = []


def install_loop_notes(espnet: "ModuleType") -> None:
    """Annotate the exceptions of ESPnet's decoders, and any uncaught one, for a fork's loops."""
    if not _original_hooks:
        _original_hooks.append(sys.excepthook)
        sys.excepthook = _annotate_and_print
    for name in _DECODER_MODULES:
        call_after_import(name, _patch_decoders)


def _annotate_and_print(
    error_type: "Any", error: BaseException, traceback: "TracebackType | None"
) -> None:
    _add_notes(error)
    _original_hooks[0](error_type, error, traceback)


def _patch_decoders(module: "ModuleType") -> None:
    from chainer_compat.legacy.patching import wrap_method

    for name in _DECODER_NAMES:
        if getattr(vars(module).get(name), "__module__", None) == module.__name__:
            wrap_method(module, name, _run_decoder)


def _run_decoder(decode: "Callable[..., Any]", /, *args: "Any", **kwargs: "Any") -> "Any":
    try:
        return decode(*args, **kwargs)
    except Exception as error:
        _add_notes(error)
        raise


def _add_notes(error: BaseException) -> None:
    if not isinstance(error, Exception):
        return
    with contextlib.suppress(Exception):  # A failure here must not replace `error`.
        import traceback

        from chainer_compat.core.batch_notes import add_batch_note
        from chainer_compat.legacy.patches.loop_inspection import find_loop_batch
        from chainer_compat.legacy.patching import is_internal_module

        for frame, line_number in reversed(list(traceback.walk_tb(error.__traceback__))):
            module_name = str(frame.f_globals.get("__name__"))
            if not (is_library(frame.f_code.co_filename) or is_internal_module(module_name)):
                subject = f"The loop in {frame.f_code.co_name}"
                add_batch_note(error, subject, find_loop_batch(frame, line_number))
    add_relocation_note(error)


def add_relocation_note(error: BaseException) -> None:
    """Suggest `relocate` if another package's reader did not find a file."""
    if type(error) is FileNotFoundError and isinstance(error.filename, str):
        from chainer_compat.formats.errors import suggest_relocation

        hint = suggest_relocation(error.filename)
        if hint and (note := f"{hint[0].upper()}{hint[1:]}.") not in getattr(
            error, "__notes__", ()
        ):
            error.add_note(note)
