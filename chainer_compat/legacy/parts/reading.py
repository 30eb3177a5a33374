"""ESPnet's `LoadInputsAndTargets`. If that is edited, only its reading of files is replaced."""

from types import ModuleType
from typing import Any, Protocol, Self

from chainer_compat import corpus
from chainer_compat.corpus.columns import Columns
from chainer_compat.corpus.overrides import register_builtin
from chainer_compat.legacy.options import ALLOW_COMMANDS
from chainer_compat.legacy.patching import Method, replace_names, wrap_method
from chainer_compat.legacy.replacement.spec import Replacement

_MODULE = "espnet.utils.io_utils"
# The versions up to 0.8, in which an utterance's several targets come as one tuple.
_ZIPPING_VERSIONS = {"0.6.0.post1", "0fe1380a8", "261d31702", "c7e951faf"}


class LoadInputsAndTargets(corpus.LoadInputsAndTargets):
    """The replacement, which uses the checkout's `Transformation` and `--allow-commands`."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        # A fork's subclass may have a copy of ESPnet's `__init__`, and never call this class's.
        self = super().__new__(cls)
        corpus.LoadInputsAndTargets.__init__(self, allow_commands=ALLOW_COMMANDS.get())
        return self

    def __init__(
        self, mode: str = "asr", preprocess_conf: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        if preprocess_conf is not None and not callable(preprocess_conf):
            from espnet.utils.io_utils import Transformation

            preprocess_conf = Transformation(preprocess_conf)
        kwargs.setdefault("allow_commands", ALLOW_COMMANDS.get())
        super().__init__(mode, preprocess_conf, *args, **kwargs)


class ZippingLoadInputsAndTargets(LoadInputsAndTargets):
    """Returns `(xs, zip(ys1, ys2))` for several outputs, as ESPnet up to 0.8 does."""

    @register_builtin
    def _create_batch_asr(
        self, x_feats_dict: Columns, y_feats_dict: Columns, uttid_list: list[str]
    ) -> tuple[Columns, list[str]]:
        columns, uttid_list = super()._create_batch_asr(x_feats_dict, y_feats_dict, uttid_list)
        if len(y_feats_dict) > 1:
            targets = [columns.pop(name) for name in y_feats_dict]
            columns[next(iter(y_feats_dict))] = zip(*targets, strict=True)
        return columns, uttid_list


def _install_class(module: ModuleType, version: str) -> None:
    replacement = (
        ZippingLoadInputsAndTargets if version in _ZIPPING_VERSIONS else LoadInputsAndTargets
    )
    replace_names(module, LoadInputsAndTargets=replacement)


class _ForkLoader(Protocol):
    keep_all_data_on_mem: bool


def _get_reader(loader: _ForkLoader) -> LoadInputsAndTargets:
    if "_chainer_compat_reader" not in vars(loader):
        keep_in_memory = loader.keep_all_data_on_mem
        vars(loader)["_chainer_compat_reader"] = LoadInputsAndTargets(
            keep_all_data_on_mem=keep_in_memory
        )
    return vars(loader)["_chainer_compat_reader"]


def _read_feature(original: Method, loader: _ForkLoader, filepath: str, filetype: str) -> Any:
    return _get_reader(loader)._get_from_loader(filepath, filetype)


def _call_with_read_ahead(original: Method, loader: _ForkLoader, *args: Any, **kwargs: Any) -> Any:
    """Call `original` with read-ahead, if the fork's batch is still a list of `(id, entry)`."""
    batch = args[0] if args else None
    if not (isinstance(batch, list) and all(type(u) is tuple and len(u) == 2 for u in batch)):
        return original(loader, *args, **kwargs)
    with _get_reader(loader).open_reader(batch):
        return original(loader, *args, **kwargs)


def _install_reading(module: ModuleType, version: str) -> None:
    wrap_method(module.LoadInputsAndTargets, "_get_from_loader", _read_feature)
    wrap_method(module.LoadInputsAndTargets, "__call__", _call_with_read_ahead)


REPLACEMENTS = [
    Replacement(
        _MODULE,
        ("LoadInputsAndTargets",),
        _install_class,
        cost="batches are put together more slowly",
        unsupported_versions={"2733bc762"},  # Has another option, and returns speaker labels.
        fallback=Replacement(
            _MODULE,
            ("LoadInputsAndTargets._get_from_loader",),
            _install_reading,
            cost="features are read more slowly",
        ),
    )
]
