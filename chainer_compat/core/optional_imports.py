"""Access to optional libraries without importing them."""

import sys
from typing import Any


def get_loaded_torch() -> Any:
    """Return the module `torch` if this process has imported it, and otherwise None."""
    return sys.modules.get("torch")
