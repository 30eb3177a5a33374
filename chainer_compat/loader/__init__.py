"""Batches from any torch dataset, with order and augmentation determined by a small state."""

from typing import TYPE_CHECKING

from chainer_compat.core.lazy_exports import make_lazy_getattr

if TYPE_CHECKING:
    from chainer_compat.loader.dataloader import ChainerDataLoader as ChainerDataLoader
    from chainer_compat.loader.state.serialization import FORMAT_VERSION as FORMAT_VERSION
    from chainer_compat.loader.transform import Transform as Transform
    from chainer_compat.loader.transform import TransformDataset as TransformDataset

# Each name is imported on first use, so that the prefetch process starts without torch.
_SUBMODULES = {
    "FORMAT_VERSION": "state.serialization",
    "ChainerDataLoader": "dataloader",
    "Transform": "transform",
    "TransformDataset": "transform",
}
__all__ = list(_SUBMODULES)
__getattr__ = make_lazy_getattr(__name__, _SUBMODULES)
