"""Every function and class that the hook installs in another package can be pickled and copied."""

import copy
import functools
import importlib.util
import pickle
import random
from types import FunctionType

import pytest
import torch

from chainer_compat.legacy.importing import registry
from chainer_compat.legacy.known_versions import list_replaceable_modules
from chainer_compat.legacy.patching import is_internal_module, list_external_modules


def is_defined_in_package(value):
    if type(value) is functools.partial:
        return is_defined_in_package(value.func)
    if type(value) is FunctionType:
        return is_internal_module(value.__globals__.get("__name__", ""))
    return type(value) is type and is_internal_module(str(value.__module__))


def iter_members(owner, prefix):
    for name, value in list(vars(owner).items()):
        value = value.__func__ if type(value) is staticmethod else value
        yield f"{prefix}.{name}", value
        if issubclass(type(value), type) and vars(value).get("__module__") == prefix:
            yield from iter_members(value, f"{prefix}.{name}")


@pytest.fixture(scope="module")
def installed_objects(enabled):
    import librosa

    patched_modules = [name for name, _ in (*registry.PATCHES, *registry.LIBRARY_PATCHES)]
    for name in (
        *patched_modules,
        *filter(importlib.util.find_spec, list_replaceable_modules()),  # Some are in old releases.
        "librosa.effects",
        "librosa.feature.inverse",
    ):
        importlib.import_module(name)
    assert librosa.stft
    modules = [
        m for m in list_external_modules() if not m.__name__.startswith(("tests.", "tools."))
    ]
    members = (member for module in modules for member in iter_members(module, module.__name__))
    return {path: value for path, value in members if is_defined_in_package(value)}


def test_installed_objects_survive_pickle_and_deepcopy(installed_objects):
    expected_paths = {"torch.div", "torch.nn.functional.conv1d", "random.randint", "librosa.stft"}
    assert expected_paths | {"torch.Tensor.div"} <= installed_objects.keys()
    failures = []
    for path, value in installed_objects.items():
        try:
            assert pickle.loads(pickle.dumps(value)) is value is copy.deepcopy(value)
        except Exception as error:
            failures.append(f"{path}: {error!r}")
    assert not failures, "\n".join(failures)


def test_bound_methods_and_restored_names_survive_pickle(installed_objects):
    import numpy as np

    def copy_with_pickle(value):
        return pickle.loads(pickle.dumps(value))

    assert (
        copy_with_pickle(torch.tensor(6.0).div)(2)
        == copy_with_pickle(np.asscalar)(np.array([3]))
        == 3
    )
    assert copy_with_pickle(random.randint)(3, 3.0) == 3
