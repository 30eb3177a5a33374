"""Reading a dictionary of `token id` lines, however an editor or a spreadsheet saved it."""

import builtins
import codecs
import functools
import os
import tempfile
from typing import Any


def read_dictionary(path: str) -> list[str]:
    """Return the token of each line. ESPnet numbers them from 1, whatever ids the lines give.

    Fields are separated by ASCII whitespace, as in Kaldi's sym2int.pl, so that a token may be an
    ideographic or a no-break space. A line that has an id and no token gives "".

    Raises:
        ValueError: A line is ambiguous or is not UTF-8.
    """
    with open(path, "rb") as file:
        lines = file.read().removeprefix(codecs.BOM_UTF8).rstrip().splitlines()
    tokens: list[str] = []
    blank_lines: list[int] = []
    for line_number, line in enumerate(lines, 1):
        if not (fields := line.split()):
            blank_lines.append(line_number)
            continue
        if line[:1].isspace() and len(fields) == 1 and fields[0].isdigit():
            fields.insert(0, b"")
        location = f"{path}, line {line_number}"
        try:
            token = fields[0].decode()
        except UnicodeDecodeError:
            raise ValueError(f"{location}: not UTF-8 text; save it as UTF-8") from None
        if len(fields) > 2 and not (fields[1].isdigit() and int(fields[1]) == len(tokens) + 1):
            raise ValueError(
                f"{location}: expected a token and its id, got {len(fields)} fields in "
                f"{line.decode(errors='replace')!r:.80}; a token cannot contain a space or a tab"
            )
        if blank_lines and fields[1:2] == [b"%d" % line_number]:  # The ids count the blank lines.
            tokens += [""] * (line_number - 1 - len(tokens))
        elif blank_lines and fields[1:2] != [b"%d" % (len(tokens) + 1)]:
            raise ValueError(
                f"{path}, line {blank_lines[0]}: blank line before {token!r}, whose id may be "
                f"{len(tokens) + 1} or {line_number}; delete the blank line, or give each token "
                "its id"
            )
        blank_lines.clear()
        tokens.append(token)
    return tokens


def normalize_dictionary(path: str) -> list[str]:
    """Return `read_dictionary(path)`, and make ESPnet's own parser find the same tokens."""
    tokens = read_dictionary(path)
    with open(path, "rb") as file:
        espnet_tokens = [line.decode(errors="replace").split(" ")[0] for line in file]
    if tokens != espnet_tokens:
        lines = (f"{token} {token_id}\n" for token_id, token in enumerate(tokens, 1))
        override_contents(path, "".join(lines).encode())
    return tokens


def override_contents(path: str, contents: bytes) -> None:
    """Make `open(path)` read `contents` in this process. The file itself is not changed.

    Each of ESPnet's programs parses the dictionary inline, and stores its path in model.json, so
    there is no function to replace and the path cannot be that of a copy.
    """
    original_open, absolute_path = builtins.open, os.path.abspath(path)

    @functools.wraps(original_open)
    def open_overridden(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        is_read = isinstance(file, str | os.PathLike) and mode in ("r", "rb", "rt")
        if is_read and os.path.abspath(file) == absolute_path:
            with tempfile.TemporaryFile() as copy:
                copy.write(contents)
                copy.seek(0)
                file = os.dup(copy.fileno())
        return original_open(file, mode, *args, **kwargs)

    builtins.open = open_overridden
