"""Finding the paths in one value: a path, a Kaldi specifier or a shell command."""

import re
from collections.abc import Callable

from chainer_compat.formats.feat_syntax import parse_command

# Takes a path, which may end in `:offset`, `:key` or `[range]`, and returns its replacement.
type PathMapper = Callable[[str], str]

# `--option=` or `ark,t:`, and then a path. Phonemes such as `/ah/ /b/` and URLs are not paths.
_PATH = re.compile(r"(\s*(?:[^\s/]*[=:](?!//))?)((?:/+[^\s/][^/]*|\.\.)/+[^\s/].*)")
_NEXT_PATH = re.compile(r"""[\s"'=]/""")
_LIST_SEPARATOR = re.compile(r",(?=/)")
_SHELL_SEGMENT = re.compile(
    r"""'([^']*+)' | "((?:[^"\\]|\\.)*+)" | ((?:[^\s'"|;&<>()\\]|\\.)++)""", re.VERBOSE | re.DOTALL
)
_SPECIAL_IN_QUOTES = r"""["\\$`]"""
_SPECIAL_UNQUOTED = r"""[ \t'"|;&<>()\\$`*?]"""
_EXPANSION = re.compile(r"(?<!\\)[$`]")
_SUFFIX_START = re.compile(r":|\[[-0-9:, ]*\]\Z")


def rewrite_value(value: str, map_path: PathMapper) -> str:
    """Return `value` with each path in it replaced by `map_path(path)`."""
    if "/" not in value:
        return value
    is_single_path = _PATH.match(value) and not _NEXT_PATH.search(value, value.index("/"))
    if is_single_path and parse_command(value) is None:
        return _rewrite_paths(value, map_path)
    return _SHELL_SEGMENT.sub(lambda segment: _rewrite_segment(segment, map_path), value)


def _rewrite_paths(word: str, map_path: PathMapper) -> str:
    """Rewrite a path or a comma-separated list of paths, in which spaces are literal."""
    if not (match := _PATH.fullmatch(word.rstrip())):
        return word
    return match[1] + ",".join(map(map_path, _LIST_SEPARATOR.split(match[2]))) + word[match.end() :]


def _rewrite_segment(segment: re.Match[str], map_path: PathMapper) -> str:
    """Rewrite a quoted or unquoted part of a shell word, and retain its quoting."""
    single_quoted, double_quoted, unquoted = segment.groups()
    if "/" not in segment[0]:
        return segment[0]
    if single_quoted is not None:
        rewritten = rewrite_value(single_quoted, map_path)
        return "'" + rewritten.replace("'", r"'\''") + "'"
    if _EXPANSION.search(segment[0]) or segment.string.endswith(("'", '"'), 0, segment.start()):
        return segment[0]  # The segment is not a complete path.
    quote, special = ("", _SPECIAL_UNQUOTED) if unquoted else ('"', _SPECIAL_IN_QUOTES)
    text = re.sub(rf"\\({'.' if unquoted else special})", r"\1", unquoted or double_quoted)
    rewritten = (_rewrite_paths if unquoted else rewrite_value)(text, map_path)
    if rewritten == text:
        return segment[0]
    if unquoted:  # Escape what was escaped, such as a bracket.
        special = "|".join([special, *map(re.escape, re.findall(r"\\(.)", unquoted))])
    return quote + re.sub(special, r"\\\g<0>", rewritten) + quote


def list_file_names(path: str) -> list[str]:
    """Return the prefixes of `path` that may name its file, shortest first."""
    return [*(path[: match.start()] for match in _SUFFIX_START.finditer(path)), path]
