"""Patches that carry torch state through Chainer's serializers and snapshot writers."""

import logging
import os
import sys
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from chainer_compat.core.optional_imports import get_loaded_torch
from chainer_compat.core.protocols import Deserializer
from chainer_compat.legacy.patching import Method, replace_names, set_import_path, wrap_method
from chainer_compat.training.coordinator import COORDINATOR_ATTRIBUTE
from chainer_compat.training.output.atomic_write import write_atomically
from chainer_compat.training.resume import validate
from chainer_compat.training.snapshot import file_formats
from chainer_compat.training.snapshot.reader import Snapshot, check_format_versions
from chainer_compat.training.snapshot.schema import TORCH_STATE_KEY

logger = logging.getLogger(__name__)


def install_serializer_hooks(chainer: Any) -> None:
    npz, writers = chainer.serializers.npz, chainer.training.extensions.snapshot_writers
    wrap_method(chainer.training.Trainer, "serialize", _serialize_trainer)
    wrap_method(chainer.Serializer, "save", _save_object)
    wrap_method(chainer.Deserializer, "load", _load_object)
    replace_names(
        npz,
        serialize=partial(_serialize_for_file, npz.DictionarySerializer),
        save_npz=partial(_save_npz, npz.save_npz),
        load_npz=partial(_load_npz, npz.NpzDeserializer),
    )
    writers.Writer.save = _save_atomically
    set_import_path(_save_atomically, writers.Writer, "save")
    wrap_method(writers.ThreadWriter, "__call__", _write_copy)
    wrap_method(writers.QueueWriter, "__call__", _enqueue_copy)
    wrap_method(writers.QueueWriter, "finalize", _finalize_queue)


class _FileArrays(dict[str, Any]):
    """All arrays of an NPZ or HDF5 file, as opposed to a part of a recipe's own checkpoint."""

    path: Path | None = None


def _is_trainer(value: Any) -> bool:
    return hasattr(type(value), COORDINATOR_ATTRIBUTE)


def _is_bare_module(value: Any) -> bool:
    torch = get_loaded_torch()
    return bool(torch) and isinstance(value, torch.nn.Module) and not hasattr(value, "serialize")


def _serialize_trainer(serialize: Method, trainer: Any, serializer: Any) -> None:
    from chainer.serializers import HDF5Deserializer, NpzDeserializer

    coordinator = getattr(trainer, COORDINATOR_ATTRIBUTE)
    if not isinstance(serializer, NpzDeserializer | HDF5Deserializer):
        serialize(trainer, serializer)
        if not isinstance(serializer, Deserializer):
            is_file = isinstance(getattr(serializer, "target", _FileArrays()), _FileArrays)
            coordinator.writer.serialize_extra_state(serializer, is_file, _caller_uses_state_dict())
    elif not coordinator.adapter.is_deserializing:
        with coordinator.adapter.mark_deserializing():
            coordinator.resume(_read_snapshot(serializer))


def _caller_uses_state_dict() -> bool:
    """Return whether the recipe's function that is serializing a Trainer also calls `state_dict`.

    A fork's copy of `torch_snapshot` does, whatever its name. A second copy of the weights, pickled
    as an array, would multiply its time and memory.
    """
    frame, packages = sys._getframe(), ("chainer", "chainer_compat")
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in packages:
        frame = frame.f_back
    return "state_dict" in frame.f_code.co_names


def _save_object(save: Method, serializer: Any, obj: Any) -> None:
    from chainer.training import Updater

    if _is_bare_module(obj):
        from chainer_compat.training.state.torch_modules import get_model_weights

        serializer(TORCH_STATE_KEY, file_formats.encode_torch({"model": get_model_weights(obj)}))
        return
    save(serializer, obj)
    optimizers = obj.get_all_optimizers().values() if isinstance(obj, Updater) else ()
    if any(hasattr(optimizer, "state_dict") for optimizer in optimizers):
        logger.warning("An updater is saved without its torch state; save its Trainer instead.")


