"""S3PRL's and SpeechBrain's own code, loaded without their dependencies or side effects."""

import functools
import importlib
import importlib.metadata
import runpy
import sys
import types
from unittest import mock

import torch.utils.data.dataloader


def _locate_installed_file(distribution, path):
    return str(importlib.metadata.distribution(distribution).locate_file(path))


@functools.cache
def load_s3prl():
    """Return a namespace with S3PRL's two sorted samplers."""
    path = _locate_installed_file("s3prl", "s3prl/dataio/sampler/sorted_sampler.py")
    return types.SimpleNamespace(**runpy.run_path(path))


@functools.cache
def load_speechbrain():
    """Return a namespace with the samplers, loaders, PaddedBatch, datasets and Checkpointer.

    SpeechBrain's patch for resuming is applied to a stub, so its loader cannot resume here.
    """
    stubs = {"speechbrain.dataio.dataio": mock.Mock()}  # audio files, through torchaudio
    for name in ("speechbrain", "speechbrain.dataio", "speechbrain.utils"):
        stubs[name] = types.ModuleType(name)
        stubs[name].__path__ = [_locate_installed_file("speechbrain", name.replace(".", "/"))]
    module_names = ["dataio.sampler", "dataio.dataloader", "dataio.dataset", "utils.checkpoints"]
    iterator = type("Iterator", (), {})
    sys.modules.update(stubs)
    try:
        with mock.patch.object(torch.utils.data.dataloader, "_BaseDataLoaderIter", iterator):
            modules = [importlib.import_module(f"speechbrain.{name}") for name in module_names]
    finally:
        for name in [name for name in sys.modules if name.split(".")[0] == "speechbrain"]:
            del sys.modules[name]
    return types.SimpleNamespace(**{k: v for module in modules for k, v in vars(module).items()})
