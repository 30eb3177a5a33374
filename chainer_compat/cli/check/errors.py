"""Per-utterance checks for errors that would stop training or corrupt its results."""

import signal
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from chainer_compat.cli.check.consistency import ConsistencyChecker, list_streams
from chainer_compat.cli.check.model import CONVERTER_CAUSE, ModelRequirements
from chainer_compat.core.read_cache import suspend_caching
from chainer_compat.corpus.columns import parse_declared_shape, parse_tokens
from chainer_compat.corpus.manifest import Manifest
from chainer_compat.corpus.minibatch import is_preprocessed
from chainer_compat.formats.errors import CorpusError, EntryError
from chainer_compat.formats.feat_syntax import split_kaldi, split_key
from chainer_compat.formats.reader import BatchReader, FileCache

CausesAndDetails = Iterator[tuple[str, str]]
# Also the `group` of an `ErrorRecord`, where it has one.
ErrorFields = Iterator[tuple[str, str] | tuple[str, str, str | None]]
_CHUNK_SIZE = 128
# A chunk's utterance count and errors.
ChunkResult = tuple[int, list["ErrorRecord"]]


class ErrorRecord(NamedTuple):
    """Records of one `cause` and one `group`, usually a file's path, describe the same error."""

    cause: str
    utterance: str
    detail: str
    group: str | None = None


@dataclass
class UtteranceChecker:
    """Returns the errors of the given utterance ids when called.

    Args:
        utterances: The manifest.
        allow_commands: Whether to run a `feat` of the form `command |`.
        vocabulary_size: Overrides `shape[1]` of each text.
        preprocessing: Applied to every input. The manifest may give the shapes of its output, as in
            recipes that compute features on the fly.
        model: What the training config requires.
    """

    utterances: Manifest
    allow_commands: bool = False
    vocabulary_size: int | None = None
    preprocessing: Callable[..., Any] | None = None
    model: ModelRequirements | None = None

    def __post_init__(self) -> None:
        self._file_cache = FileCache()
        self._consistency = ConsistencyChecker(entry for _, entry in self.utterances.scan_items())

    def __call__(self, uttids: list[str]) -> list[ErrorRecord]:
        reader = BatchReader(self._file_cache, self.allow_commands)
        return [
            ErrorRecord(cause, uttid, *fields)
            for uttid in uttids
            for cause, *fields in self._check_entry(uttid, reader)
        ]

    def _check_entry(self, uttid: str, reader: BatchReader) -> ErrorFields:
        with suspend_caching():
            entry = self.utterances[uttid]
        try:
            streams = list_streams(entry)
        except EntryError as error:
            yield error.cause, str(error)
            return
        yield from self._consistency.iter_errors(entry, streams)
        lengths: list[int | None] = []
        for side, item in streams:
            length = None
            if item.get("shape") is None and ("tokenid" in item or item is entry[side][0]):
                yield EntryError.cause, f"{item.get('name')} has no shape, which batching needs"
            try:
                if side == "output" and "tokenid" in item:
                    yield from self._check_text(item)
                else:
                    length = yield from self._check_feature(uttid, side, item, reader)
            except CorpusError as error:
                yield (
                    error.cause,
                    str(error),
                    None if type(error) is EntryError else _get_path(item),
                )
            lengths.append(length)
        for cause, detail in self.model.iter_errors(entry, lengths) if self.model else ():
            yield cause, detail, detail if cause == CONVERTER_CAUSE else None

    def _check_text(self, item: dict[str, Any]) -> CausesAndDetails:
        name, shape = item.get("name"), parse_declared_shape(item)
        tokens = parse_tokens(item["tokenid"]).tolist()
        if not tokens:
            yield "empty target", f"{name} has no tokens"
            return
        if shape and shape[0] != len(tokens):
            yield "shape differs", f"{name} has {len(tokens)} tokens, the manifest says {shape[0]}"
        size = self.vocabulary_size or (shape[1] if shape and len(shape) > 1 else None)
        cause = "token outside the vocabulary"
        if min(tokens) < 0:
            yield cause, f"{name} has the negative id {min(tokens)}"
        elif size is not None and max(tokens) >= size:
            yield cause, f"{name} has the id {max(tokens)}, the vocabulary ends at {size - 1}"

    def _check_feature(
        self, uttid: str, side: str, item: dict[str, Any], reader: BatchReader
    ) -> Generator[tuple[str, str], None, int | None]:
        """Yield the errors of `item`, and return its length after the preprocessing."""
        feat: Any = item.get("feat")
        values = reader.read(feat, item.get("filetype", "mat"))
        if not values.size:
            yield "empty target" if side == "output" else "empty input", f"{feat} holds no values"
            return None
        if not np.isfinite(values).all():
            rows = np.nonzero(~np.isfinite(values))[0]
            yield "NaN or infinite values", f"{feat} has {len(rows)}, the first in row {rows[0]}"
        processed = values
        if self.preprocessing and is_preprocessed(str(item.get("name"))):
            try:
                (processed,) = self.preprocessing([values.copy()], [uttid], train=False)
            except Exception as error:
                yield "preprocessing failed", f"{feat}: {type(error).__name__}: {error}"
                return None
        shape = parse_declared_shape(item)
        if shape is not None and not any(_matches_shape(x, shape) for x in (values, processed)):
            yield "shape differs", f"{feat} is {list(processed.shape)}, the manifest says {shape}"
        return len(processed)


def _get_path(item: dict[str, Any]) -> str | None:
    """Return the file that the `feat` of `item` refers to, or None if `feat` is malformed."""
    feat, filetype = item.get("feat"), item.get("filetype", "mat")
    if not isinstance(feat, str):
        return None
    if filetype in ("mat", "vec"):
        return split_kaldi(feat)[0]
    return feat if filetype in ("npy", "sound") or ":" not in feat else split_key(feat)[0]


def _matches_shape(values: np.ndarray, shape: list[int]) -> bool:
    """Recipes give a vector's shape as [length] or [length, 1]."""
    return shape == list(values.shape) or (values.ndim == 1 and shape == [len(values), 1])


def iter_error_chunks(checker: UtteranceChecker, jobs: int = 1) -> Iterator[ChunkResult]:
    """Check every utterance with up to `jobs` processes, and yield the results in order."""
    uttids = list(checker.utterances)
    chunks = [uttids[start : start + _CHUNK_SIZE] for start in range(0, len(uttids), _CHUNK_SIZE)]
    jobs = min(jobs, len(chunks))
    if jobs <= 1:
        yield from ((len(chunk), checker(chunk)) for chunk in chunks)
        return
    pool = ProcessPoolExecutor(jobs, initializer=_init_worker, initargs=(checker,))
    try:
        yield from pool.map(_check_in_worker, chunks)
    except BrokenExecutor as error:
        raise ChildProcessError("a checking process was killed or crashed") from error
    finally:
        pool.shutdown(cancel_futures=True)


_worker_checker: UtteranceChecker


def _init_worker(checker: UtteranceChecker) -> None:
    global _worker_checker
    _worker_checker = checker
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles Ctrl-C.


def _check_in_worker(uttids: list[str]) -> ChunkResult:
    return len(uttids), _worker_checker(uttids)
