"""The data path of the language model trainers, on a flat token array.

Only an unedited `train` gets that array. ESPnet's functions and its iterator stay in their modules
and return lists, as any other caller expects.
"""

import functools
import logging
import os
import random
import sys
from collections.abc import Mapping
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from chainer_compat.corpus.sentences import SentenceBatch, Sentences
from chainer_compat.legacy.dictionary.text_cache import load_and_check
from chainer_compat.legacy.patches.batch_tracking import record_sentence_batch
from chainer_compat.legacy.patching import Method, wrap_method
from chainer_compat.legacy.replacement.install import list_kept_decisions
from chainer_compat.legacy.replacement.monkeypatch_detection import find_patched_definitions
from chainer_compat.legacy.replacement.spec import Replacement

logger = logging.getLogger(__name__)

_UTILITIES = "espnet.lm.lm_utils"
_READERS = ("load_dataset", "read_tokens", "count_tokens")
_ITERATOR = "ParallelSentenceIterator"
_CONSUMERS = ("BPTTUpdater", "LMEvaluator", "concat_examples")
# These never receive the sentences or the iterator.
_EDITABLE_GLOBALS = ("ClassifierWithState", "RNNLM", "Reporter", "compute_perplexity")
_COST = "a language model's text takes more time and memory"


def _read_tokens(path: str, token_ids: Mapping[str, int]) -> Sentences:
    from chainer_compat.corpus.tokenizer import read_sentences

    return read_sentences(path, token_ids)


def _count_tokens(sentences: Sentences, unknown_id: int) -> tuple[int, int]:
    return sentences.token_count, sentences.count_id(unknown_id)


def _load_dataset(path: str, token_ids: Mapping[str, int], directory: str | None) -> Any:
    from chainer_compat.corpus.sentence_cache import read_cache, write_cache

    cache_path = f"{directory}/{os.path.basename(path)}.h5"
    if directory is not None:
        os.makedirs(directory, exist_ok=True)
        if os.path.exists(cache_path):
            logger.info("reading the sentences from the cache %s", cache_path)
            return read_cache(cache_path)
    logger.info("reading the sentences from the text %s", path)
    sentences = _read_tokens(path, token_ids)
    contents = (sentences, *_count_tokens(sentences, token_ids["<unk>"]))
    if directory is not None:
        logger.info("writing the cache %s", cache_path)
        write_cache(cache_path, contents)
    return contents


class _FlatIterator:
    """Overrides the two methods of ESPnet's iterator that loop over sentences."""

    def __init__(
        self: Any,
        dataset: Sentences,
        batch_size: int,
        max_length: int = 0,
        shuffle: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__([], batch_size, **kwargs)  # type: ignore[call-arg]
        self.dataset = dataset
        if batch_size > 1:
            self.batch_indices = dataset.make_batches(batch_size, max_length)
            if shuffle:
                random.shuffle(self.batch_indices)
        else:  # ESPnet neither sorts nor shuffles single sentences.
            self.batch_indices = list(np.arange(len(dataset))[:, None])

    def __next__(self) -> SentenceBatch:
        return record_sentence_batch(_FlatIterator._read_batch, self)

    def _read_batch(self: Any) -> SentenceBatch:
        if not self.repeat and self.iteration >= len(self.batch_indices):
            raise StopIteration
        indices = self.batch_indices[self.iteration % len(self.batch_indices)]
        self._previous_epoch_detail = self.epoch_detail
        self.iteration += 1
        completed_epochs = self.iteration // len(self.batch_indices)
        self.is_new_epoch = completed_epochs > self.epoch
        self.epoch = max(self.epoch, completed_epochs)
        return SentenceBatch(self.dataset, indices, self.sos, self.eos)


def _concat_examples(original: Method, batch: Any, device: Any = None, padding: Any = None) -> Any:
    if isinstance(batch, SentenceBatch) and isinstance(padding, tuple):
        from chainer.dataset import to_device

        return tuple(to_device(device, matrix) for matrix in batch.pad_pairs(*padding))
    return original(batch, device, padding)


@functools.cache
def create_iterator_class(base: type) -> type:
    """Return a subclass of ESPnet's iterator `base` whose batches Chainer pads in one step."""
    from chainer.dataset.convert import concat_examples

    concat_examples.base_callable = functools.partial(
        _concat_examples, concat_examples.base_callable
    )
    return type(base.__name__, (_FlatIterator, base), {})


def _is_data_path_upstream(trainer: ModuleType) -> bool:
    """Return whether all the code that would receive the sentences is ESPnet's, at this moment."""
    utilities, convert = sys.modules[_UTILITIES], trainer.convert
    imported = vars(trainer).keys() & {*_READERS, _ITERATOR}
    return (
        all(decision.replacement.module != _UTILITIES for decision in list_kept_decisions())
        and all(getattr(trainer, name) is getattr(utilities, name) for name in imported)
        and "open" not in vars(utilities)
        and not find_patched_definitions(utilities, (*_READERS, _ITERATOR))
        and not find_patched_definitions(trainer, vars(trainer).keys() & _CONSUMERS)
        and type(convert.concat_examples).__module__ == convert.__name__
    )


def _train_on_flat_tokens(trainer: ModuleType, train: FunctionType, *args: Any, **kw: Any) -> Any:
    if not (train.__globals__ is vars(trainer) and _is_data_path_upstream(trainer)):
        return train(*args, **kw)
    overrides = {
        "load_dataset": functools.partial(load_and_check, _load_dataset),
        "read_tokens": _read_tokens,
        "count_tokens": _count_tokens,
        _ITERATOR: create_iterator_class(getattr(trainer, _ITERATOR)),
    }
    return FunctionType(train.__code__, vars(trainer) | overrides)(*args, **kw)


def _install_trainer(module: ModuleType, version: str) -> None:
    wrap_method(module, "train", functools.partial(_train_on_flat_tokens, module))


REPLACEMENTS = [
    # Nothing is installed in this module. `_is_data_path_upstream` reads the decision.
    Replacement(_UTILITIES, _READERS, lambda module, version: None, _COST),
    *(
        Replacement(
            f"espnet.lm.{backend}_backend.lm",
            ("train",),
            _install_trainer,
            _COST,
            editable_globals=_EDITABLE_GLOBALS,
        )
        for backend in ("pytorch", "chainer")
    ),
]
