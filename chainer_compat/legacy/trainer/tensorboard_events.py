"""Making a resumed run's TensorBoard equal to an uninterrupted run's.

Events are flushed before each snapshot, so that a kill loses none that precede it. After a resume,
the events that followed the snapshot are purged. Event files are only appended to: TensorBoard
discards all steps from N on when it reads a session-start event with step N.
"""

import math
import os
import struct
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from chainer_compat.legacy.patching import Method, wrap_method
from chainer_compat.training.coordinator import ResumePoint, TrainingCoordinator
from chainer_compat.training.state.object_graph import iter_references

# The modules that define `EventFileWriter` for tensorboardX and for torch.utils.tensorboard.
_WRITER_MODULES = ("tensorboardX.event_file_writer", "tensorboard.summary.writer.event_file_writer")
_SUMMARY_WRITER_MODULES = ("tensorboardX.writer", "torch.utils.tensorboard.writer")
# A record is its length, the length's checksum, the serialized event and the event's checksum.
_RECORD_HEADER, _CHECKSUM_BYTES = struct.Struct("<QI"), 4


def manage_event_writers(
    coordinator: TrainingCoordinator, is_auto_resume: bool, cleanup: ExitStack
) -> None:
    """Flush and purge the event writers of `coordinator`'s trainer, until `cleanup` exits."""
    modules = [sys.modules[name] for name in _WRITER_MODULES if name in sys.modules]
    if not modules:
        return
    manager = _WriterManager(coordinator, is_auto_resume)
    for module in modules:
        writer_class = module.EventFileWriter
        cleanup.callback(setattr, writer_class, "add_event", writer_class.add_event)
        wrap_method(writer_class, "add_event", partial(manager.add_event, module))
    coordinator.writer.output.commit_callbacks.append(manager.purge_writers)
    coordinator.writer.save_callbacks.append(manager.flush)
    cleanup.callback(manager.flush)


class _WriterManager:
    """Tracks the event writers that a trainer writes to, or that its extensions refer to.

    Other writers in the process may belong to another experiment, and are not modified.
    """

    def __init__(self, coordinator: TrainingCoordinator, is_auto_resume: bool) -> None:
        self._coordinator, self._pid = coordinator, os.getpid()
        self._writers: list[Any] = []
        self._purged_directories: set[Path] = set()
        # A job that was killed before its first snapshot has left a log, and events to purge.
        adapter = coordinator.adapter
        extensions = adapter.list_extension_adapters()
        names = [e.filename for e in extensions if e.get_log_entries() is not None]
        has_log = any(name and Path(adapter.trainer.out, name).exists() for name in names)
        self._is_restart = is_auto_resume and has_log and adapter.updater.iteration == 0

    def purge_writers(self) -> None:
        """Purge now, since the next snapshot may precede this run's first event."""
        adapter, point = self._coordinator.adapter, self._coordinator.resume_point
        extensions = [entry.extension.target for entry in adapter.list_extensions()]
        for owner in (adapter.updater, *extensions):
            for reference in iter_references(owner):
                for file_writer in _get_file_writers(reference.value):
                    writer = getattr(file_writer, "event_writer", None)
                    if (name := type(writer).__module__) in _WRITER_MODULES:
                        self._register_writer(sys.modules[name], writer)
            # ESPnet's snapshots omit the last epoch for which attention images were logged.
            if point and point.is_upstream and type(owner).__name__ == "TensorboardLogger":
                owner._epoch = max(owner._epoch, point.epoch)

    def add_event(self, module: ModuleType, add: Method, writer: Any, event: Any) -> None:
        if os.getpid() != self._pid:  # A forked worker must use the writer's queue.
            add(writer, event)
            return
        self._register_writer(module, writer)
        if not hasattr(writer, "_ev_writer"):
            add(writer, event)
        elif not writer._closed:  # tensorboardX's `flush` ignores its queue, so bypass the queue.
            writer._ev_writer.write_event(event)
            writer.flush()

    def flush(self) -> None:
        for writer in self._writers:
            if not getattr(getattr(writer, "_async_writer", None), "_closed", False):
                writer.flush()

    def _register_writer(self, module: ModuleType, writer: Any) -> None:
        if writer in self._writers:
            return
        self._writers.append(writer)
        directory = Path(writer.get_logdir()).resolve()
        resume_point = self._coordinator.resume_point
        if resume_point is None and self._is_restart:
            resume_point = ResumePoint(iteration=0, epoch=0, written_at=None, is_upstream=False)
        if resume_point and directory not in self._purged_directories:
            self._purged_directories.add(directory)
            for event in _make_purge_events(directory, resume_point, module.event_pb2):
                writer.add_event(event)
            writer.flush()


