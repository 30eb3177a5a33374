"""The trainers' `json.load` of a data.json, which returns a manifest instead of a dict.

That happens only if all the code that would receive the entries is unedited. Keeping this part also
disables the index of `patches/preloading.py`, and `patches/torch_compiler_import.py`.
"""

import functools
import json
import sys
from types import FunctionType, ModuleType
from typing import Any

from chainer_compat.core.background_read import take_result
from chainer_compat.legacy.patching import is_internal_module, wrap_method
from chainer_compat.legacy.replacement.install import list_kept_decisions
from chainer_compat.legacy.replacement.monkeypatch_detection import find_patched_definitions
from chainer_compat.legacy.replacement.spec import Replacement

_TRAINERS = (
    "espnet.asr.chainer_backend.asr",
    "espnet.asr.pytorch_backend.asr_mix",
    *(f"espnet.{task}.pytorch_backend.{task}" for task in ("asr", "mt", "st", "tts", "vc")),
)
_PROXY_NAME = "_chainer_compat_json"
# A trainer's globals that receive the entries, the batches or an iterator over them.
_CONSUMERS = {
    "make_batchset": "espnet.utils.training.batchfy",
    "LoadInputsAndTargets": "espnet.utils.io_utils",
    "TransformDataset": "espnet.utils.dataset",
    "ChainerDataLoader": "espnet.utils.dataset",
}
_CLASSES = ("CustomUpdater", "CustomEvaluator")
# These receive only arrays.
_EDITABLE_GLOBALS = ("CustomConverter", "CustomConverterMulEnc")


class _JsonProxy:
    """The module `json` as `trainer.train` sees it. That function loads only data.json files."""

    def __init__(self, trainer: ModuleType) -> None:
        self._trainer = trainer

    def __getattr__(self, name: str) -> Any:
        return getattr(self._trainer.json, name)

    def load(self, file: Any) -> Any:
        if not _is_data_path_upstream(self._trainer):
            return self._trainer.json.load(file)
        from chainer_compat.corpus.manifest.mapping import Manifest
        from chainer_compat.corpus.manifest.opening import open_copy

        name = str(getattr(file, "name", "data.json"))
        find_index = functools.partial(take_result, "index")
        return {"utts": Manifest(name, *open_copy(name, file, find_index))}


def _is_data_path_upstream(trainer: ModuleType) -> bool:
    """Return whether no code of a fork's would receive the entries, at this moment."""
    names, decisions = vars(trainer), list_kept_decisions()
    kept = {(decision.replacement.module, decision.title) for decision in decisions}
    kept_trainers = {d.replacement.module for d in decisions if d.part == "startup"}
    # The other tasks import these classes from ASR's trainer, whose digest covers them.
    classes = {name: names[name].__module__ for name in names.keys() & _CLASSES}
    trainers = {trainer.__name__, *classes.values()}
    return (
        trainers <= {*_TRAINERS} - kept_trainers
        and not any(find_patched_definitions(sys.modules[m], [name]) for name, m in classes.items())
        and kept.isdisjoint((module, name) for name, module in _CONSUMERS.items())
        and all(_is_unpatched(names[name]) for name in names.keys() & _CONSUMERS)
        and "open" not in names
        and trainer.json is json
        and not find_patched_definitions(json, ("load", "loads"))
    )


def _is_unpatched(consumer: Any) -> bool:
    """Return whether `consumer` is this package's or Chainer's, with all of its methods."""
    if not isinstance(consumer, type):
        function = getattr(consumer, "__func__", consumer)
        module_name = getattr(function, "__globals__", {}).get("__name__", "")
        return is_internal_module(module_name) or module_name == "contextlib"  # A decorator.
    if consumer.__module__.startswith("chainer."):
        return not find_patched_definitions(sys.modules[consumer.__module__], [consumer.__name__])
    return is_internal_module(consumer.__module__) and all(
        _is_unpatched(member)
        for cls in consumer.__mro__
        if is_internal_module(cls.__module__)
        for member in vars(cls).values()
        if callable(member)
    )


def _train_with_proxy(trainer: ModuleType, train: FunctionType, /, *args: Any, **kw: Any) -> Any:
    """Call `train` with the proxy wherever it names `json`. It still sees the module's globals."""
    if train.__globals__ is not vars(trainer):  # Another wrapper.
        return train(*args, **kw)
    names = tuple(_PROXY_NAME if name == "json" else name for name in train.__code__.co_names)
    setattr(trainer, _PROXY_NAME, _JsonProxy(trainer))
    return FunctionType(train.__code__.replace(co_names=names), vars(trainer))(*args, **kw)


def _install_trainer(module: ModuleType, version: str) -> None:
    wrap_method(module, "train", functools.partial(_train_with_proxy, module))


REPLACEMENTS = [
    Replacement(
        trainer,
        ("train",),
        _install_trainer,
        cost="loading data.json takes more time and memory",
        editable_globals=_EDITABLE_GLOBALS,
    )
    for trainer in _TRAINERS
]
