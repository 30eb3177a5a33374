"""Drawing a trainer's attention plots, CTC plots and learning curves in a forked process.

Each job is a file in `pending_plots`, which is removed once its images are complete. A stop or a
kill therefore loses no plot: the run that resumes draws the files that are left.
"""

import contextlib
import ctypes
import gc
import logging
import os
import signal
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Iterator
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any, NoReturn, Self

from chainer_compat.core.cpu_count import count_usable_cpus
from chainer_compat.legacy.options import KEEP
from chainer_compat.legacy.patching import Method
from chainer_compat.legacy.replacement.monkeypatch_detection import find_patched_definitions
from chainer_compat.legacy.trainer import plot_jobs, tensorboard_events
from chainer_compat.legacy.trainer.entry_proxy import is_stock_component
from chainer_compat.legacy.trainer.plot_curves import CurvePlot, is_plain_report
from chainer_compat.legacy.trainer.plot_jobs import PlotJob
from chainer_compat.training.auto_resume.signals import STOP_SIGNALS, has_stop_signal
from chainer_compat.training.coordinator import TrainingCoordinator

logger = logging.getLogger(__name__)

DIRECTORY_NAME = "pending_plots"
MAX_PENDING_JOBS = 16  # An epoch of ASR submits up to seven.
# Set on each report class whose source is upstream's.
UPSTREAM_ATTRIBUTE = "_chainer_compat_is_upstream"
_POLL_SECONDS = 0.02
_PR_SET_PDEATHSIG = 1
_IGNORED_SIGNALS = {signal.SIGINT, signal.SIGHUP, signal.SIGUSR2, *STOP_SIGNALS}

_queues: list["PlotQueue"] = []


def defer_plots(method: Method, report: Any, *args: Any, **kwargs: Any) -> None:
    """Submit a call of `report`'s `method` to the running trainer's queue, or else call it now."""
    if kwargs or not _queues or not _queues[-1].submit(method, report, args):
        method(report, *args, **kwargs)


def defer_curves(call: Method, report: Any, trainer: Any) -> None:
    """Record the values of Chainer's `PlotReport` now, and submit its drawing as `defer_plots`."""
    plot = _queues[-1].get_curve_plot(report, trainer) if _queues else None
    if plot is None:
        call(report, trainer)
    elif report.available() and plot.record_values(trainer):
        import matplotlib.pyplot  # noqa: F401  Each worker would otherwise import it again.

        defer_plots(CurvePlot.draw_curves, plot, trainer)


def _can_defer(report: Any) -> bool:
    """Return whether a second CPU is available, and only upstream code would draw `report`."""
    bases = () if isinstance(report, CurvePlot) else type(report).__mro__[:-1]
    classes = [cls for cls in bases if not cls.__module__.startswith("chainer.")]
    return (
        sys.platform == "linux"
        and count_usable_cpus() > 1
        and threading.current_thread() is threading.main_thread()
        and all(vars(cls).get(UPSTREAM_ATTRIBUTE) for cls in classes)
        and not any(callable(getattr(type(report), name, None)) for name in vars(report))
        and not any(
            find_patched_definitions(sys.modules[cls.__module__], [cls.__name__]) for cls in classes
        )
    )


