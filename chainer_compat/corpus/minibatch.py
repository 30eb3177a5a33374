"""`LoadInputsAndTargets`: reads a list of manifest entries into a minibatch of arrays."""

import contextlib
import functools
import logging
import operator
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from itertools import takewhile
from os import PathLike
from typing import Any, TypeGuard, cast

import numpy as np

from chainer_compat.core.batch_memory import allocate_arrays
from chainer_compat.core.last_batch import record_loaded_batch
from chainer_compat.core.prefetch import PrefetchJob, freeze_settings, prefetch_lookup
from chainer_compat.core.utterances import parse_shape
from chainer_compat.corpus.columns import Batch, Columns, FetchFunction, load_columns, read_column
from chainer_compat.corpus.modes import MODES, ModeMixin, get_column
from chainer_compat.corpus.overrides import is_overridden, register_builtin
from chainer_compat.corpus.padding import PaddedRows, Shape
from chainer_compat.corpus.prefetched_features import PrefetchedFeatures
from chainer_compat.corpus.read_ahead import ReadAhead
from chainer_compat.formats.errors import EntryError
from chainer_compat.formats.lazy_arrays import LazyArray, to_lazy_array
from chainer_compat.formats.reader import BatchReader, FileCache
from chainer_compat.preprocess import Transformation
from chainer_compat.preprocess.step import PreprocessStep

logger = logging.getLogger(__name__)

# The `LoadInputsAndTargets` whose `open_reader` is active, and the function that reads a feature.
_active_reader: ContextVar[tuple[object, FetchFunction] | None] = ContextVar("reader", default=None)
# The attributes that `_load_builtin_prefix` depends on, other than `preprocessing`.
_SETTINGS = (
    "mode",
    "load_input",
    "load_output",
    "sort_in_input_length",
    "use_speaker_embedding",
    "use_second_target",
)
register_builtin(Transformation.__call__)


