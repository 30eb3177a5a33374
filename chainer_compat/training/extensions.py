"""Exact versions of ESPnet's `torch_snapshot`, `snapshot_object` and `torch_resume`."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from chainer_compat.training.coordinator import COORDINATOR_ATTRIBUTE, TrainingCoordinator
from chainer_compat.training.output.best_models import save_atomically
from chainer_compat.training.resume import validate
from chainer_compat.training.save import SaveFunction
from chainer_compat.training.snapshot.file_formats import FilePath
from chainer_compat.training.snapshot.reader import Snapshot
from chainer_compat.training.state.torch_modules import get_model_weights

type Extension = Callable[[Any], None]


def torch_snapshot(
    savefun: SaveFunction = torch.save, filename: str = "snapshot.ep.{.updater.epoch}"
) -> Extension:
    """Return an extension that saves the state that `torch_resume` needs, by default every epoch.

    The file is written atomically and in the background. It is complete before any extension of
    yours runs, and when `Trainer.run` returns. Another `savefun` is called in the foreground.

    Args:
        savefun: Called with the snapshot's dict and a path.
        filename: The file's name in `trainer.out`, formatted with `filename.format(trainer)`.

    Example:
        mid_epoch = torch_snapshot(filename="snapshot.iter.{.updater.iteration}")
        trainer.extend(mid_epoch, trigger=(500, "iteration"))
    """

    def torch_snapshot(trainer: Any) -> None:
        writer, path = _get_coordinator(trainer).writer, Path(trainer.out, filename.format(trainer))
        writer.output.prepare_write(path, filename)
        write_file = partial(writer.write_torch_file, path, savefun, "{" in filename)
        writer.write_for_extension(torch_snapshot, write_file, path)

    def check_has_model(trainer: Any) -> None:
        if not _get_coordinator(trainer).writer.has_torch_model():  # Fail now, not an epoch later.
            name = type(trainer.updater).__name__
            raise TypeError(f"{name} needs its torch module as an attribute, such as `model`")

    return _make_extension(torch_snapshot, filename, check_has_model)


def snapshot_object(target: torch.nn.Module, filename: str) -> Extension:
    """Return an extension that saves only a module's weights.

    Args:
        target: The module. Its keys are saved without the prefixes of DataParallel,
            DistributedDataParallel and `torch.compile`.
        filename: The file's name in `trainer.out`, formatted with `filename.format(trainer)`.

    Example:
        best = triggers.MaxValueTrigger("validation/main/acc")
        trainer.extend(snapshot_object(model, "model.acc.best"), trigger=best)
    """

    def snapshot_object(trainer: Any) -> None:
        path = Path(trainer.out, filename.format(trainer))
        write_file = partial(save_atomically, path=path.absolute())
        if coordinator := getattr(trainer, COORDINATOR_ATTRIBUTE, None):
            coordinator.writer.output.prepare_write(path, filename)
            coordinator.writer.output.queue.save(path, get_model_weights(target), write_file)
        else:
            write_file(get_model_weights(target))

    return _make_extension(snapshot_object, filename)


def torch_resume(snapshot_path: FilePath, trainer: Any) -> None:
    """Resume `trainer` from a snapshot, or start a new run from a file of weights.

    The log and the best models in `trainer.out` are restored after the first step, and the files
    that they replace are backed up in `replaced.N`. If the validation data has changed, the best
    values and the early-stopping count are reset.

    Args:
        snapshot_path: A file that `torch_snapshot`, `extensions.snapshot` or ESPnet wrote, or a
            file of weights outside `trainer.out`, such as "model.acc.best".
        trainer: A Chainer Trainer. Extensions and a stop trigger that are added after this call
            get their state when training starts.

    Raises:
        ValueError: The file holds neither a snapshot nor weights, is corrupt, has a newer format
            version, or does not match the model, the optimizer or the data. `trainer` is then
            unchanged.

    Example:
        torch_resume("results/snapshot.ep.3", trainer)
        trainer.run()
    """
    coordinator = _get_coordinator(trainer)
    validate.check_is_file(snapshot_path)
    coordinator.resume(Snapshot.read(snapshot_path))


def _get_coordinator(trainer: Any) -> TrainingCoordinator:
    _import_chainer()
    return getattr(trainer, COORDINATOR_ATTRIBUTE)


def _make_extension(
    function: Extension, filename: str, initializer: Extension | None = None
) -> Extension:
    decorate = _import_chainer().training.make_extension(
        trigger=(1, "epoch"), priority=-100, initializer=initializer
    )
    extension = decorate(function)
    extension.filename = filename
    return extension


def _import_chainer() -> Any:
    message = (
        "snapshots of a Trainer need Chainer: install it with `chainer-compat install-chainer`, "
        "and call chainer_compat.enable() first"
    )
    try:
        import chainer
    except (AttributeError, ImportError) as error:  # Without enable(), it fails on NumPy 2.
        raise ImportError(message) from error
    if not hasattr(chainer.training.Trainer, COORDINATOR_ATTRIBUTE):
        raise ImportError(message)
    return chainer
