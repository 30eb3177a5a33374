"""What passes between a worker and the main process: batches in segments, messages on a socket."""

import io
import os
import pickle
import socket
import struct
import traceback
import weakref
from collections.abc import Callable, Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

import numpy as np

from chainer_compat.core.batch_memory import ALIGNMENT, allocate_aligned, allocator
from chainer_compat.loader.workers.shared_memory import (
    MIN_SHARED_SIZE,
    Segment,
    SegmentPool,
    create_anonymous_file,
)
from chainer_compat.loader.workers.tasks import FetchResult

# Untouched pages cost nothing, whereas a replacement segment must fault every page in again.
_MIN_SEGMENT_SIZE = 1 << 24
_HEADER = struct.Struct("<Q")  # The length prefix of a socket message.


class BatchMessage(NamedTuple):
    """The socket message for one batch. Each slice is a byte range of the segment."""

    pickled: bytes | slice
    buffers: list[slice]
    is_retained: bool = False  # The worker's dataset still references the segment, as in a cache.


def _copy_buffer(buffer: np.ndarray) -> np.ndarray:
    copy = allocate_aligned(len(buffer))
    copy[:] = buffer
    return copy


class _BatchPickler(ForkingPickler):
    """Pickles arrays and tensors so that they arrive writable, with their memory out of band."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is np.ndarray and not value.flags.writeable:
            # kaldiio returns read-only arrays, which arrive writable from torch's workers.
            return value.copy("K").__reduce_ex__(5)
        if type(value).__module__ != "torch":
            return NotImplemented
        # The prefetch process has no tensors, and does not import torch.
        from chainer_compat.loader.workers.tensor_pickling import reduce_tensor

        return reduce_tensor(value)


class BatchWriter:
    """Allocates a worker's batches in segments, and copies in buffers allocated elsewhere."""

    def __init__(self, segments: dict[int, Segment]) -> None:
        self._segments = segments
        self._dataset_retains_batches = False
        for segment in segments.values():
            segment.prefault_pages()

    def write_batch(
        self, segment_id: int, is_mapped: bool, fetch_batch: Callable[[], FetchResult]
    ) -> tuple[BatchMessage, list[int]]:
        """Fetch a batch into a segment. Return its message, and the descriptor of a new segment."""
        if not is_mapped:  # The main process has discarded the segment.
            self._segments.pop(segment_id, None)
        self._segment_id, self._offset = segment_id, 0
        self._views: list[weakref.ref[np.ndarray]] = []
        self._descriptors: list[int] = []
        allocate = allocate_aligned if self._dataset_retains_batches else self._allocate_bytes
        token = allocator.set(allocate)
        try:
            result = fetch_batch()
        finally:
            allocator.reset(token)
        if result.error is not None:
            result = FetchResult(error=make_picklable_error(result.error))
        try:
            message = self._serialize_result(result)
        except Exception as error:
            failure = RuntimeError(f"a worker could not send its batch: {error!r:.500}")
            message = BatchMessage(pickle.dumps(FetchResult(error=failure)), [])
        del result
        is_retained = any(view() is not None for view in self._views)
        self._dataset_retains_batches |= is_retained
        return message._replace(is_retained=is_retained), self._descriptors

    @property
    def _free_size(self) -> int:
        segment = self._segments.get(self._segment_id)
        return (len(segment.memory) if segment else 0) - self._offset

    def _replace_segment(self, size: int) -> None:
        descriptor = create_anonymous_file(max(_MIN_SEGMENT_SIZE, 4 * size))
        for unsent_descriptor in self._descriptors:
            os.close(unsent_descriptor)
        self._descriptors, self._offset = [descriptor], 0
        self._segments[self._segment_id] = Segment.from_descriptor(descriptor)

    def _allocate_bytes(self, size: int) -> np.ndarray:
        if size < MIN_SHARED_SIZE or (self._offset and size > self._free_size):
            return allocate_aligned(size)
        if size > self._free_size:
            self._replace_segment(size)
        view = self._segments[self._segment_id].create_view()
        self._views.append(weakref.ref(view))
        return view[self._reserve_span(size)]

    def _reserve_span(self, size: int) -> slice:
        start = self._offset
        self._offset += _align_size(size)
        return slice(start, start + size)

    def _serialize_result(self, result: FetchResult) -> BatchMessage:
        buffers: list[np.ndarray] = []

        def collect_buffer(buffer: pickle.PickleBuffer) -> bool:
            data = buffer.raw()
            if len(data) >= MIN_SHARED_SIZE:
                buffers.append(np.frombuffer(data, np.uint8))
            return len(data) < MIN_SHARED_SIZE  # True keeps the buffer in band.

        file = io.BytesIO()
        # ForkingPickler takes no keywords. These are protocol, fix_imports and buffer_callback.
        _BatchPickler(file, 5, True, collect_buffer).dump(result)
        if file.tell() < MIN_SHARED_SIZE:
            return BatchMessage(file.getvalue(), self._store_buffers(buffers))
        *spans, pickled = self._store_buffers([*buffers, np.frombuffer(file.getbuffer(), np.uint8)])
        return BatchMessage(pickled, spans)

    def _store_buffers(self, buffers: list[np.ndarray]) -> list[slice]:
        """Return each buffer's span in the segment, copying it there if necessary."""
        if sum(_align_size(len(b)) for b in buffers if not self._find_span(b)) > self._free_size:
            self._replace_segment(sum(map(len, buffers)))
        return [self._find_span(buffer) or self._append_buffer(buffer) for buffer in buffers]

    def _find_span(self, buffer: np.ndarray) -> slice | None:
        if not self._offset:
            return None
        start = buffer.ctypes.data - self._segments[self._segment_id].create_view().ctypes.data
        return slice(start, start + len(buffer)) if 0 <= start < self._offset else None

    def _append_buffer(self, buffer: np.ndarray) -> slice:
        span = self._reserve_span(len(buffer))
        self._segments[self._segment_id].create_view()[span] = buffer
        return span


