"""Letting a recipe's own `torch.load(path)["model"]` read the checkpoints that ESPnet wrote."""

import functools
import os
import pickle
from types import ModuleType
from typing import Any

from chainer_compat.legacy.patching import replace_names


@functools.cache  # `enable()` and the import hook can both apply this patch.
def patch_torch_load(torch: ModuleType) -> None:
    """Make weights-only `torch.load` accept the legacy format, NumPy values and `Namespace`.

    torch's allowlist is unchanged. Other files, and calls that turn weights-only loading off, still
    go to the original `torch.load`.
    """
    original = torch.serialization.load

    @functools.wraps(original)
    def load(f: Any, map_location: Any = None, pickle_module: Any = None, **options: Any) -> Any:
        if pickle_module is None and _is_weights_only(options) and _is_unsupported_by_torch(f):
            return _load_checkpoint(f, map_location, options)
        return original(f, map_location, pickle_module, **options)

    replace_names(torch.serialization, load=load)


def _is_weights_only(options: dict[str, Any]) -> bool:
    if options.get("weights_only") is not None:
        return bool(options["weights_only"])
    disable_flag = os.environ.get("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "").lower()
    return disable_flag not in ("1", "y", "yes", "true")


def _is_unsupported_by_torch(source: Any) -> bool:
    # Imported late, since this module loads while `import torch` is still running.
    from chainer_compat.training.snapshot.safe_load import needs_safe_load

    try:
        return needs_safe_load(source)
    except (AttributeError, TypeError, ValueError, RuntimeError):
        return False  # torch has its own messages for an invalid argument or archive.


def _load_checkpoint(source: Any, map_location: Any, options: dict[str, Any]) -> Any:
    from chainer_compat.training.snapshot.safe_load import safe_load
    from chainer_compat.training.snapshot.safe_load.errors import (
        CorruptFileError,
        UnsupportedContentError,
    )

    is_mapped = bool(options.get("mmap")) and isinstance(source, str | os.PathLike)
    try:
        return safe_load(
            source, map_location, mmap=is_mapped, encoding=options.get("encoding", "utf-8")
        )
    # Convert to the exception types of `torch.load`, which a recipe may catch.
    except CorruptFileError as error:
        raise RuntimeError(f"{source} is truncated or damaged: {error}") from error
    except UnsupportedContentError as error:
        raise pickle.UnpicklingError(f"Weights only load failed for {source}: {error}") from None
