"""The entry point of the prefetch process, a new interpreter that imports no user code or torch."""

import contextlib
import functools
import importlib
import logging
import os
import pickle
import queue
import random
import socket
import threading
import warnings
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from chainer_compat.formats.file_versions import FileVersions, record_file_versions
from chainer_compat.loader.workers import transport
from chainer_compat.loader.workers.tasks import FetchResult

# Imported before the process reports that it is ready, so that no batch waits for the import.
_JOB_MODULES = ("chainer_compat.corpus.converters", "chainer_compat.corpus.manifest")


class PrefetchRequest(NamedTuple):
    """One call of the function of the loader `client_id`. The bytes are pickles."""

    client_id: int
    function: bytes | None  # None keeps the client's previous function.
    argument: bytes
    seeds: tuple[int, int]  # For `random` and NumPy.
    returns_draws: bool  # False if nothing draws after the function.
    directory: str
    numpy_errors: Any  # The result of `np.geterr()`.


class GeneratorAccess(NamedTuple):
    """The functions that get, set and hash the state of a global generator."""

    get_state: Callable[[], Any]
    set_state: Callable[[Any], None]
    hash_state: Callable[[Any], int]


def _hash_numpy_state(state: dict[str, Any]) -> int:
    key, position = state["state"].get("key", b""), state["state"].get("pos")
    return hash((zlib.crc32(key), position, state["has_gauss"], state["gauss"]))


GENERATORS = (
    GeneratorAccess(random.getstate, random.setstate, hash),
    GeneratorAccess(lambda: np.random.get_state(False), np.random.set_state, _hash_numpy_state),
)
# For each generator that was drawn from: its index, its initial state's hash, and its final state.
type Draws = list[tuple[int, int, Any]]


class _RecordingHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _diagnostics.append(record)


_diagnostics: list[object] = []


def serve_requests(descriptor: int) -> None:
    """Reply to each `PrefetchRequest` on the socket `descriptor`, until its peer closes it."""
    sock = socket.socket(fileno=descriptor)
    sock.setblocking(True)
    requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
    with contextlib.suppress(AttributeError, OSError):  # Only Linux has this policy.
        # Otherwise a request can wake this process on the trainer's CPU, and preempt the trainer.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    threading.Thread(target=_receive_requests, args=(sock, requests), daemon=True).start()
    for name in _JOB_MODULES:
        importlib.import_module(name)
    logging.root.addHandler(_RecordingHandler())
    writer = transport.BatchWriter({})
    functions: dict[int, Callable[[Any], Any]] = {}
    with contextlib.suppress(ConnectionError):
        transport.send_message(sock, None)
        while True:
            fields, segment_id, is_mapped = requests.get()
            run_request = functools.partial(_run_request, functions, PrefetchRequest(*fields))
            message, descriptors = writer.write_batch(segment_id, is_mapped, run_request)
            transport.send_message(sock, tuple(message), descriptors)
            for new_descriptor in descriptors:
                os.close(new_descriptor)


def _receive_requests(sock: socket.socket, requests: queue.SimpleQueue[Any]) -> None:
    """Drain `sock`, so that its peer never blocks, and exit the process when the peer is gone."""
    try:
        while True:
            requests.put(transport.receive_message(sock)[0])
    finally:
        os._exit(0)


def _run_request(functions: dict[int, Any], request: PrefetchRequest) -> FetchResult:
    """Return an empty result after an error or a warning, which the main process then repeats."""
    _diagnostics.clear()
    try:
        with warnings.catch_warnings(record=True, action="always") as caught:
            if request.function is not None:
                functions.pop(request.client_id, None)
                functions[request.client_id] = pickle.loads(request.function)
            reply = _call_function(functions[request.client_id], request)
    except Exception:
        return FetchResult()
    return FetchResult() if caught or _diagnostics else FetchResult(reply)


def _call_function(
    function: Callable[[Any], Any], request: PrefetchRequest
) -> tuple[Any, FileVersions, Draws]:
    os.chdir(request.directory)
    random.seed(request.seeds[0])
    np.random.seed(request.seeds[1])
    initial_hashes = [generator.hash_state(generator.get_state()) for generator in GENERATORS]
    # Every mode other than "ignore" has an effect that belongs in the main process.
    modes: Any = {
        kind: mode if mode == "ignore" else "warn" for kind, mode in request.numpy_errors.items()
    }
    with record_file_versions() as versions, np.errstate(**modes):
        value = function(pickle.loads(request.argument))
    draws = [
        (index, initial_hashes[index], state)
        for index, generator in enumerate(GENERATORS)
        if request.returns_draws
        and generator.hash_state(state := generator.get_state()) != initial_hashes[index]
    ]
    return value, versions, draws