class PlotQueue:
    """The pending plots of one `Trainer.run`, which it encloses as a context manager.

    The worker process exists only while jobs are pending, so it does not retain a copy of the
    trainer's memory. A thread sends it one job at a time, and appends the TensorBoard events.
    """

    def __init__(self, coordinator: TrainingCoordinator) -> None:
        self._coordinator, self._trainer = coordinator, coordinator.adapter.trainer
        self._directory = Path(self._trainer.out, DIRECTORY_NAME).absolute()
        # Report key -> the report, and the SummaryWriter that receives its images or None.
        self._targets: dict[str, tuple[Any, Any]] = {}
        self._curve_plots: dict[int, CurvePlot] = {}  # By the `id` of their `PlotReport`.
        self._pending: deque[tuple[Path, str]] = deque()
        self._lock = threading.Lock()
        self._worker_pid: int | None = None
        self._thread: threading.Thread | None = None
        self._has_failed = self._is_closed = False

    def __enter__(self) -> Self:
        _queues.append(self)
        self._coordinator.writer.output.commit_callbacks.append(self._start)
        return self

    def __exit__(self, error_type: object, error: BaseException | None, trace: object) -> None:
        try:
            if isinstance(error, SystemExit) and not error.code:
                self._wait_for_jobs(0)
        finally:
            _queues.remove(self)
            self._close()

    def finish(self) -> None:
        """Wait until all plots are drawn, or a stop signal arrives."""
        self._coordinator.writer.output.commit()
        self._wait_for_jobs(0)

    def get_curve_plot(self, report: Any, trainer: Any) -> CurvePlot | None:
        """Return the plot that draws `report` for `trainer`, or None if `report` draws itself."""
        is_in_loop = trainer is self._trainer and not trainer.is_before_training
        return self._curve_plots.get(id(report)) if is_in_loop else None

    def submit(self, method: Method, report: Any, args: tuple[Any, ...]) -> bool:
        """Run the model, and queue the rest of `method(report, *args)`; or else return False."""
        key = next((key for key, target in self._targets.items() if target[0] is report), None)
        if key is None:
            return False
        summary_writer, step = self._targets[key][1], args[1] if len(args) == 2 else None
        is_known_call = args[0] is (self._trainer if step is None else summary_writer)
        if self._has_failed or not is_known_call or not _can_defer(report):
            self._wait_for_jobs(0)  # TensorBoard needs each tag's images in the order of steps.
            return False
        weights, updater = plot_jobs.compute_weights(report), self._trainer.updater
        self._wait_for_jobs(MAX_PENDING_JOBS - 1)
        epoch, iteration = int(updater.epoch), int(updater.iteration)
        job = PlotJob(key, method.__name__, epoch, iteration, step and int(step), time.time())
        path = self._directory / f"{iteration}-{time.time_ns()}.job"
        try:
            job.write(path, weights)
        except TypeError:  # A tensor may be on the GPU, which the worker must not access.
            self._wait_for_jobs(0)
            method(plot_jobs.copy_with_weights(report, weights), *args)
        else:
            self._enqueue([(path, key)])
        return True

    def _start(self) -> None:
        """Find the trainer's reports, and queue the jobs that an earlier run has left."""
        extensions = [e.target for e in self._coordinator.adapter.list_extension_adapters()]
        reports = list(filter(is_plain_report, extensions))
        # Another extension may read the curves' images, for example to upload them.
        if reports and all(map(is_stock_component, extensions)) and "plots" not in KEEP.get():
            self._curve_plots = {id(r): CurvePlot(r, self._trainer.out) for r in reports}
        curves = [(plot, None) for plot in self._curve_plots.values()]
        for report, summary_writer in (*_iter_reports(extensions), *curves):
            with contextlib.suppress(AttributeError, TypeError, ValueError):  # A fork's own report.
                key = plot_jobs.get_report_key(report, self._trainer.out)
                self._targets[key] = report, summary_writer
        if not self._targets or not self._coordinator.adapter.ranks.is_rank_zero:
            return
        for path in self._directory.glob("*.partial"):
            path.unlink()
        jobs = [(p, job) for p in self._directory.glob("*.job") if (job := self._recover_job(p))]
        jobs.sort(key=lambda item: (item[1].iteration, item[1].submitted_at))
        entries = [(path, job.report_key) for path, job in jobs]
        if all(_can_defer(self._targets[key][0]) for _, key in entries):
            self._enqueue(entries)
        else:
            self._pending.extend(entries)
            self._wait_for_jobs(0)

    def _recover_job(self, path: Path) -> PlotJob | None:
        """Return the job at `path`, unless this run will repeat it or cannot draw it."""
        try:
            job, _ = PlotJob.read(path)
        except (LookupError, TypeError, ValueError) as error:
            logger.warning("The plots of %s are lost, as the file is corrupt: %s", path, error)
            plot_jobs.remove_job(path)
            return None
        point = self._coordinator.resume_point
        written_at = (point and point.written_at) or float("inf")
        if not point or (job.iteration, job.submitted_at) > (point.iteration, written_at):
            plot_jobs.remove_job(path)
            return None
        report, summary_writer = self._targets.get(job.report_key, (None, None))
        if (report if job.step is None else summary_writer) is None:
            logger.warning("%s is not drawn, as this run's plots have other settings.", path)
            return None
        return job

    def _enqueue(self, entries: list[tuple[Path, str]]) -> None:
        with self._lock:
            self._pending.extend(entries)
            if not self._pending or self._worker_pid or self._has_failed or has_stop_signal():
                return
            try:
                self._worker_pid, connection = _fork_worker(self._targets)
            except OSError as error:
                self._report_failure(f"fork failed: {error}")
                return
        thread = threading.Thread(target=self._dispatch_jobs, args=(connection,), daemon=True)
        thread.start()
        self._thread = thread  # Only now, since a stop signal can interrupt an evaluator anywhere.

    def _dispatch_jobs(self, connection: Connection) -> None:
        """In a thread, have the worker draw each pending job, and then end the worker."""
        with connection:
            while True:
                with self._lock:
                    if not self._pending or self._has_failed or self._is_closed:
                        self._kill_worker()
                        with contextlib.suppress(ChildProcessError):  # SIGCHLD may be ignored.
                            os.waitpid(self._worker_pid or 0, 0)
                        self._worker_pid = None
                        return
                try:
                    connection.send(self._pending[0])
                    if error := connection.recv():
                        self._report_failure(error)
                    else:
                        self._complete_job()
                except EOFError:
                    self._report_failure("the process was killed")
                except Exception:
                    self._report_failure(traceback.format_exc())

    def _report_failure(self, cause: str) -> None:
        if not self._is_closed:
            logger.error("Background plotting failed, so the trainer will draw plots: %s", cause)
        self._has_failed = True

    def _complete_job(self) -> None:
        path, key = self._pending[0]
        for events in plot_jobs.get_staging_directory(path).glob("*tfevents*"):
            tensorboard_events.append_event_file(events, self._targets[key][1])
        plot_jobs.remove_job(path)
        self._pending.popleft()

    def _wait_for_jobs(self, max_pending: int) -> None:
        """Wait until at most `max_pending` jobs are left. Without a worker, draw them here."""
        while len(self._pending) > max_pending and not has_stop_signal():
            if self._worker_pid:
                time.sleep(_POLL_SECONDS)
            elif self._pending:
                path, key = self._pending[0]
                plot_jobs.draw_job(path, *self._targets[key])
                self._complete_job()

    def _kill_worker(self) -> None:
        if self._worker_pid:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._worker_pid, signal.SIGKILL)

    def _close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._kill_worker()
        if self._thread:
            self._thread.join()
        if self._pending:
            logger.warning("Resuming will draw the plots that are left in %s.", self._directory)
        elif self._targets:
            with contextlib.suppress(OSError):
                self._directory.rmdir()


