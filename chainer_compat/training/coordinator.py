"""The callbacks around a Trainer's loop."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

from chainer_compat.core import distributed
from chainer_compat.core.protocols import SupportsSeedModel
from chainer_compat.training.auto_resume.preemption import PreemptionHandler
from chainer_compat.training.auto_resume.start import AutoResumeJob, start_auto_resume
from chainer_compat.training.resume.apply import PendingResume
from chainer_compat.training.resume.fine_tuning.start import FineTuning, holds_only_weights
from chainer_compat.training.resume.migration import get_format_traits
from chainer_compat.training.resume.pipeline import resume_trainer
from chainer_compat.training.save import SnapshotWriter
from chainer_compat.training.snapshot import schema
from chainer_compat.training.snapshot.reader import Snapshot
from chainer_compat.training.state.pending_iteration import decode_observation
from chainer_compat.training.trainer_protocol import ExtensionEntry, TrainerAdapter

# The attribute that `enable()` adds to Chainer's Trainer.
COORDINATOR_ATTRIBUTE = "chainer_compat_coordinator"


@dataclass(frozen=True)
class ResumePoint:
    """The snapshot that a run resumed from. `is_upstream` means written without chainer-compat."""

    iteration: int
    epoch: int
    written_at: float | None
    is_upstream: bool


class TrainingCoordinator:
    """Receives one Trainer's callbacks from `legacy.trainer.hooks`, in the order defined here."""

    def __init__(self, adapter: TrainerAdapter) -> None:
        self.adapter = adapter
        self.writer = SnapshotWriter(adapter)
        self.resume_point: ResumePoint | None = None
        self._resume: PendingResume | None = None
        self._fine_tuning: FineTuning | None = None
        self._preemption: PreemptionHandler | None = None
        self._seed_model: Callable[[], object] = lambda: None
        self._cleanup = ExitStack()
        self._queue = self.writer.output.queue
        self._writes_in_background = False

    def resume(self, snapshot: Snapshot) -> None:
        """Load `snapshot` into the trainer, or raise a ValueError and change nothing."""
        torch_state = self.writer.torch_state if self.writer.has_torch_model() else None
        if holds_only_weights(snapshot):
            self._fine_tuning = FineTuning(self.adapter, snapshot, torch_state)
            return
        self._resume = resume_trainer(self.adapter, snapshot, torch_state)
        self._fine_tuning = None
        self.writer.initial_optimizer_settings = snapshot.metadata.initial_optimizer_settings
        self.resume_point = ResumePoint(
            iteration=snapshot.get(schema.ITERATION_KEY, 0),
            epoch=snapshot.get(f"{schema.MAIN_ITERATOR_GROUP}/epoch", 0),
            written_at=snapshot.get(schema.WRITTEN_AT_KEY),
            is_upstream=get_format_traits(snapshot).is_upstream,
        )

    def enable_auto_resume(self, job: AutoResumeJob) -> None:
        """Resume from the latest snapshot, and save on stop signals once training starts."""
        source = self._fine_tuning.source if self._fine_tuning else None
        explicit_snapshot = self._resume.plan.snapshot if self._resume else source
        start_auto_resume(job, self.writer, explicit_snapshot, self.resume)
        has_snapshot = self.resume_point is not None
        self._preemption = PreemptionHandler(self.writer, job.snapshot_interval, has_snapshot)

    def before_initializers(self) -> None:
        self.writer.record_initial_state()
        self.writer.output.record_model_config()
        if self._resume:
            self._resume.load_late_components(self.writer.initial_state)

    def after_initializers(self) -> None:
        self.writer.check_can_save()
        # Another rank could not wait for a file that this rank is writing.
        self._writes_in_background = distributed.get_process_count() == 1
        resume, self._resume = self._resume, None
        if resume:
            self.writer.output.restore_files = resume.finish(self.writer.initial_state)
        fine_tuning, self._fine_tuning = self._fine_tuning, None
        if fine_tuning:
            self.writer.output.restore_files = fine_tuning.finish()
        loader = self.adapter.get_iterators().get("main")
        if isinstance(loader, SupportsSeedModel) and loader.is_distributed:
            # Only rank 0 saves, so each rank's random state must derive from the loader's state.
            self._seed_model = loader.seed_model
            if (model := self.writer.find_torch_model()) is not None:
                self._cleanup.callback(loader.share_gradient_noise(model.parameters()).remove)
        pending = resume.plan.snapshot.metadata.pending_iteration if resume else None
        if self._preemption:
            self._preemption.start(pending, self._cleanup)
        if not (resume and pending):
            self._seed_model()
            return
        # The snapshot was written before a validation, so its iteration has extensions to run.
        self.after_update()
        trainer = self.adapter.trainer
        trainer.observation = decode_observation(pending)
        with trainer.reporter.scope(trainer.observation):
            for entry, is_triggered in resume.plan.list_pending_extensions(self.adapter):
                if is_triggered or entry.trigger.target(trainer):
                    self.call_extension(entry)
            self.after_iteration()

    def after_update(self) -> None:
        """Called before an iteration's first extension."""
        self.writer.output.commit()

    def before_component(self, is_known: bool) -> None:
        """Called before a trigger or an extension. One that `is_known` reads no snapshot."""
        if self._writes_in_background:
            self._queue.is_deferring = is_known
            if not is_known:
                self._queue.wait()

    def call_extension(self, entry: ExtensionEntry) -> None:
        """Call an extension whose trigger has fired."""
        call = partial(entry.extension.target, self.adapter.trainer)
        if self._preemption and entry.extension.is_evaluation:
            self._preemption.run_evaluation(entry.name, call, self._writes_in_background)
        else:
            call()

    def after_iteration(self) -> None:
        """Called after an iteration's last extension."""
        self._queue.poll()
        with self._queue.defer_writes(self._writes_in_background):
            snapshot_path = self.writer.finalize_snapshots()
            if self._preemption:
                self._preemption.after_iteration(snapshot_path)
        self._seed_model()

    def before_finalizers(self) -> None:
        """Called when the loop has ended or raised. A failed write must not skip a finalizer."""
        self._writes_in_background = self._queue.is_deferring = False
        self._queue.drain()

    def after_last_iteration(self) -> None:
        """Called when the stop trigger has ended the loop."""
        self._queue.wait()
        self.writer.output.commit()
        if self._preemption:
            self._preemption.after_last_iteration()

    def after_training(self) -> None:
        """Called when `Trainer.run` returns or raises."""
        self._preemption, self._writes_in_background = None, False
        try:
            self._cleanup.close()
        finally:
            self.writer.end_run()
