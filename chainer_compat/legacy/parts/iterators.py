"""Patches for ESPnet1's subclasses of Chainer's iterators."""

import contextlib
from types import ModuleType
from typing import Any

import numpy as np

from chainer_compat.core.protocols import Deserializer
from chainer_compat.legacy.patching import Method, wrap_method
from chainer_compat.legacy.replacement.spec import Replacement, make_installer
from chainer_compat.training import ShufflingEnabler

_MODULE = "espnet.utils.training.iterators"


def _declare_toggleable_iterator(class_name: str) -> Replacement:
    def install(module: ModuleType, version: str) -> None:
        cls = getattr(module, class_name)
        cls.start_shuffle = _start_shuffle
        if hasattr(cls, "serialize"):  # Without Chainer, ESPnet 202511 has empty base classes.
            wrap_method(cls, "serialize", _serialize_shuffling)

    return Replacement(_MODULE, (class_name,), install, cost="--sortagrad may not start to shuffle")


def _start_shuffle(iterator: Any) -> None:
    """Shuffle the rest of this epoch, and all later epochs. ESPnet's method predates Chainer 7."""
    from chainer.iterators import ShuffleOrderSampler

    if iterator.order_sampler is not None:
        return
    iterator.order_sampler = ShuffleOrderSampler()
    order = np.arange(len(iterator.dataset))
    np.random.shuffle(order[iterator.current_position :])
    iterator._state = iterator._state._replace(order=order)
    if hasattr(iterator, "_prefetch_loop"):
        iterator.shuffle = True
        iterator._prefetch_loop.order_sampler = iterator.order_sampler
        iterator._reset_state(*iterator._state)


def _serialize_shuffling(serialize: Method, iterator: Any, serializer: Any) -> None:
    if isinstance(serializer, Deserializer):
        with contextlib.suppress(KeyError):
            if serializer("order", None) is not None:
                iterator.start_shuffle()  # Creates the array that the saved order is loaded into.
    serialize(iterator, serializer)


def _install_sentence_iterator(module: ModuleType, version: str) -> None:
    cls = module.ParallelSentenceIterator
    cls.saves_its_order = True
    wrap_method(cls, "serialize", _serialize_batch_order)


def _serialize_batch_order(serialize: Method, iterator: Any, serializer: Any) -> None:
    """Also save `iterator.batch_indices`, which the original shuffles in place and never saves."""
    serialize(iterator, serializer)
    batches = {int(batch[0]): batch for batch in iterator.batch_indices}
    if not isinstance(serializer, Deserializer):
        serializer("first_sentences", np.array(list(batches), np.int64))
        return
    try:
        saved_order = serializer("first_sentences", None)
    except KeyError:
        saved_order = None
    if saved_order is None:
        return
    if set(saved_order.tolist()) == batches.keys():
        iterator.batch_indices = [batches[first_index] for first_index in saved_order.tolist()]
    elif position := iterator.iteration % max(len(saved_order), 1):
        raise ValueError(
            f"the text or its batching has changed: the state was saved at batch {position} of "
            f"{len(saved_order)}, and there are now {len(batches)}; resume from the end of an epoch"
        )
    else:
        iterator.iteration = iterator.epoch * len(batches)


REPLACEMENTS = [
    Replacement(
        _MODULE,
        ("ShufflingEnabler",),
        make_installer(ShufflingEnabler=ShufflingEnabler),
        cost="a resume with --sortagrad may not be exact",
    ),
    _declare_toggleable_iterator("ToggleableShufflingSerialIterator"),
    _declare_toggleable_iterator("ToggleableShufflingMultiprocessIterator"),
    Replacement(
        "espnet.lm.lm_utils",
        ("ParallelSentenceIterator",),
        _install_sentence_iterator,
        cost="a language model's resume may not be exact",
    ),
]
