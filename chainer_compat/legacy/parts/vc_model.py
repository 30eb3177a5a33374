"""`vc_train` defaults to the text-to-speech Tacotron 2, which cannot take speech."""

from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

from chainer_compat.legacy.patching import wrap_method
from chainer_compat.legacy.replacement.spec import Replacement

_NETS = "espnet.nets.pytorch_backend"


def _install_default_model(module: ModuleType, version: str) -> None:
    # The first commits with voice conversion have no such model yet.
    package = Path(module.__file__ or "").parents[2]
    if (package / "nets" / "pytorch_backend" / "e2e_vc_tacotron2.py").exists():
        wrap_method(module, "train", _train_vc_model)


def _train_vc_model(train: Callable[[Namespace], None], args: Namespace) -> None:
    if args.model_module == f"{_NETS}.e2e_tts_tacotron2:Tacotron2":
        args.model_module = f"{_NETS}.e2e_vc_tacotron2:Tacotron2"
    train(args)


REPLACEMENTS = [
    Replacement(
        "espnet.vc.pytorch_backend.vc",
        ("train",),
        _install_default_model,
        cost="--model-module must name a model that takes speech",
    )
]