def _load_object(load: Method, deserializer: Any, obj: Any) -> None:
    if not _is_bare_module(obj):
        load(deserializer, obj)
        return
    from chainer_compat.training.state.torch_modules import load_weights

    snapshot = _read_snapshot(deserializer)
    if "model" not in snapshot.contents:
        raise ValueError(f"{snapshot} holds no weights for the torch module {type(obj).__name__}")
    load_weights(obj, snapshot.contents["model"], strict=snapshot.is_strict)


def _read_snapshot(deserializer: Any) -> Snapshot:
    """Read all arrays now, since the file may be closed before training starts."""
    if hasattr(deserializer, "group"):
        path: Path | None = Path(deserializer.group.file.filename)
        state, root, ignored = file_formats.read_hdf5_group(deserializer.group), "", []
        is_file = True
    else:
        arrays, root, ignored = deserializer.npz, deserializer.path, deserializer.ignore_names
        state = {key.removeprefix(root): arrays[key] for key in arrays if key.startswith(root)}
        path = arrays.path if isinstance(arrays, _FileArrays) else None
        is_file = isinstance(arrays, _FileArrays | np.lib.npyio.NpzFile)
    names = tuple(ignored) if isinstance(ignored, list | tuple) else (ignored,)
    key = root + TORCH_STATE_KEY
    if skips_torch := any(name(key) if callable(name) else name == key for name in names):
        state.pop(TORCH_STATE_KEY, None)
    check_format_versions(state, path or "the snapshot")
    return Snapshot.from_arrays(
        state,
        path,
        root=root,
        is_strict=deserializer.strict,
        ignore_names=names,
        requires_weights=is_file and not skips_torch,
    )


def _serialize_for_file(serializer_class: type, obj: Any) -> dict[str, Any]:
    """As Chainer's `npz.serialize`, whose result `extensions.snapshot` passes to its writer."""
    serializer_class(arrays := _FileArrays()).save(obj)
    return dict(arrays)


def _save_npz(save: Method, file: Any, obj: Any, compression: bool = True) -> None:
    from chainer.serializers.npz import serialize

    save(file, obj if isinstance(obj, dict) else serialize(obj), compression)


def _load_npz(
    deserializer_class: type,
    file: Any,
    obj: Any,
    path: str = "",
    strict: bool = True,
    ignore_names: Any = None,
) -> None:
    """As Chainer's `load_npz`, but read all of `file` before `obj` changes, and run no pickle.

    A Trainer's file may have any format, because `autoload` calls this whatever `savefun` was.
    """
    is_path, file_format = isinstance(file, str | os.PathLike), "npz"
    if is_path and _is_trainer(obj):
        validate.check_is_file(file)
        file_format = file_formats.detect_format(file)
    if file_format == "torch":
        getattr(obj, COORDINATOR_ATTRIBUTE).resume(Snapshot.read(file))
        return
    read = file_formats.read_npz if file_format == "npz" else file_formats.read_contents
    arrays = _FileArrays(read(file))
    arrays.path = Path(file) if is_path else None
    check_format_versions(arrays, file)
    deserializer_class(arrays, path, strict, ignore_names).load(obj)


def _save_atomically(
    writer: Any, filename: str, outdir: str, target: Any, savefun: Method, **options: Any
) -> None:
    """Replace `Writer.save`, which leaves a temporary directory behind after each kill."""
    write_atomically(Path(outdir, filename), lambda temporary: savefun(str(temporary), target))
    writer._post_save()


def _write_copy(call: Method, writer: Any, filename: str, outdir: str, target: Any) -> None:
    """Copy the arrays of `target`, which training overwrites while `writer` reads them."""
    if isinstance(target, dict):
        target = {
            key: value.copy() if isinstance(value, np.ndarray) and key != TORCH_STATE_KEY else value
            for key, value in target.items()
        }
    call(writer, filename, outdir, target)


def _enqueue_copy(call: Method, writer: Any, filename: str, outdir: str, target: Any) -> None:
    # The hooks of `n_retains` are on `writer`, and its consumer saves with another writer.
    writer._post_save()
    _write_copy(call, writer, filename, outdir, target)


def _finalize_queue(finalize: Method, writer: Any) -> None:
    was_started = writer._started
    finalize(writer)
    if was_started:
        writer._post_save()
