"""The options that `run`, `setup` and `enable` share. To add one, add an entry to `OPTIONS`.

An option's value is the first of: its environment variable, which `run` and `enable` set; the copy
of that variable that `run` adds to PATH; the configuration that `setup` saved; its default.
"""

import os
import re
from collections import ChainMap
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from chainer_compat.legacy.known_versions import load_version_tables
from chainer_compat.legacy.saved_configuration import saved_configuration

# Kaldi's slurm.pl and queue.pl forward only PATH, and a job that lost an option would be another
# experiment. So `run` also encodes each option in PATH, as a nonexistent directory.
_PATH_PREFIX = "/nonexistent/chainer-compat/"
_ESCAPED_SEPARATOR = "%3A"


@dataclass(frozen=True)
class Option[T]:
    """One setting, such as `legacy_budget`, which is `--legacy-budget` on the command line.

    Attributes:
        name: The keyword in `enable`.
        help: One sentence for `--help`.
        parse: Converts text to a value, or raises a ValueError that states the valid format.
        default: The text to parse if the option is not set.
        metavar: The placeholder for the value in `--help`.
        is_repeatable: Whether the flag may be repeated. The values are joined with commas.
    """

    name: str
    help: str
    parse: Callable[[str], T]
    default: str
    metavar: str | None = None
    is_repeatable: bool = False

    @property
    def flag(self) -> str:
        return "--" + self.name.replace("_", "-")

    @property
    def variable(self) -> str:
        return "CHAINER_COMPAT_" + self.name.upper()

    @property
    def is_switch(self) -> bool:
        return self.parse is _parse_switch

    def is_given(self) -> bool:
        """Return whether a flag, a variable, `enable` or `setup` has set this option."""
        return self.variable in _get_variables()

    def get_text(self) -> str:
        """Return the active value as unparsed text."""
        return _get_variables().get(self.variable, self.default)

    def get(self) -> T:
        """Return the active value. Do not cache the result, since `enable` can change it."""
        return self._parse_text(self.get_text(), self.variable)

    def format_flag(self) -> str:
        """Return the command-line flag that sets the active value."""
        if not self.is_switch:
            return f"{self.flag} {self.get_text()}"
        return self.flag if self.get() else self.flag.replace("--", "--no-", 1)

    def format_value(self, value: Any) -> str:
        """Validate `value`, from `enable` or the command line, and return its text."""
        if isinstance(value, bool):
            value = int(value)
        elif self.is_repeatable and not isinstance(value, str):
            value = ",".join(value)
        self._parse_text(str(value), self.flag)
        return str(value)

    def _parse_text(self, text: str, origin: str) -> T:
        try:
            return self.parse(text)
        except ValueError as error:
            raise ValueError(f"{origin}: {error}") from None


def _get_variables() -> Mapping[str, str]:
    return ChainMap(os.environ, _parse_path_variables(), saved_configuration.variables)


def _parse_switch(text: str) -> bool:
    if text not in ("", "0", "1"):
        raise ValueError(f"expected 1 or 0, not {text!r}")
    return text == "1"


def _parse_seconds(text: str) -> float:
    if not re.fullmatch(r"(\d+(\.\d+)?[smh])+", text):
        raise ValueError(f"expected a time with its unit, such as 90s, 30m or 1h30m, not {text!r}")
    units = {"s": 1, "m": 60, "h": 3600}
    return sum(float(number) * units[unit] for number, unit in re.findall(r"([\d.]+)(.)", text))


def _parse_torch_version(text: str) -> tuple[int, int] | None:
    if text == "auto":
        return None
    if not (match := re.fullmatch(r"(\d+)\.(\d+)(\.\d\S*)?", text)):
        raise ValueError(f"expected a version such as 1.4 or 1.7.1, or auto, not {text!r}")
    return int(match[1]), int(match[2])


