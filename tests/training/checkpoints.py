"""Real and forged checkpoints, and a comparable description of what they hold."""

import io
import pickle
from argparse import Namespace
from pathlib import Path

import numpy as np
import torch

OLD_FILES = sorted(Path(__file__).with_name("old_checkpoints").glob("*.pt"))


class Call:
    """Pickles as `function(*arguments)`, followed by a BUILD with `state` if that is given."""

    def __init__(self, function, *arguments, state=None):
        self.reduction = function, arguments, state

    def __reduce__(self):
        return self.reduction


class StorageId:
    """Pickles as the persistent id of a storage in `forge_legacy_file`."""

    def __init__(self, element_count=4, view=None, storage_class=torch.FloatStorage):
        self.identifier = "storage", storage_class, "0", "cpu", element_count, view


def forge_tensor(storage, offset=0, shape=(4,), strides=(1,)):
    return Call(torch._utils._rebuild_tensor_v2, storage, offset, shape, strides, False, None)


def forge_legacy_file(contents, keys=("0",), element_count=4, version=1001, is_little_endian=True):
    """Return an old-format file whose one storage holds 0.0 to 3.0. `contents` may be a pickle."""

    class Pickler(pickle.Pickler):
        def persistent_id(self, value):
            return value.identifier if isinstance(value, StorageId) else None

    file = io.BytesIO()
    system = {"little_endian": is_little_endian}
    for value in (torch.serialization.MAGIC_NUMBER, version, system, contents, list(keys)):
        if isinstance(value, bytes):
            file.write(value)
        else:
            Pickler(file, protocol=2).dump(value)
    file.write(element_count.to_bytes(8, "little") + np.arange(4, dtype="<f4").tobytes())
    file.seek(0)
    return file


def save_to_buffer(contents, is_zip, **options):
    file = io.BytesIO()
    torch.save(contents, file, _use_new_zipfile_serialization=is_zip, **options)
    file.seek(0)
    return file


def describe_value(value):
    """Return nested plain values that are equal only if types, layouts and contents are."""
    if isinstance(value, torch.Tensor):
        layout = value.shape, value.stride(), value.storage_offset(), value.requires_grad
        return type(value), value.dtype, layout, value.tolist()
    if isinstance(value, np.ndarray | np.generic):
        contents = describe_value(value.tolist()) if value.dtype.hasobject else value.tobytes()
        return type(value), value.dtype.name, value.shape, value.flags.f_contiguous, contents
    if isinstance(value, dict):
        return type(value), {key: describe_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value), [describe_value(item) for item in value]
    return type(value), describe_value(vars(value)) if isinstance(value, Namespace) else value
