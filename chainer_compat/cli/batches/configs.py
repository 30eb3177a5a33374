"""Reading ESPnet's training configs, and the batching settings in them."""

import dataclasses
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import msgspec
import yaml

from chainer_compat.cli.batches.settings import BatchSettings
from chainer_compat.legacy.options import KEEP, LEGACY_BUDGET

# A config for a task's default model has no model-module, but has keys that other tasks lack.
_KEYS_BY_TASK = {
    "tts": {"batch_sort_key", "postnet_layers", "reduction_factor"},
    "st": {"asr_weight", "mt_weight"},
    "mt": {"tie_classifier", "tie_src_tgt_embedding"},
}
_ALIASES = {
    "batch_seqs": "batch_size",
    "batch_seq_maxlen_in": "maxlen_in",
    "batch_seq_maxlen_out": "maxlen_out",
}


def read_settings(configs: Iterable[Path], flags: Mapping[str, Any]) -> BatchSettings:
    """Merge `configs` in order, and then the `flags` that are not None."""
    # With `--keep batching`, a recipe calls ESPnet's own `make_batchset`.
    settings: dict[str, Any] = {"legacy_budget": LEGACY_BUDGET.get() or "batching" in KEEP.get()}
    for path in configs:
        config = _read_config(path)
        settings = _infer_task(path, config) | settings | _convert_settings(config, f"{path}: ")
    return BatchSettings(**settings | _convert_settings(flags, ""))


def merge_configs(configs: Iterable[Path]) -> dict[str, Any]:
    """Return the values that `configs` set, by names with underscores, and the implied "task"."""
    settings: dict[str, Any] = {}
    for path in configs:
        config = _read_config(path)
        settings = _infer_task(path, config) | settings | config
    return {key: value for key, value in settings.items() if value is not None}


def _infer_task(path: Path, config: Mapping[str, Any]) -> dict[str, str]:
    """Return the "task" that the keys of `config` imply, or else a recipe directory such as mt1."""
    tasks = [task for task, keys in _KEYS_BY_TASK.items() if keys & config.keys()]
    tasks += re.findall(r"/(st|mt)\d/conf/", path.absolute().as_posix())
    return {"task": tasks[0]} if tasks else {}


def _read_config(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            config = yaml.safe_load(file)
    except (yaml.YAMLError, RecursionError) as error:
        raise ValueError(f"{path}: not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(config, dict):
        raise ValueError(f'{path}: expected settings such as "batch-size: 32"')
    settings = {str(key).replace("-", "_"): value for key, value in config.items()}
    module = settings.get("model_module")
    if isinstance(module, str) and (task := re.search(r"e2e_(asr|st|mt|tts|vc)(?![a-z])", module)):
        settings["task"] = task[1]
    return {_ALIASES.get(key, key): value for key, value in settings.items()}


def _convert_settings(settings: Mapping[str, Any], error_prefix: str) -> dict[str, Any]:
    """Return each `BatchSettings` field in `settings`, converted to the field's type."""
    converted = {}
    for field in dataclasses.fields(BatchSettings):
        if (value := settings.get(field.name)) is not None:
            try:
                converted[field.name] = msgspec.convert(value, field.type, strict=False)
            except msgspec.ValidationError as error:
                raise ValueError(f"{error_prefix}{field.name.replace('_', '-')}: {error}") from None
    return converted
