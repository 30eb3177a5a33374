"""Chainer-era speech recipes on today's PyTorch, with fast loading and exact resume."""

from chainer_compat.core.lazy_exports import make_lazy_getattr

# Importing `typing` would slow every Python process under `chainer-compat run`.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from chainer_compat.batching import make_batchset as make_batchset
    from chainer_compat.corpus import LoadInputsAndTargets as LoadInputsAndTargets
    from chainer_compat.corpus import MTConverter as MTConverter
    from chainer_compat.corpus import MultiEncoderConverter as MultiEncoderConverter
    from chainer_compat.corpus import MultiSpeakerConverter as MultiSpeakerConverter
    from chainer_compat.corpus import PadConverter as PadConverter
    from chainer_compat.corpus import STConverter as STConverter
    from chainer_compat.corpus import TTSConverter as TTSConverter
    from chainer_compat.corpus import VCConverter as VCConverter
    from chainer_compat.corpus import load_manifest as load_manifest
    from chainer_compat.legacy import enable as enable
    from chainer_compat.loader import ChainerDataLoader as ChainerDataLoader
    from chainer_compat.loader import Transform as Transform
    from chainer_compat.loader import TransformDataset as TransformDataset
    from chainer_compat.training import ShufflingEnabler as ShufflingEnabler
    from chainer_compat.training import load_snapshot as load_snapshot
    from chainer_compat.training import torch_resume as torch_resume
    from chainer_compat.training import torch_snapshot as torch_snapshot

__version__ = "0.3.0"

# Each name is imported on first use, so that `enable` and the command line start without torch.
_SUBMODULES = {
    "ChainerDataLoader": "loader",
    "LoadInputsAndTargets": "corpus",
    "MTConverter": "corpus",
    "MultiEncoderConverter": "corpus",
    "MultiSpeakerConverter": "corpus",
    "PadConverter": "corpus",
    "STConverter": "corpus",
    "TTSConverter": "corpus",
    "VCConverter": "corpus",
    "ShufflingEnabler": "training",
    "Transform": "loader",
    "TransformDataset": "loader",
    "enable": "legacy",
    "load_manifest": "corpus",
    "load_snapshot": "training",
    "make_batchset": "batching",
    "torch_resume": "training",
    "torch_snapshot": "training",
}
__all__ = list(_SUBMODULES)
__getattr__ = make_lazy_getattr(__name__, _SUBMODULES)


def __dir__() -> list[str]:
    return sorted({*globals(), *_SUBMODULES})