def is_library_writer(value: Any) -> bool:
    """Return whether `value` is an unmodified `SummaryWriter` that writes events to disk."""
    if type(value).__module__ not in _SUMMARY_WRITER_MODULES or "add_figure" in vars(value):
        return False
    is_local = not getattr(value, "_comet_config", None) or value._comet_config.get("disabled")
    return bool(is_local and getattr(value, "_write_to_disk", True))


def append_event_file(path: Path, summary_writer: Any) -> None:
    """Append the events of `path`, after its version record, to the file of `summary_writer`.

    The records are copied as bytes, since both libraries compute checksums in pure Python.
    """
    contents = path.read_bytes()
    length, _ = _RECORD_HEADER.unpack_from(contents)
    records = contents[_RECORD_HEADER.size + length + _CHECKSUM_BYTES :]
    writer = summary_writer._get_file_writer().event_writer
    if hasattr(writer, "_ev_writer"):
        with writer._ev_writer._lock:
            writer._ev_writer._py_recordio_writer._writer.write(records)
    else:
        with writer._async_writer._lock:
            writer._async_writer._byte_queue.join()
            writer._general_file_writer.write(records)
    writer.flush()


def _get_file_writers(value: Any) -> list[Any]:
    """Return the `FileWriter`s of `value` if it is a `SummaryWriter`."""
    is_summary_writer = any(cls.__name__ == "SummaryWriter" for cls in type(value).__mro__)
    return list((getattr(value, "all_writers", None) or {}).values()) if is_summary_writer else []


def _make_purge_events(directory: Path, point: ResumePoint, event_pb2: ModuleType) -> list[Any]:
    """Return the events that make `directory` show what it showed when the snapshot was written.

    A purge removes entire steps. The snapshot's own events at those steps are therefore repeated:
    one step can span a snapshot, and an earlier resume may have purged further back.
    """
    start = event_pb2.SessionLog.START
    paths = sorted(directory.glob("*tfevents*"))
    history: list[tuple[int, Path, int]] = []
    purge_step, is_later = math.inf, False
    seen_images: set[tuple[float, int, str]] = set()
    for path in paths:
        for offset, event in _read_events(path, event_pb2):
            is_start, is_summary = event.session_log.status == start, event.HasField("summary")
            if point.written_at is None:
                is_later = event.step > point.iteration
            elif is_start or is_summary:
                is_later = is_later or event.wall_time > point.written_at
            # A background plot has the time of its submission, and is appended after later events.
            is_delayed = False
            if is_summary and event.summary.value and event.summary.value[0].HasField("image"):
                image = event.wall_time, event.step, event.summary.value[0].tag
                is_earlier = event.wall_time <= (point.written_at or math.inf)
                is_delayed = is_earlier and event.step <= point.iteration
                is_delayed &= image not in seen_images  # An earlier purge has repeated it.
                seen_images.add(image)
            if is_later and not is_delayed:
                # Step 0 holds what a program logs at each start, such as its configuration.
                if is_start or (is_summary and event.step > 0):
                    purge_step = min(purge_step, event.step)
            elif is_start:
                history = [entry for entry in history if entry[0] < event.step]
            elif is_summary:
                history.append((event.step, path, offset))
    if purge_step == math.inf:
        return []
    marker = event_pb2.Event(wall_time=time.time(), step=purge_step, session_log={"status": start})
    repeated = [(path, offset) for step, path, offset in history if step >= purge_step]
    # TensorBoard ignores a run's first session start.
    return [marker, marker, *(next(_read_events(p, event_pb2, n))[1] for p, n in repeated)]


def _read_events(path: Path, event_pb2: ModuleType, offset: int = 0) -> Iterator[tuple[int, Any]]:
    """Yield each event of `path` with its offset, up to the first truncated or corrupt record."""
    from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

    with suppress(DecodeError, OSError, struct.error), path.open("rb") as file:
        size = path.stat().st_size
        while True:
            file.seek(offset)
            length, _ = _RECORD_HEADER.unpack(file.read(_RECORD_HEADER.size))
            end = offset + _RECORD_HEADER.size + length + _CHECKSUM_BYTES
            if end > size:
                return
            yield offset, event_pb2.Event.FromString(file.read(length))
            offset = end