def _align_size(size: int) -> int:
    return size + -size % ALIGNMENT


def make_picklable_error(error: Exception) -> Exception:
    """Return a copy of `error` that survives pickling, with the traceback as a note."""
    try:
        copy = pickle.loads(pickle.dumps(error))
    except Exception:
        copy = RuntimeError(f"{type(error).__name__}: {error}")
    copy.add_note("In a loader worker:\n" + "".join(traceback.format_exception(error)))
    # The frames may reference a partial batch, and through it the segment.
    traceback.clear_frames(error.__traceback__)
    return copy


def read_batch(
    pool: SegmentPool, segment_id: int, message: BatchMessage, descriptors: list[int]
) -> FetchResult:
    """Rebuild a batch in the main process, as a view of its segment if possible."""
    for descriptor in descriptors:
        try:
            pool.segments[segment_id] = Segment.from_descriptor(descriptor)
        finally:
            os.close(descriptor)
    pickled: Any = message.pickled
    buffers: list[np.ndarray] = []
    if isinstance(pickled, slice):
        pickled = pool.segments[segment_id].memory[pickled].tobytes()
    if message.buffers:
        segment = pool.segments[segment_id]
        segment.used_size = max(segment.used_size, *(span.stop for span in message.buffers))
        view = segment.create_view()
        buffers = [view[span] for span in message.buffers]
    if buffers and not (pool.is_at_capacity or message.is_retained):
        pool.release_when_collected(segment_id, view)
    else:
        buffers = [_copy_buffer(buffer) for buffer in buffers]
        pool.release_id(segment_id, discard_segment=message.is_retained)
    try:
        return pickle.loads(pickled, buffers=buffers)
    except Exception as error:
        return FetchResult(error=error)


def encode_message(message: object) -> bytes:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return _HEADER.pack(len(data)) + data


def send_message(sock: socket.socket, message: object, descriptors: Sequence[int] = ()) -> None:
    """Send `message` with at most one file descriptor."""
    data = encode_message(message)
    sent_size = socket.send_fds(sock, [data], descriptors) if descriptors else 0
    if sent_size < len(data):
        sock.sendall(data[sent_size:])


def receive_message(sock: socket.socket) -> tuple[Any, list[int]]:
    """Return the next message and its file descriptors. Raise EOFError if the peer has closed."""
    try:
        prefix, descriptors, flags, _ = socket.recv_fds(sock, _HEADER.size, 1)
        if flags & socket.MSG_CTRUNC:
            raise OSError("too many files are open to receive a batch; raise `ulimit -n`")
        (size,) = _HEADER.unpack(prefix + _read_bytes(sock, _HEADER.size - len(prefix)))
        return pickle.loads(_read_bytes(sock, size)), descriptors
    except ConnectionError as error:
        raise EOFError from error


def _read_bytes(sock: socket.socket, size: int) -> bytearray:
    data = bytearray()
    while len(data) < size:
        if not (chunk := sock.recv(size - len(data))):
            raise EOFError
        data += chunk
    return data
