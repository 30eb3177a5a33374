"""From a data.json to padded batches: the manifest, minibatch loading and padding."""

from typing import TYPE_CHECKING

from chainer_compat.core.lazy_exports import make_lazy_getattr
from chainer_compat.formats.errors import CorpusError

if TYPE_CHECKING:
    from chainer_compat.corpus.converters import MTConverter as MTConverter
    from chainer_compat.corpus.converters import MultiEncoderConverter as MultiEncoderConverter
    from chainer_compat.corpus.converters import MultiSpeakerConverter as MultiSpeakerConverter
    from chainer_compat.corpus.converters import PadConverter as PadConverter
    from chainer_compat.corpus.converters import STConverter as STConverter
    from chainer_compat.corpus.converters import TTSConverter as TTSConverter
    from chainer_compat.corpus.converters import VCConverter as VCConverter
    from chainer_compat.corpus.manifest import load_manifest as load_manifest
    from chainer_compat.corpus.minibatch import LoadInputsAndTargets as LoadInputsAndTargets

# Each name is imported on first use, so that only the converters need torch.
_SUBMODULES = {
    "LoadInputsAndTargets": "minibatch",
    "MTConverter": "converters",
    "MultiEncoderConverter": "converters",
    "MultiSpeakerConverter": "converters",
    "PadConverter": "converters",
    "STConverter": "converters",
    "TTSConverter": "converters",
    "VCConverter": "converters",
    "load_manifest": "manifest",
}
__all__ = ["CorpusError", *_SUBMODULES]
__getattr__ = make_lazy_getattr(__name__, _SUBMODULES)
