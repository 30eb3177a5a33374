"""Patches that give every Trainer a `TrainingCoordinator`, and that call its callbacks."""

import contextlib
import copy
import functools
import itertools
import logging
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from chainer_compat.legacy.options import AUTO_RESUME, SNAPSHOT_EVERY
from chainer_compat.legacy.patching import Method, wrap_method
from chainer_compat.legacy.trainer import run_settings
from chainer_compat.legacy.trainer.adapter import ChainerTrainerAdapter
from chainer_compat.legacy.trainer.deferred_config import get_deferred_config
from chainer_compat.legacy.trainer.entry_proxy import (
    EntryProxy,
    is_known_component,
    is_stock_component,
)
from chainer_compat.legacy.trainer.job import acquire_lock
from chainer_compat.legacy.trainer.log_archive import follow_own_logs
from chainer_compat.legacy.trainer.plot_queue import PlotQueue, defer_curves
from chainer_compat.legacy.trainer.serializers import install_serializer_hooks
from chainer_compat.legacy.trainer.tensorboard_events import manage_event_writers
from chainer_compat.training.auto_resume.start import AutoResumeJob
from chainer_compat.training.coordinator import COORDINATOR_ATTRIBUTE, TrainingCoordinator
from chainer_compat.training.shuffling import ShufflingEnabler
from chainer_compat.training.snapshot.schema import STATE_GROUP
from chainer_compat.training.trainer_protocol import ExtensionEntry

logger = logging.getLogger(__name__)

_FIRST_EXTENSION = f"{STATE_GROUP}_first"


def install_trainer_hooks(chainer: Any) -> None:
    training = chainer.training
    coordinator = functools.cached_property(lambda t: TrainingCoordinator(ChainerTrainerAdapter(t)))
    coordinator.__set_name__(training.Trainer, COORDINATOR_ATTRIBUTE)
    setattr(training.Trainer, COORDINATOR_ATTRIBUTE, coordinator)
    wrap_method(training.Trainer, "run", _run_trainer)
    wrap_method(training.extensions._snapshot._Snapshot, "__call__", _take_snapshot)
    wrap_method(training.triggers.BestValueTrigger, "__call__", skip_unreported_value)
    wrap_method(training.extensions.PlotReport, "__call__", defer_curves)
    install_serializer_hooks(chainer)


def _run_trainer(run: Method, trainer: Any, *args: Any, **kwargs: Any) -> None:
    coordinator, output_directory = getattr(trainer, COORDINATOR_ATTRIBUTE), Path(trainer.out)
    _move_snapshots_after_models(trainer, coordinator.adapter.list_extensions())
    coordinator.adapter.gradient_order.start_recording(coordinator.writer.find_torch_model())
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(coordinator.after_training)
        for entry in coordinator.adapter.list_extensions():
            # After an error before the first step, a queue writer's consumer would block the exit.
            if entry.extension.only_saves and hasattr(entry.extension.target, "writer"):
                cleanup.callback(_finalize_queue_writer, entry.extension.target.writer)
        if config := get_deferred_config(output_directory.resolve()):
            config.has_trainer = True
            coordinator.writer.output.commit_callbacks.append(config.commit)
        is_auto_resume = not trainer._done and _enable_auto_resume(coordinator, output_directory)
        coordinator.before_initializers()
        manage_event_writers(coordinator, is_auto_resume, cleanup)
        plots = cleanup.enter_context(PlotQueue(coordinator))
        coordinator.writer.allows_references = _has_only_stock_extensions(coordinator)
        entries, stop_trigger = dict(trainer._extensions), trainer.stop_trigger
        if is_auto_resume:
            _wrap_evaluators(trainer, coordinator)
        for key, entry in list(trainer._extensions.items()):
            trainer._extensions[key] = EntryProxy(entry, coordinator.before_component)

        # `run` lists its extensions before it initializes them. The proxies and the first callback
        # therefore stay in that list, and are hidden from other extensions and from snapshots.
        def restore_entries() -> None:
            trainer._extensions.update(entries)
            entries.clear()
            trainer._extensions.pop(_FIRST_EXTENSION, None)

        def end_iteration() -> None:
            coordinator.after_iteration()
            if not (stop_trigger is trainer.stop_trigger and is_known_component(stop_trigger)):
                coordinator.before_component(is_known=False)

        first = _CallbackExtension(restore_entries, coordinator.after_update)
        first.finalize = first.on_error = lambda *_: coordinator.before_finalizers()
        trainer.extend(first, name=_FIRST_EXTENSION, priority=math.inf)
        last = _CallbackExtension(coordinator.after_initializers, end_iteration)
        trainer.extend(last, name=STATE_GROUP, priority=-math.inf, call_before_training=True)
        try:
            run(trainer, *args, **kwargs)
        finally:
            del trainer._extensions[STATE_GROUP]
            restore_entries()
        coordinator.writer.output.queue.poll()
        if config and config.path.exists():
            config.discard()  # If no step has run, the stored file still describes the weights.
        plots.finish()
        coordinator.after_last_iteration()


def _finalize_queue_writer(writer: Any) -> None:
    if hasattr(writer, "_consumer"):
        writer.finalize()