class LoadInputsAndTargets(ModeMixin):
    """Read a minibatch, a list of `(utterance id, entry)`, as ESPnet1's class of this name does.

    Args:
        mode: "asr", "tts", "mt" or "vc". Selects the columns that a call returns.
        preprocess_conf: An ESPnet preprocessing config, as a path or a dict; or a callable
            `f(arrays, utterance_ids, **preprocess_args)` that returns arrays. It is applied to
            each input whose name starts with "input".
        load_input: Whether to read each entry's "input".
        load_output: Whether to read each entry's "output".
        sort_in_input_length: Whether to sort by source length, longest first.
        use_speaker_embedding: The second input is a speaker embedding (tts and vc).
        use_second_target: The second input is a second target (tts).
        preprocess_args: Keyword arguments for the preprocessing.
        keep_all_data_on_mem: Whether to cache each feature in memory after its first read.
        allow_commands: Whether a `feat` such as `sox a.flac -t wav - |` may be run.

    `_get_from_loader` and the `_create_batch_*` methods have ESPnet's names and signatures, because
    recipes override them.

    Example:
        >>> load = LoadInputsAndTargets("asr", {"process": [{"type": "delta"}]})
        >>> features, targets = load(make_batchset(load_manifest("data.json"), 4)[0])
    """

    def __init__(
        self,
        mode: str = "asr",
        preprocess_conf: Callable[..., Any] | dict[str, Any] | str | PathLike[str] | None = None,
        load_input: bool = True,
        load_output: bool = True,
        sort_in_input_length: bool = True,
        use_speaker_embedding: bool = False,
        use_second_target: bool = False,
        preprocess_args: Mapping[str, Any] | None = None,
        keep_all_data_on_mem: bool = False,
        *,
        allow_commands: bool = False,
    ) -> None:
        if mode not in MODES:
            raise ValueError(f"mode must be one of {', '.join(MODES)}, not {mode!r}")
        if use_second_target and use_speaker_embedding and mode == "tts":
            raise ValueError("choose one of use_second_target and use_speaker_embedding")
        if (use_second_target or use_speaker_embedding) and mode not in ("tts", "vc"):
            logger.warning("use_second_target and use_speaker_embedding apply to tts and vc only")
        self.mode = mode
        if preprocess_conf is not None and not callable(preprocess_conf):
            preprocess_conf = Transformation(preprocess_conf)
        self.preprocessing = preprocess_conf
        self.load_input = load_input
        self.load_output = load_output
        self.sort_in_input_length = sort_in_input_length
        self.use_speaker_embedding = use_speaker_embedding
        self.use_second_target = use_second_target
        self.preprocess_args = dict(preprocess_args or {})
        self.keep_all_data_on_mem = keep_all_data_on_mem
        self.allow_commands = allow_commands
        self._file_cache = FileCache()
        self._read_ahead = ReadAhead()
        # Cached features. Subclasses written for ESPnet also store their open files here.
        self._loaders: dict[Any, Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_loaders": {}}

    @register_builtin
    def __call__(self, batch: Batch, return_uttid: bool = False) -> Any:
        """Return a tuple with a list of arrays for each input and output that `mode` uses.

        With `return_uttid`, return `(columns, ids)`, with the ids of `batch` in the columns' order.
        """
        columns, uttids = self._load_batch(batch, will_be_padded=False)
        return (columns, uttids) if return_uttid else columns

    def read_for_padding(self, batch: Batch) -> Any:
        """Return `self(batch)`, for a converter that pads the result and keeps no reference to it.

        Features are read directly into the padded array, where SpecAugment modifies them in place.
        """
        if is_overridden(self, "__call__"):
            return self(batch)
        return self._load_batch(batch, will_be_padded=True)[0]

    @contextlib.contextmanager
    def open_reader(self, batch: Batch) -> Iterator[BatchReader]:
        """Prefetch `batch`, and make `_get_from_loader` share one reader within the block."""
        record_loaded_batch(batch)
        reader = BatchReader(self._file_cache, self.allow_commands)
        features = PrefetchedFeatures(batch, self._get_sides(), self._loaders, reader)
        token = _active_reader.set((self, features.read))
        try:
            with self._read_ahead.prefetch_around(batch, self._get_prefetch_sides(), reader):
                yield reader
        finally:
            _active_reader.reset(token)

    def create_padding_job(self, pad: Callable[..., Any], *pad_args: Any) -> PrefetchJob | None:
        """Return the job `pad(*pad_args, read_for_padding(batch))`, unless it runs user code."""
        steps, is_complete = _get_builtin_prefix(self.preprocessing)
        if not is_complete or is_overridden(self, "__call__") or not self._can_prefetch_columns():
            return None
        return self._create_job(steps, _load_and_pad, pad, pad_args)

    def _has_builtin_hooks(self) -> bool:
        hooks = "_get_from_loader", f"_create_batch_{self.mode}"
        return not any(is_overridden(self, name) for name in hooks)

    def _can_prefetch_columns(self) -> bool:
        # The cache of `keep_all_data_on_mem` stays in this process, so only its misses are fetched.
        return not self.keep_all_data_on_mem and self._has_builtin_hooks()

    def _create_job(
        self, steps: list[PreprocessStep], function: Callable[..., Any], *args: Any
    ) -> PrefetchJob:
        """Return the job `function(load, *args, batch)`, for a copy of `self` with only `steps`."""
        attributes = {name: getattr(self, name) for name in _SETTINGS}
        # Of `preprocess_args`, the built-in steps read only "train".
        keywords = {k: bool(v) for k, v in self.preprocess_args.items() if k == "train"}
        settings = [attributes, keywords, args, *map(vars, steps)]

        def create_function() -> Callable[[Any], Any]:
            # The class that defines the built-in hook, and so not a fork's subclass.
            name = f"_create_batch_{self.mode}"
            hook, classes = getattr(self, name).__func__, type(self).__mro__
            subclasses = [c for c in classes if issubclass(c, LoadInputsAndTargets)]
            load = object.__new__([c for c in subclasses if getattr(c, name) is hook][-1])
            LoadInputsAndTargets.__init__(load, preprocess_args=keywords)
            vars(load).update(attributes)
            if self.preprocessing is not None:
                load.preprocessing = Transformation()
                load.preprocessing.functions = dict(enumerate(steps))
            return functools.partial(function, load, *args)

        return PrefetchJob((function, steps, freeze_settings(settings)), create_function)

    def _load_batch(self, batch: Batch, will_be_padded: bool) -> tuple[tuple[Any, ...], list[str]]:
        if not len(batch):
            raise ValueError("batch must contain at least one utterance")
        prefetched = None
        look_up = prefetch_lookup.get()
        # Receiving mt's token arrays would take as long as parsing them.
        if look_up and self.mode != "mt" and self._can_prefetch_columns():
            steps, is_complete = _get_builtin_prefix(self.preprocessing)
            prefetched = look_up(self._create_job(steps, _load_builtin_prefix, is_complete), batch)
        columns, uttids, first_step = prefetched or (*self._read_columns(batch, will_be_padded), 0)
        self._preprocess_columns(columns, uttids, will_be_padded, first_step)
        return tuple(columns.values()), uttids

    def _read_columns(self, batch: Batch, will_be_padded: bool) -> tuple[Columns, list[str]]:
        with self.open_reader(batch) as reader:
            read = self._get_from_loader
            if not self._has_builtin_hooks():
                return self._assemble_columns(batch, read, read)
            locate = self._get_cached if self.keep_all_data_on_mem else reader.locate
            fetch_output = locate if self.mode == "vc" else read  # vc's outputs are speech.
            columns, uttids = self._assemble_columns(batch, locate, fetch_output)
            self._read_lazy_columns(columns, uttids, will_be_padded)
            return columns, uttids

    def _preprocess_columns(
        self, columns: Columns, uttids: list[str], will_be_padded: bool, first_step: int = 0
    ) -> None:
        for name, arrays in columns.items():
            if self.preprocessing is None or not is_preprocessed(name):
                continue
            if self._has_builtin_hooks() and _is_builtin(self.preprocessing):
                columns[name] = self._preprocess_owned(arrays, uttids, will_be_padded, first_step)
            else:  # An override may still reference the arrays that it returned.
                columns[name] = self.preprocessing(arrays, uttids, **self.preprocess_args)

    def _preprocess_owned(
        self, arrays: list[Any], uttids: list[str], will_be_padded: bool, first_step: int
    ) -> Any:
        """Preprocess `arrays`, which may be overwritten. Return `PaddedRows` if possible."""
        steps, keywords = cast(Transformation, self.preprocessing), self.preprocess_args
        latest = arrays

        def allocate_outputs(shapes: list[Shape], dtype: np.dtype) -> list[np.ndarray]:
            nonlocal latest
            if not (will_be_padded and dtype == np.float32 and len({s[1:] for s in shapes}) == 1):
                return allocate_arrays(shapes, dtype)
            latest = PaddedRows(shapes, uttids)
            return list(latest)

        results = steps.apply(
            arrays, uttids, keywords, first_step, owned=True, allocate=allocate_outputs
        )
        return latest if all(map(operator.is_, results, latest)) else results

    def _assemble_columns(
        self, batch: Batch, fetch_input: FetchFunction, fetch_output: FetchFunction
    ) -> tuple[Columns, list[str]]:
        uttids = [uttid for uttid, _ in batch]
        inputs: Columns = {}
        outputs: Columns = {}
        if self.load_input:
            inputs = load_columns(batch, "input", fetch_input)
        elif self.mode == "tts" and self.use_speaker_embedding:
            inputs = load_columns(batch, "input", fetch_input, only_index=1)
        if self.load_output:
            outputs = load_columns(batch, "output", fetch_output)
            if self.mode == "mt":
                inputs.update([get_column(outputs, 1, "output, the source text", uttids)])
        extra = [_get_eos_id(*batch[0])] if self.mode == "tts" else []
        return getattr(self, f"_create_batch_{self.mode}")(inputs, outputs, uttids, *extra)

    def _read_lazy_columns(self, columns: Columns, uttids: list[str], will_be_padded: bool) -> None:
        for name, values in columns.items():
            if isinstance(values, list) and any(isinstance(value, LazyArray) for value in values):
                in_place = not is_preprocessed(name) or _is_in_place(self.preprocessing)
                columns[name] = read_column(values, uttids, padded=will_be_padded and in_place)

    def _get_prefetch_sides(self) -> list[str]:
        # An override may read the features from other files.
        if self.keep_all_data_on_mem or is_overridden(self, "_get_from_loader"):
            return []
        return self._get_sides()

    def _get_sides(self) -> list[str]:
        return ["input"] * bool(self.load_input) + ["output"] * bool(self.load_output)

    @register_builtin
    def _get_from_loader(self, filepath: str, filetype: str) -> Any:
        """Return the array that `filepath`, a manifest's `feat`, refers to."""
        if self.keep_all_data_on_mem:
            return self._get_cached(filepath, filetype).read()
        return self._read_feature(filepath, filetype)

    def _get_cached(self, feat: str, filetype: str) -> LazyArray:
        cached = self._loaders.get((feat, filetype))
        if cached is None:
            values = self._read_feature(feat, filetype)
            cached = self._loaders[feat, filetype] = to_lazy_array(values)
        return cached

    def _read_feature(self, feat: str, filetype: str) -> Any:
        active = _active_reader.get()
        if active and active[0] is self:
            return active[1](feat, filetype)
        return BatchReader(self._file_cache, self.allow_commands).read(feat, filetype)


def _get_builtin_prefix(preprocessing: object) -> tuple[list[PreprocessStep], bool]:
    """Return the leading steps of `preprocessing` that are built in, and whether those are all."""
    if not _is_builtin(preprocessing):
        return [], preprocessing is None
    steps: list[Any] = list(preprocessing.functions.values())
    prefix = [*takewhile(lambda s: type(s).__module__.startswith("chainer_compat."), steps)]
    return prefix, len(prefix) == len(steps)


def _load_and_pad(
    load: LoadInputsAndTargets, pad: Callable[..., Any], pad_args: tuple[Any, ...], batch: Batch
) -> Any:
    return pad(*pad_args, load.read_for_padding(batch))


def _load_builtin_prefix(
    load: LoadInputsAndTargets, is_complete: bool, batch: Batch
) -> tuple[Columns, list[str], int]:
    """Return the columns and ids of `batch`, and the number of steps that have been applied."""
    columns, uttids = load._read_columns(batch, will_be_padded=False)
    # Each column passes through all steps before the next column, which orders the random draws.
    if load.preprocessing is None or not (is_complete or sum(map(is_preprocessed, columns)) == 1):
        return columns, uttids, 0
    load._preprocess_columns(columns, uttids, will_be_padded=False)
    if not all(x.flags.forc for name in filter(is_preprocessed, columns) for x in columns[name]):
        raise ValueError("pickling changes a view's strides, and so the rounding of later steps")
    return columns, uttids, len(cast(Transformation, load.preprocessing).functions)


def _get_eos_id(uttid: str, entry: Mapping[str, Any]) -> int:
    try:
        return parse_shape(entry["output"][0]["shape"])[1] - 1
    except (LookupError, TypeError, ValueError):
        raise EntryError(
            f"utterance {uttid}: tts needs the text's shape, [length, vocabulary size], "
            "to compute the end-of-sentence id"
        ) from None


def is_preprocessed(name: str) -> bool:
    """Return whether preprocessing applies to the input or output called `name`."""
    return name.startswith("input")


def _is_in_place(preprocessing: object) -> bool:
    """Return whether `preprocessing` usually returns its input arrays, as SpecAugment does."""
    if not _is_builtin(preprocessing):
        return preprocessing is None
    steps = preprocessing.functions.values()
    return all(isinstance(step, PreprocessStep) and step.is_augmentation for step in steps)


def _is_builtin(function: object) -> TypeGuard[Transformation]:
    return isinstance(function, Transformation) and not is_overridden(function, "__call__")
