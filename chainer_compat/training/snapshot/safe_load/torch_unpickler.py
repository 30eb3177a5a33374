"""The unpickler for torch files: the weights-only allowlist, plus validated NumPy values."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import _weights_only_unpickler as weights_only

from chainer_compat.training.snapshot.safe_load.unpickler import RestrictedUnpickler


def get_torch_globals() -> dict[str, Any]:
    """Return torch's default weights-only allowlist, by qualified name."""
    # Tensors from the `torch.sparse.*Tensor` constructors would escape index validation.
    allowed = weights_only._get_allowed_globals().items()
    return {name: value for name, value in allowed if not name.startswith("torch.sparse.")}


class TorchUnpickler(RestrictedUnpickler):
    """Also loads what torch allows by default, and what the user added to torch's safe globals.

    Args:
        file, encoding: As for `RestrictedUnpickler`.
        overrides: Replacements for entries of torch's allowlist.
    """

    def __init__(
        self,
        file: Any,
        encoding: str = "utf-8",
        overrides: Mapping[str, Callable[..., Any]] | None = None,
    ) -> None:
        user_globals = weights_only._get_user_allowed_globals()
        allowed = {**user_globals, **get_torch_globals(), **(overrides or {})}
        super().__init__(file, allowed, list(user_globals.values()), encoding)

    def load(self) -> Any:
        try:
            return super().load()
        finally:
            # This also empties torch's list of sparse tensors that await validation.
            with torch.sparse.check_sparse_tensor_invariants():
                torch._utils._validate_loaded_sparse_tensors()
