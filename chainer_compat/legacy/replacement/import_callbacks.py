"""The import callbacks that start the replacement of ESPnet's definitions.

Every script that imports ESPnet loads this module. The rest of the package is imported only with
an ESPnet module that has something to replace.
"""

import os
import sys

from chainer_compat import __version__
from chainer_compat.legacy.importing.finder import call_after_import
from chainer_compat.legacy.known_versions import list_replaceable_modules

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType

_deferred_modules: "list[ModuleType]" = []


def register_callbacks(espnet: "ModuleType") -> None:
    """Register the callbacks. The import hook calls this with the package `espnet`."""
    for name in list_replaceable_modules():
        call_after_import(name, _replace_or_defer)
    call_after_import("torch", lambda torch: _prepare_trainer(torch.optim.Optimizer, "__init__"))
    call_after_import("chainer", lambda chainer: _prepare_trainer(chainer.Optimizer, "setup"))


def _is_script_in(directory: str) -> bool:
    """Return whether the running script is in the checkout's `directory`, such as "utils"."""
    checkout = os.path.dirname(os.path.realpath(next(iter(sys.modules["espnet"].__path__))))
    return os.path.dirname(os.path.realpath(sys.argv[0])) == os.path.join(checkout, directory)


def _replace_or_defer(module: "ModuleType") -> None:
    # A recipe starts its tools hundreds of times, and most of them use no replaced definition.
    has_preprocessing = any(argument.startswith("--preprocess") for argument in sys.argv)
    has_framework = "torch" in sys.modules or "chainer" in sys.modules
    if not (has_preprocessing or has_framework) and _is_script_in("utils"):
        _deferred_modules.append(module)
        return
    from chainer_compat.legacy.replacement.install import replace_definitions

    # ESPnet's own programs do not warn: the trainers among them log the startup line instead.
    replace_definitions(module, warn=not any(map(_is_script_in, ("espnet/bin", "utils"))))


def _prepare_trainer(optimizer_class: type, method_name: str) -> None:
    """Log the startup line when an optimizer is created: not every fork's trainer has a Trainer."""
    from chainer_compat.legacy.patching import Method, wrap_method
    from chainer_compat.legacy.replacement.startup_log import log_startup_line

    def log_and_call(function: Method, /, *args: object, **kwargs: object) -> object:
        log_startup_line(__version__)
        return function(*args, **kwargs)

    wrap_method(optimizer_class, method_name, log_and_call)
    while _deferred_modules:
        _replace_or_defer(_deferred_modules.pop(0))
