"""Output helpers that print ids and paths literally, never as markup or escape sequences."""

import json
import sys
from typing import Any


def escape_unprintable(text: object) -> str:
    """Escape the control characters in `text`, which a terminal would otherwise interpret."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def print_error(message: str) -> None:
    print(f"error: {escape_unprintable(message)}", file=sys.stderr)


def print_json(report: Any) -> None:
    print(json.dumps(report, indent=2, allow_nan=False))
