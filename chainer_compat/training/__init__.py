"""Snapshots, resuming a Trainer, and sortagrad. This package imports without Chainer.

Each Trainer has a `TrainingCoordinator`, which receives its callbacks. Snapshots are written by
`save.SnapshotWriter` and loaded by `resume`. `auto_resume` does both for `--auto-resume`.
"""

from typing import TYPE_CHECKING

from chainer_compat.core.lazy_exports import make_lazy_getattr

if TYPE_CHECKING:
    from chainer_compat.training.extensions import snapshot_object as snapshot_object
    from chainer_compat.training.extensions import torch_resume as torch_resume
    from chainer_compat.training.extensions import torch_snapshot as torch_snapshot
    from chainer_compat.training.shuffling import ShufflingEnabler as ShufflingEnabler
    from chainer_compat.training.snapshot.reader import load_snapshot as load_snapshot

# A program that uses Chainer alone must not import torch.
_EXPORT_MODULES = {
    "ShufflingEnabler": "shuffling",
    "load_snapshot": "snapshot.reader",
    "snapshot_object": "extensions",
    "torch_resume": "extensions",
    "torch_snapshot": "extensions",
}
__all__ = list(_EXPORT_MODULES)
__getattr__ = make_lazy_getattr(__name__, _EXPORT_MODULES)