def _parse_part_names(text: str) -> frozenset[str]:
    names = frozenset(text.replace(",", " ").split()) - {"none"}
    known_names = load_version_tables().keys()
    if unknown := names - {*known_names, "all"}:
        raise ValueError(
            f"unknown part {min(unknown)!r}; choose from {', '.join(known_names)}, all and none"
        )
    return frozenset(known_names) if "all" in names else names


LEGACY_BUDGET = Option(
    "legacy_budget",
    "Make ESPnet's batches, which can exceed --batch-bins (the default), or enforce the caps.",
    _parse_switch,
    "1",
)
TORCH_VERSION = Option(
    "torch_version",
    "The torch version that the recipe was written for, such as 1.4 or 1.7; or auto.",
    _parse_torch_version,
    "auto",
    metavar="VERSION",
)
ALLOW_COMMANDS = Option(
    "allow_commands", 'Run the shell command in a feat that ends in "|".', _parse_switch, "0"
)
KEEP = Option(
    "keep",
    f"Keep ESPnet's code for a part: {', '.join(load_version_tables())}, all or none. Repeatable.",
    _parse_part_names,
    "none",
    metavar="PART",
    is_repeatable=True,
)
AUTO_RESUME = Option(
    "auto_resume",
    "Resume from the latest snapshot, and write one on SIGTERM or SIGUSR1.",
    _parse_switch,
    "0",
)
SNAPSHOT_EVERY = Option(
    "snapshot_every",
    "With --auto-resume, the maximum interval between snapshots.",
    _parse_seconds,
    "30m",
    metavar="TIME",
)
DETERMINISTIC = Option(
    "deterministic",
    "Use deterministic CUDA kernels, so that a resume on a GPU is exact. Training is slower.",
    _parse_switch,
    "0",
)
TF32 = Option(
    "tf32",
    "Use TF32 in cuDNN and in matrix products: faster, and less precise.",
    _parse_switch,
    "0",
)

OPTIONS: tuple[Option[Any], ...] = (
    LEGACY_BUDGET,
    TORCH_VERSION,
    ALLOW_COMMANDS,
    KEEP,
    AUTO_RESUME,
    SNAPSHOT_EVERY,
    DETERMINISTIC,
    TF32,
)


def to_variables(values: Mapping[str, Any]) -> dict[str, str]:
    """Convert `values`, keyed by option name, to environment variables. None is skipped."""
    by_name = {option.name: option for option in OPTIONS}
    if unknown := values.keys() - by_name.keys():
        raise TypeError(f"unknown option {min(unknown)!r}; choose from {', '.join(by_name)}")
    return {
        by_name[name].variable: by_name[name].format_value(value)
        for name, value in values.items()
        if value is not None
    }


def format_active_flags() -> list[str]:
    """Return the command-line flag of each option that differs from its default."""
    return [
        option.format_flag() for option in OPTIONS if option.get() != option.parse(option.default)
    ]


def build_environment(variables: Mapping[str, str]) -> dict[str, str]:
    """Return `os.environ` with `variables` added, and set up so that Python calls `enable()`."""
    startup = os.path.join(os.path.dirname(__file__), "startup")
    inherited = os.environ.get("PYTHONPATH")
    paths = [path for path in inherited.split(os.pathsep) if path != startup] if inherited else []
    entries = [
        f"{_PATH_PREFIX}{name}={text.replace(os.pathsep, _ESCAPED_SEPARATOR)}"
        for name, text in variables.items()
    ]
    return {
        **os.environ,
        **variables,
        "PATH": os.pathsep.join([*os.get_exec_path(), *entries]),
        "PYTHONPATH": os.pathsep.join([startup, *paths]),
    }


def _parse_path_variables() -> dict[str, str]:
    entries = [p.removeprefix(_PATH_PREFIX) for p in os.get_exec_path() if _PATH_PREFIX in p]
    pairs = [entry.replace(_ESCAPED_SEPARATOR, os.pathsep).partition("=") for entry in entries]
    return {name: text for name, _, text in pairs}