def _iter_reports(extensions: list[Any]) -> Iterator[tuple[Any, Any]]:
    """Yield each report with None, and then again with its SummaryWriter if it has one."""
    yield from ((e, None) for e in extensions if hasattr(type(e), "_plot_and_save_attention"))
    yield from ((e, None) for e in extensions if hasattr(type(e), "_plot_and_save_ctc"))
    for extension in extensions:
        attributes = getattr(extension, "__dict__", {})
        if tensorboard_events.is_library_writer(summary_writer := attributes.get("_logger")):
            for name in ("_att_reporter", "_ctc_reporter"):
                yield attributes.get(name), summary_writer


def _fork_worker(targets: dict[str, tuple[Any, Any]]) -> tuple[int, Connection]:
    """Start a worker for the reports in `targets`; return its pid and the connection to it."""
    (connection, worker_connection), parent_pid = Pipe(), os.getpid()
    with worker_connection, contextlib.ExitStack() as cleanup:
        # A collection in the child could free the trainer's CUDA tensors.
        if gc.isenabled():
            gc.disable()
            cleanup.callback(gc.enable)
        if (pid := os.fork()) == 0:
            _run_worker(worker_connection, targets, parent_pid)
    return pid, connection


def _run_worker(
    connection: Connection, targets: dict[str, tuple[Any, Any]], parent_pid: int
) -> NoReturn:
    """Draw each job received, and respond with its traceback or None, until killed."""
    try:
        for number in _IGNORED_SIGNALS:  # The program's handlers must run only in the trainer.
            signal.signal(number, signal.SIG_IGN)
        gc.freeze()
        gc.enable()
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)
        _queues.clear()
        while os.getppid() == parent_pid:
            path, key = connection.recv()
            try:
                plot_jobs.draw_job(path, *targets[key])
            except Exception:
                connection.send(traceback.format_exc())
            else:
                connection.send(None)
    finally:
        os._exit(1)
