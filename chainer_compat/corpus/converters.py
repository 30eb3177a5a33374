"""Converters from a minibatch of arrays to the padded tensors of each ESPnet trainer.

The padding uses only NumPy, so that the prefetch process can run it without importing torch.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from chainer_compat.core.batch_memory import ALIGNMENT
from chainer_compat.core.prefetch import PrefetchJob
from chainer_compat.corpus.columns import Batch
from chainer_compat.corpus.minibatch import LoadInputsAndTargets
from chainer_compat.corpus.overrides import is_overridden, register_builtin
from chainer_compat.corpus.padding import get_lengths, pad_features, pad_tokens

if TYPE_CHECKING:
    import torch

type Device = torch.device | str | int
Arrays = Sequence[np.ndarray]


class Converter(ABC):
    """Base class of the converters. Each subclass reproduces one ESPnet `CustomConverter`."""

    ignore_id = -1
    """The padding value of targets."""
    expected_columns: ClassVar[str]
    """Describes the columns of a minibatch, for error messages."""
    column_count: ClassVar[int]

    @register_builtin
    def __call__(self, batch: Sequence[Any], device: Device = "cpu") -> Any:
        """Pad `batch`, a list of one `LoadInputsAndTargets` result, into tensors on `device`."""
        if len(batch) != 1:
            raise ValueError(f"batch must be a list of one minibatch, got length {len(batch)}")
        return self._to_tensors(self._pad_minibatch(batch[0]), device)

    def _pad_minibatch(self, minibatch: Sequence[Any]) -> Any:
        """Return the result of `__call__` for `minibatch`, with arrays instead of tensors."""
        # Up to ESPnet 0.8, several targets come as one `zip`.
        columns = [list(column) if isinstance(column, zip) else column for column in minibatch]
        if not self._accepts_column_count(len(columns)):
            raise ValueError(
                f"{type(self).__name__} takes {self.expected_columns}, got {len(columns)} columns"
            )
        sizes = [len(column) for column in columns if column is not None]
        if len(set(sizes)) != 1 or not sizes[0]:
            raise ValueError(f"minibatch columns must have equal, nonzero lengths, got {sizes}")
        return self._pad(columns)

    def _to_tensors(self, value: Any, device: Device = "cpu") -> Any:
        if isinstance(value, np.ndarray):
            tensor = _import_torch().from_numpy(value)
            if value.dtype != np.float32:
                return tensor.to(device)
            if tensor.data_ptr() % ALIGNMENT:  # A small array that has been unpickled.
                tensor = tensor.clone()
            return tensor.to(device, getattr(self, "dtype", None))
        if isinstance(value, dict):
            return {name: self._to_tensors(item, device) for name, item in value.items()}
        return value and type(value)([self._to_tensors(item, device) for item in value])

    @register_builtin
    def load_and_convert(self, load: Callable[[Batch], Any], data: Batch) -> Any:
        """Return `self([load(data)])`, reading directly into the padded batch if possible.

        `data` is a list of `(utterance id, entry)`. `load` reads it, and can read into the padded
        batch only if it is a `LoadInputsAndTargets`.
        """
        if isinstance(load, LoadInputsAndTargets) and not is_overridden(self, "__call__"):
            return self([load.read_for_padding(data)])
        return self([load(data)])

    def create_prefetch_job(self, load: Callable[[Batch], Any]) -> PrefetchJob | None:
        """Return `load_and_convert(load, ...)` as a job, or None if that would run user code."""
        is_builtin = type(self).__module__ == __name__ and not (
            is_overridden(self, "__call__") or is_overridden(self, "load_and_convert")
        )
        if not (is_builtin and isinstance(load, LoadInputsAndTargets)):
            return None
        options = {name: value for name, value in vars(self).items() if name != "dtype"}
        job = load.create_padding_job(_pad_with_options, type(self), options)
        return job and job._replace(to_batch=self._to_tensors)

    def _accepts_column_count(self, count: int) -> bool:
        return count == self.column_count

    @abstractmethod
    def _pad(self, columns: list[Any]) -> Any: ...

    def _pad_targets(self, texts: Sequence[Any]) -> np.ndarray:
        # If an utterance has a tuple of targets, ESPnet trains on the first.
        texts = [text[0] if isinstance(text, tuple) else text for text in texts]
        return pad_tokens(texts, self.ignore_id)


class PadConverter(Converter):
    """Pad an ASR minibatch into features, their lengths and targets.

    Complex features are returned as `{"real": ..., "imag": ...}`.

    Args:
        subsampling_factor: Keep every n-th frame.
        dtype: The dtype of the features, by default float32. As in ESPnet, values are converted to
            float32 first.

    Example:
        >>> features = [np.ones((9, 80)), np.ones((7, 80))]
        >>> xs, lengths, ys = PadConverter()([(features, [np.array([3, 4]), np.array([5])])])
        >>> xs.shape, lengths.tolist(), ys.tolist()
        (torch.Size([2, 9, 80]), [9, 7], [[3, 4], [5, -1]])
    """

    expected_columns = "one input and one output"
    column_count = 2

    def __init__(self, subsampling_factor: int = 1, dtype: "torch.dtype | None" = None) -> None:
        self.subsampling_factor = _validate_subsampling_factor(subsampling_factor)
        self.dtype = dtype or _import_torch().float32

    def _pad(self, columns: list[Any]) -> Any:
        return *self._pad_sources(columns[0]), self._pad_targets(columns[1])

    def _pad_sources(self, features: Arrays) -> tuple[Any, np.ndarray]:
        return _pad_features(features, self.subsampling_factor)


class STConverter(PadConverter):
    """Pad a speech translation minibatch into features, lengths, translations and transcripts.

    The transcripts are None unless `use_source_text`. The other arguments are `PadConverter`'s.

    Example:
        >>> minibatch = [np.ones((9, 80))], [np.array([3, 4])], [np.array([7])]
        >>> xs, lengths, ys, transcripts = STConverter(use_source_text=True)([minibatch])
        >>> ys.tolist(), transcripts.tolist()
        ([[3, 4]], [[7]])
    """

    expected_columns = "one input and two outputs"
    column_count = 3

    def __init__(
        self,
        subsampling_factor: int = 1,
        dtype: "torch.dtype | None" = None,
        use_source_text: bool = False,
    ) -> None:
        super().__init__(subsampling_factor, dtype)
        self.use_source_text = use_source_text

    def _pad(self, columns: list[Any]) -> Any:
        transcripts = self._pad_targets(columns[2]) if self.use_source_text else None
        return *super()._pad(columns), transcripts


class MultiSpeakerConverter(PadConverter):
    """Pad a minibatch of mixtures into features, lengths and (batch, speakers, tokens) targets.

    Each utterance has `num_spkrs` speakers and outputs. The other arguments are `PadConverter`'s.

    Example:
        >>> minibatch = [np.ones((9, 80))], [np.array([3, 4])], [np.array([7])]
        >>> xs, lengths, ys = MultiSpeakerConverter(num_spkrs=2)([minibatch])
        >>> ys.tolist()
        [[[3, 4], [7, -1]]]
    """

    expected_columns = "one input, and an output for each speaker"

    def __init__(
        self, subsampling_factor: int = 1, dtype: "torch.dtype | None" = None, num_spkrs: int = 2
    ) -> None:
        super().__init__(subsampling_factor, dtype)
        self.num_spkrs = num_spkrs

    def _accepts_column_count(self, count: int) -> bool:
        return count > self.num_spkrs

    def _pad(self, columns: list[Any]) -> Any:
        texts = [text for column in columns[-self.num_spkrs :] for text in column]
        targets = self._pad_targets(texts)
        targets = targets.reshape(self.num_spkrs, len(columns[0]), *targets.shape[1:])
        return *self._pad_sources(columns[0]), targets.swapaxes(0, 1)


class MultiEncoderConverter(Converter):
    """Pad a minibatch of several inputs into a list of features, a list of lengths, and targets.

    The arguments are `PadConverter`'s, with one of `subsampling_factors` for each encoder.

    Example:
        >>> minibatch = [np.ones((9, 80))], [np.ones((8, 40))], [np.array([3, 4])]
        >>> xs, lengths, ys = MultiEncoderConverter([1, 2])([minibatch])
        >>> [tuple(x.shape) for x in xs]
        [(1, 9, 80), (1, 4, 40)]
    """

    expected_columns = "an input for each encoder, and an output"

    def __init__(
        self, subsampling_factors: Sequence[int] = (1, 1), dtype: "torch.dtype | None" = None
    ) -> None:
        self.subsampling_factors = list(map(_validate_subsampling_factor, subsampling_factors))
        self.dtype = dtype or _import_torch().float32

    def _accepts_column_count(self, count: int) -> bool:
        return count > len(self.subsampling_factors)

    def _pad(self, columns: list[Any]) -> Any:
        inputs = zip(columns, self.subsampling_factors, strict=False)
        padded = [_pad_features(xs, step) for xs, step in inputs]
        features, lengths = [xs for xs, _ in padded], [n for _, n in padded]
        return features, lengths, self._pad_targets(columns[-1])


class MTConverter(Converter):
    """Pad a text translation minibatch into sources, their lengths and targets.

    Example:
        >>> sources, targets = [np.array([3, 4]), np.array([5])], [np.array([6]), np.array([7, 8])]
        >>> [tensor.tolist() for tensor in MTConverter()([(sources, targets)])]
        [[[3, 4], [5, 0]], [2, 1], [[6, -1], [7, 8]]]
    """

    expected_columns = "a source and a target"
    column_count = 2
    pad = 0
    """The padding value of sources."""

    def _pad(self, columns: list[Any]) -> Any:
        sources, lengths = _pad_tokens(columns[0], self.pad)
        return sources, lengths, self._pad_targets(columns[1])


class VCConverter(Converter):
    """Pad a voice conversion minibatch into a dict of the model's keyword arguments.

    The keys are `xs`, `ilens`, `ys`, `labels` (1 from each target's last frame on), `olens` and,
    if loaded, `spembs` and `extras`.

    Example:
        >>> padded = VCConverter()([([np.ones((9, 80))], [np.ones((3, 80))], None, None)])
        >>> padded["ilens"].tolist(), padded["labels"].tolist()
        ([9], [[0.0, 0.0, 1.0]])
    """

    expected_columns = "a source, a target, speaker embeddings and second targets"
    column_count = 4

    def _pad(self, columns: list[Any]) -> Any:
        sources, targets, speakers, extras = columns
        xs, ilens = self._pad_sources(sources)
        ys, olens = _pad_features(targets)
        frame_count = ys.shape[1]
        labels = np.arange(frame_count) >= (get_lengths(targets)[:, None] - 1) % max(frame_count, 1)
        stop_labels = labels.astype(np.float32)
        padded = {"xs": xs, "ilens": ilens, "ys": ys, "labels": stop_labels, "olens": olens}
        if speakers is not None:
            if len(sizes := set(map(len, speakers))) > 1:
                raise ValueError(f"the speaker embeddings differ in size: {sorted(sizes)}")
            padded["spembs"] = pad_features(speakers)
        if extras is not None:
            padded["extras"] = pad_features(extras)
        return padded

    def _pad_sources(self, sources: Arrays) -> tuple[Any, np.ndarray]:
        return _pad_features(sources)


class TTSConverter(VCConverter):
    """Pad a TTS minibatch as `VCConverter` does, with token ids for `xs`.

    Example:
        >>> padded = TTSConverter()([([np.array([3, 4])], [np.ones((9, 80))], None, None)])
        >>> padded["xs"].tolist(), padded["olens"].tolist()
        ([[3, 4]], [9])
    """

    def _pad_sources(self, sources: Arrays) -> tuple[Any, np.ndarray]:
        return _pad_tokens(sources, 0)


def _validate_subsampling_factor(subsampling_factor: int) -> int:
    if subsampling_factor < 1:
        raise ValueError(f"subsampling_factor must be 1 or more, got {subsampling_factor}")
    return subsampling_factor


def _pad_features(features: Arrays, step: int = 1) -> tuple[Any, np.ndarray]:
    """Return the padded `features`, subsampled by `step`, and their lengths."""
    if step > 1:
        features = [x[::step] for x in features]
    if any(dtype.kind == "c" for dtype in {x.dtype for x in features}):
        real, imag = [x.real for x in features], [x.imag for x in features]
        return {"real": pad_features(real), "imag": pad_features(imag)}, get_lengths(features)
    return pad_features(features), get_lengths(features)


def _pad_tokens(texts: Arrays, pad_value: int) -> tuple[Any, np.ndarray]:
    return pad_tokens(texts, pad_value), get_lengths(texts)


def _pad_with_options(cls: type[Converter], options: dict[str, Any], minibatch: Any) -> Any:
    """Pad `minibatch` as a converter of class `cls` with the attributes `options` would."""
    converter = object.__new__(cls)
    vars(converter).update(options)
    return converter._pad_minibatch(minibatch)


@functools.cache
def _import_torch() -> Any:
    import torch

    return torch