def _enable_auto_resume(coordinator: TrainingCoordinator, output_directory: Path) -> bool:
    if not AUTO_RESUME.get():
        if SNAPSHOT_EVERY.get_text() != SNAPSHOT_EVERY.default:
            logger.warning("--snapshot-every does nothing without --auto-resume.")
        return False
    entries = coordinator.adapter.list_extensions()
    snapshots = [entry.extension.target for entry in entries if entry.extension.is_snapshot]
    if not coordinator.adapter.ranks.broadcast_values([bool(snapshots)])[0]:
        logger.warning("--auto-resume does nothing here: the Trainer has no snapshot extension.")
        return False
    follow_own_logs()
    output_directory = output_directory.resolve()
    job = AutoResumeJob(
        SNAPSHOT_EVERY.get(),
        run_settings.get_program_settings(output_directory),
        functools.partial(acquire_lock, output_directory),
        run_settings.read_model_configs(output_directory),
    )
    coordinator.enable_auto_resume(job)
    for extension in snapshots:
        if getattr(extension, "autoload", False):
            extension.autoload = False  # It would load an older snapshot over the latest one.
    return True


def _has_only_stock_extensions(coordinator: TrainingCoordinator) -> bool:
    """Return whether the trainer is ESPnet's, and no extension may read or remove a model."""
    return type(coordinator.adapter.updater).__module__.startswith("espnet.") and all(
        is_known_component(e.target)
        or isinstance(e.target, ShufflingEnabler)
        or (e.is_evaluation and is_stock_component(e.target))
        for e in coordinator.adapter.list_extension_adapters()
    )


def _wrap_evaluators(trainer: Any, coordinator: TrainingCoordinator) -> None:
    """Replace each evaluator's entry with a copy that calls it through `coordinator`."""
    entries = coordinator.adapter.list_extensions()
    evaluators = {entry.name: entry for entry in entries if entry.extension.is_evaluation}
    originals = {key: entry for key, entry in trainer._extensions.items() if str(key) in evaluators}
    for key, entry in originals.items():
        trainer._extensions[key] = copy.copy(entry)
        trainer._extensions[key].extension = _EvaluatorProxy(coordinator, evaluators[str(key)])


class _EvaluatorProxy:
    def __init__(self, coordinator: TrainingCoordinator, entry: ExtensionEntry) -> None:
        self._coordinator, self._entry = coordinator, entry

    def __getattr__(self, name: str) -> Any:
        return getattr(self._entry.extension.target, name)

    def __call__(self, trainer: Any) -> None:
        self._coordinator.call_extension(self._entry)


class _CallbackExtension:
    finalize: Callable[..., None] | None = None
    on_error: Callable[..., None] | None = None

    def __init__(self, initialize: Callable[[], None], call: Callable[[], None]) -> None:
        self.initialize = lambda trainer: initialize()
        # `(1, "iteration")` would skip the updates that only accumulate gradients.
        self.trigger = lambda trainer: True
        self._call = call

    def __call__(self, trainer: Any) -> None:
        self._call()


def _move_snapshots_after_models(trainer: Any, entries: list[ExtensionEntry]) -> None:
    """Among adjacent extensions that only save, run best models first so that snapshots hold them.

    Epoch snapshots come next: a kill between two snapshots must not lose the one that is averaged.
    """

    def get_sort_key(entry: ExtensionEntry) -> tuple[bool, bool]:
        is_snapshot, unit = entry.extension.is_snapshot, getattr(entry.trigger.target, "unit", "")
        return is_snapshot, is_snapshot and unit != "epoch"

    call_order = sorted(entries, key=lambda entry: -entry.priority)
    names = [entry.name for entry in entries]
    groups = itertools.groupby(call_order, lambda e: (e.priority, e.extension.only_saves))
    for (_, only_saves), group in groups:
        if only_saves:
            adjacent = list(group)
            indices = [names.index(entry.name) for entry in adjacent]
            for index, entry in zip(indices, sorted(adjacent, key=get_sort_key), strict=True):
                names[index] = entry.name
    keys = {str(key): key for key in trainer._extensions}
    for name in names:
        trainer._extensions.move_to_end(keys[name])


def _take_snapshot(call: Method, extension: Any, trainer: Any) -> None:
    # chainer-pytorch-migration passes an object that is not a Trainer.
    if not hasattr(type(trainer), COORDINATOR_ATTRIBUTE):
        call(extension, trainer)
    elif extension.condition():
        writer, path = getattr(trainer, COORDINATOR_ATTRIBUTE).writer, None
        if isinstance(extension.filename, str):
            path = Path(trainer.out, extension.filename.format(trainer))
            writer.output.prepare_write(path, extension.filename)
        write_file = functools.partial(extension._make_snapshot, trainer)
        if extension._target is None or extension._target is trainer:
            writer.write_for_extension(extension, write_file, path)
        else:
            write_file()


def skip_unreported_value(call: Method, trigger: Any, trainer: Any) -> bool:
    """Return False where `trigger` would raise a KeyError in an epoch without validation."""
    try:
        return call(trigger, trainer)
    except KeyError as error:
        if error.args != (trigger._key,):
            raise
    if trigger._best_value is None:  # The key may be misspelt.
        logger.warning("%s has not been reported yet, so it cannot be compared.", trigger._key)
    return False
