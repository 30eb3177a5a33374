"""Reading the torch version of the environment that a checkout used to run in.

Only shell scripts and package metadata are read. Nothing is executed or imported.
"""

import glob
import os
import re
from collections.abc import Iterator

# chainer-compat requires this version, so an environment that has it is not an old one.
_MIN_CURRENT_VERSION = (2, 10)
_SITE_PACKAGES = "lib/python*/site-packages"
_ASSIGNMENT = re.compile(r"\s*(?:export\s+)?(\w+)=(\S+)")
# The prefix of `bin/activate`, of conda's `etc/profile.d/conda.sh`, or of an entry of PATH.
_PREFIX = re.compile(r"(/[^\s:;]*?)/(?:bin|etc/profile\.d)\b")
_ACTIVATED_NAME = re.compile(r"\bactivate[ \t]+([^\s;&|]+)")


def find_torch_version(checkout: str) -> tuple[int, int] | None:
    """Return the (major, minor) torch version of the old environment of `checkout`, or None.

    The environment that the recipe's path.sh or tools/activate_python.sh activates takes
    precedence over the others in tools/. Environments that disagree give no version.
    """
    tools = os.path.join(glob.escape(checkout), "tools")
    installed = glob.glob(f"{tools}/*") + glob.glob(f"{tools}/*/envs/*")
    scripts = ["path.sh", os.path.join(checkout, "tools", "activate_python.sh")]
    activated = [_list_activated_prefixes(script, checkout, installed) for script in scripts]
    for prefixes in (*activated, installed):
        if versions := set(filter(None, map(_read_torch_version, prefixes))):
            return versions.pop() if len(versions) == 1 else None
    return None


def _list_activated_prefixes(script: str, checkout: str, installed: list[str]) -> list[str]:
    """Return the environment directories that `script` activates or puts on PATH."""
    text = _read_script(script, checkout)
    prefixes = _PREFIX.findall(text) + re.findall(r"PYTHONUSERBASE=(/\S+)", text)
    names = [name for name in _ACTIVATED_NAME.findall(text) if name != "base"]
    if names:
        registered = _read_text(os.path.expanduser("~/.conda/environments.txt")).splitlines()
        prefixes = [
            _find_conda_environment(name, prefixes, installed + registered) for name in names
        ]
    return [_relocate_prefix(prefix, checkout) for prefix in prefixes if prefix]


def _read_script(script: str, checkout: str) -> str:
    """Return the text of `script` without comments and quotes, and with its variables expanded."""
    variables = {"HOME": os.path.expanduser("~"), "MAIN_ROOT": checkout}
    lines = []
    for line in _read_text(script).splitlines():
        line = re.sub(r"(?:^|\s)#.*|[\"']", "", line).replace("~/", "$HOME/")
        line = re.sub(r"\$\{?(\w+)\}?", lambda match: variables.get(match[1], "?"), line)
        if (assignment := _ASSIGNMENT.match(line)) and assignment[1] != "MAIN_ROOT":
            variables[assignment[1]] = assignment[2]
        lines.append(line)
    return "\n".join(lines)


def _find_conda_environment(name: str, roots: list[str], known_prefixes: list[str]) -> str | None:
    """Return the prefix of `conda activate name`. `roots` are the script's conda installations."""
    if os.path.isabs(name):
        return name
    candidates = [os.path.join(root, "envs", name) for root in roots]
    candidates += [prefix for prefix in known_prefixes if prefix.endswith(f"/envs/{name}")]
    return next(filter(os.path.isdir, candidates), None)


def _relocate_prefix(prefix: str, checkout: str) -> str:
    """Map a prefix in the tools/ of a moved or copied checkout to its current location."""
    _, separator, relative_path = prefix.rpartition("/tools/")
    relocated = os.path.join(checkout, "tools", relative_path)
    return relocated if separator and os.path.isdir(relocated) else prefix


def _read_torch_version(prefix: str) -> tuple[int, int] | None:
    for text in _iter_version_texts(glob.escape(prefix)):
        if match := re.search(r"(?:torch-|__version__ = .)(\d+)\.(\d+)", text):
            version = int(match[1]), int(match[2])
            return version if version < _MIN_CURRENT_VERSION else None
    return None


def _iter_version_texts(prefix_pattern: str) -> Iterator[str]:
    yield from map(_read_text, glob.glob(f"{prefix_pattern}/{_SITE_PACKAGES}/torch/version.py"))
    for pattern in (f"{_SITE_PACKAGES}/torch-[0-9]*", "conda-meta/pytorch-[0-9]*"):
        yield from map(os.path.basename, glob.glob(f"{prefix_pattern}/{pattern}"))


def _read_text(path: str) -> str:
    try:
        with open(path, encoding="utf-8-sig", errors="replace") as file:
            return file.read()
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError, PermissionError):
        return ""
