"""The one line that a trainer logs at its start."""

import logging
import os
import sys

from chainer_compat.legacy.importing.recipe_detection import describe_espnet
from chainer_compat.legacy.options import format_active_flags
from chainer_compat.legacy.replacement.install import list_decisions
from chainer_compat.legacy.replacement.selection import summarize_decisions

logger = logging.getLogger(__name__)
_logged_process_ids: set[int] = set()


def log_startup_line(version: str) -> None:
    """Log this package's `version`, the decisions and the options, once in each process."""
    if os.getpid() in _logged_process_ids:
        return
    _logged_process_ids.add(os.getpid())
    package = next(iter(sys.modules["espnet"].__path__))
    replaced, kept = summarize_decisions(list_decisions())
    sentences = [
        f"chainer-compat {version} runs {describe_espnet(package)}",
        f"Replaced: {', '.join(replaced) or 'nothing'}",
        *(f"Keeping your {description}" for description in kept),
        f"Options: {' '.join(format_active_flags()) or 'none'}",
    ]
    # ESPnet's default verbosity shows nothing below a warning.
    logger.warning("%s.", ". ".join(sentences))
