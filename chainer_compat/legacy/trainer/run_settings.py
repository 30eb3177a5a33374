"""The flags and configs of the running program, as JSON-serializable values."""

import argparse
import inspect
import json
import os
import re
import sys
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from chainer_compat.legacy.trainer.deferred_config import get_deferred_config
from chainer_compat.training.output.atomic_write import MODEL_CONFIG, read_stored_bytes

_STRUCTURED_SUFFIXES = (".yaml", ".yml", ".json")
_TEXT_SUFFIXES = (".conf", ".cfg", ".ini", ".toml")
_MAX_CONFIG_BYTES = 2**18
_MAX_ITEM_COUNT = 100
_JOB_ID_VARIABLES = ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "JOB_ID")


def get_program_settings(output_directory: Path) -> dict[str, Any]:
    """Return the settings from the callers' parsed arguments, or else from the command line."""
    if not (arguments := get_arguments()):
        return {"the command line": _to_json_value(_parse_command_line(), output_directory)}
    if "configargparse" in sys.modules:  # It has merged the configs into the arguments.
        arguments = drop_config_arguments(arguments)
    return to_flags(arguments, output_directory)


def read_model_configs(output_directory: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the flags in the stored and in the staged `model.json`; {} if none is staged."""

    def parse_config(text: bytes | None) -> dict[str, Any]:
        try:
            stored = json.loads(text or b"")
            arguments = stored[-1] if isinstance(stored, list) else stored
            return to_flags(drop_config_arguments(arguments), output_directory)
        except (AttributeError, LookupError, TypeError, ValueError):
            return {}

    deferred = get_deferred_config(output_directory)
    if not (deferred and (staged := read_stored_bytes(deferred.staging_path))):
        return {}, {}
    return parse_config(read_stored_bytes(output_directory / MODEL_CONFIG)), parse_config(staged)


def get_arguments() -> dict[str, Any]:
    """Return the callers' parsed arguments. Of two values for one name, the innermost counts."""
    arguments: dict[str, Any] = {}
    for namespace in iter_namespaces():
        arguments = {**vars(namespace), **arguments}
    return arguments


def drop_config_arguments(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {name: v for name, v in arguments.items() if not re.fullmatch(r"config\d?", name)}


def to_flags(arguments: Mapping[str, Any], directory: Path) -> dict[str, Any]:
    return {f"--{k.replace('_', '-')}": _to_json_value(v, directory) for k, v in arguments.items()}


def iter_namespaces() -> Iterator[argparse.Namespace]:
    """Yield the parsed arguments among the callers' local variables, innermost first.

    A hook in argparse would miss a Namespace that was parsed before `enable()`, built by hand, or
    passed to a spawned rank.
    """
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if not frame.f_globals.get("__name__", "").startswith("chainer_compat."):
            values = list(frame.f_locals.values())
            yield from (value for value in values if type(value) is argparse.Namespace)


def _parse_command_line() -> dict[str, Any]:
    words: dict[str, list[str]] = {}
    flag = "arguments"
    for word in sys.argv[1:]:
        if match := re.fullmatch(r"(--?[A-Za-z][\w.-]*|[\w.+]+(?==))(?:=(.*))?", word, re.DOTALL):
            flag = match[1]
            words[flag] = [] if match[2] is None else [match[2]]
        else:
            words.setdefault(flag, []).append(word)
    return {flag: values[0] if len(values) == 1 else values for flag, values in words.items()}


def _to_json_value(value: Any, directory: Path | None) -> Any:
    """Convert `value`. Given the output `directory`, replace config paths by their contents."""
    if isinstance(value, argparse.Namespace):
        value = vars(value)
    if isinstance(value, set | frozenset):
        value = sorted(value, key=str)
    if isinstance(value, Mapping | list | tuple):
        directory = directory if len(value) <= _MAX_ITEM_COUNT else None
        if isinstance(value, Mapping):
            converted: Any = {str(k): _to_json_value(v, directory) for k, v in value.items()}
        else:
            converted = [_to_json_value(item, directory) for item in value]
        if len(converted) > _MAX_ITEM_COUNT:  # A dictionary's tokens.
            checksum = zlib.crc32(json.dumps(converted, sort_keys=True).encode())
            return f"{len(converted)} items with checksum {checksum:08x}"
        return converted
    if isinstance(value, str | os.PathLike):
        text = os.fsdecode(value)
        contents = _read_config(Path(text), directory) if directory else None
        return _replace_job_id(text) if contents is None else _to_json_value(contents, None)
    if hasattr(value, "tolist"):
        return _to_json_value(value.tolist(), None)
    is_scalar = value is None or isinstance(value, int | float)
    return value if is_scalar else str(getattr(value, "__name__", type(value).__name__))


def _read_config(path: Path, directory: Path) -> Any:
    if path.suffix not in _STRUCTURED_SUFFIXES + _TEXT_SUFFIXES or not os.path.isfile(path):
        return None
    is_output = path.suffix == ".json" and path.resolve().parent == directory.resolve()
    if is_output or path.stat().st_size > _MAX_CONFIG_BYTES:
        return None
    text = path.read_text(errors="replace")
    try:
        if path.suffix in _STRUCTURED_SUFFIXES:
            contents = (json.loads if path.suffix == ".json" else yaml.safe_load)(text)
            # Each run.sh rewrites its manifests, which are compared as data.
            return None if isinstance(contents, dict) and "utts" in contents else contents
    except (ValueError, yaml.YAMLError):
        pass
    lines = (line.strip() for line in text.splitlines())
    contents = {}
    for line in (line for line in lines if line and not line.startswith(("#", ";"))):
        key, *value = re.split(r"\s*[=:]\s*", line, maxsplit=1)
        contents.setdefault(key, []).extend(value)
    return {key: " ".join(values) for key, values in contents.items()}


def _replace_job_id(text: str) -> str:
    # Data that is copied to a node's disk has another path in each job.
    for name in _JOB_ID_VARIABLES if "/" in text else ():
        if job_id := os.environ.get(name):
            text = re.sub(rf"(?<!\d){re.escape(job_id)}(?!\d)", f"${name}", text)
    return text
