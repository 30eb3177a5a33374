"""The weights of a torch or Chainer model and of a file, as two dicts with the same names."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from chainer_compat.training.resume.fine_tuning.transfer import Backend, Weights
from chainer_compat.training.snapshot.reader import Snapshot
from chainer_compat.training.state.chainer_state import get_weight_shapes
from chainer_compat.training.trainer_protocol import TrainerAdapter

if TYPE_CHECKING:
    from chainer_compat.training.state.torch_state import TorchState


def select_backend(
    adapter: TrainerAdapter, file: Snapshot, torch_state: "TorchState | None"
) -> Backend:
    """Return the backend of `file`, or raise a ValueError if the trainer has no such model."""
    if file.contents:
        if torch_state is None:
            raise ValueError(
                "it holds a torch model, and this trainer has none (--backend pytorch)"
            )
        from chainer_compat.training.resume.fine_tuning.torch_backend import TorchBackend

        return TorchBackend(torch_state.find_objects(), file)
    from chainer import Link

    targets = {
        k: getattr(v, "target", None) for k, v in adapter.updater.get_all_optimizers().items()
    }
    links = {name: target for name, target in targets.items() if isinstance(target, Link)}
    if not links or (torch_state and not get_weight_shapes(adapter.updater)):
        raise ValueError("it holds a Chainer model, and this trainer has none (--backend chainer)")
    return _ChainerBackend(links, file)


class _ChainerBackend(Backend):
    def __init__(self, links: Mapping[str, Any], file: Snapshot) -> None:
        main_name = "main" if "main" in links else next(iter(links))
        self.model, self.saved_weights = links[main_name], dict(file.state)
        self.other_models = [name for name, link in links.items() if link is not self.model]

    def get_weights(self, model: Any) -> Weights:
        from chainer.serializers import DictionarySerializer

        (serializer := DictionarySerializer()).save(model)
        return serializer.target

    def list_tied_names(self) -> list[list[str]]:
        groups: dict[int, list[str]] = {}
        for path, parameter in self.model.namedparams(include_uninit=False):
            groups.setdefault(id(parameter.array), []).append(path.removeprefix("/"))
        return list(groups.values())

    def load_weights(self, weights: Weights) -> None:
        from chainer.serializers import NpzDeserializer

        NpzDeserializer({name: np.asarray(value) for name, value in weights.items()}).load(
            self.model
        )
