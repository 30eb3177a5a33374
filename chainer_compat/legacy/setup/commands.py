"""Running pip, uv, conda and git, so that a failure ends in one line with its cause."""

import os
import re
import subprocess
import sys
from collections.abc import Mapping, Sequence

# The most specific first: an exception, then a tool's own error with its indented continuation.
_CAUSE_PATTERNS = (
    r"\b\w+Error(?:: |\().+",
    r"(?im)^ *(?:error\b|fatal:|critical\b|\N{MULTIPLICATION SIGN}).*(?:\n +\S.*)*",
    r".+(?=\s*\Z)",
)
_MAX_CAUSE_LENGTH = 400


def run_command(
    command: Sequence[str], purpose: str, variables: Mapping[str, str] | None = None
) -> None:
    """Run `command` with the extra environment `variables`, and pass its output through.

    Raises:
        OSError: If the command fails. The message has `purpose` and the cause from stderr.
    """
    environment = {**os.environ, **(variables or {})}
    lines = []
    with subprocess.Popen(
        command, env=environment, stderr=subprocess.PIPE, text=True, errors="replace"
    ) as process:
        for line in process.stderr or ():
            sys.stderr.write(line)
            lines.append(line)
    if process.returncode:
        cause = _find_cause("".join(lines)) or f"exit status {process.returncode}"
        raise OSError(f"{purpose} failed: {cause}")


def _find_cause(stderr: str) -> str | None:
    for pattern in _CAUSE_PATTERNS:
        if match := re.search(pattern, stderr):
            return " ".join(match[0].split())[:_MAX_CAUSE_LENGTH]
    return None
