"""Making Chainer's iterators, torch's DataLoader and ESPnet's LM iterator record their batches."""

import contextlib
from collections import deque
from types import ModuleType
from typing import Any

from chainer_compat.core.last_batch import BatchKind, clear_last_batch, record_batch
from chainer_compat.legacy.patching import Method, wrap_method

_PENDING_INDICES = "_chainer_compat_pending_indices"


def patch_chainer_iterators(chainer: Any) -> None:
    for class_name in ("SerialIterator", "MultiprocessIterator", "MultithreadIterator"):
        for method_name in ("__next__", "next"):
            wrap_method(getattr(chainer.iterators, class_name), method_name, _record_chainer_batch)
    wrap_method(chainer.iterators.multiprocess_iterator._PrefetchLoop, "_task", _deliver_error)


def _deliver_error(prefetch: Method, loop: Any) -> bool:
    # Otherwise a worker's exception ends the prefetch thread, and training waits forever.
    try:
        return prefetch(loop)
    except Exception as error:
        loop._comm.put(error, loop.prefetch_state, loop._comm._reset_count)
        return True


def _record_chainer_batch(read: Method, iterator: Any) -> Any:
    clear_last_batch()
    before = iterator._state
    if isinstance(batch := read(iterator), Exception):
        raise batch
    dataset = iterator.dataset
    indices: list[int] = []
    # A batch that crosses the end of an epoch continues in the next epoch's order.
    for order, start in ((before.order, before.current_position), (iterator._state.order, 0)):
        order = range(len(dataset)) if order is None else order
        indices += list(order[start : start + len(batch) - len(indices)])
    record_batch(dataset, indices, BatchKind.NONEMPTY_ITEMS)
    return batch


def patch_torch_loader(torch: Any) -> None:
    iterator_class = torch.utils.data.dataloader._BaseDataLoaderIter
    wrap_method(iterator_class, "_reset", _reset_pending_indices)
    wrap_method(iterator_class, "_next_index", _enqueue_indices)
    wrap_method(iterator_class, "__next__", _record_torch_batch)


def _reset_pending_indices(reset: Method, iterator: Any, *args: Any, **kwargs: Any) -> None:
    vars(iterator).pop(_PENDING_INDICES, None)
    reset(iterator, *args, **kwargs)


def _enqueue_indices(sample: Method, iterator: Any) -> Any:
    indices = sample(iterator)
    vars(iterator).setdefault(_PENDING_INDICES, deque()).append(indices)
    return indices


def _record_torch_batch(read: Method, iterator: Any) -> Any:
    clear_last_batch()
    try:
        batch = read(iterator)
    finally:  # A batch that fails to load is consumed too.
        pending = vars(iterator).get(_PENDING_INDICES)
        indices = pending.popleft() if pending else None
    is_ordered = getattr(iterator, "_in_order", True)
    record_batch(iterator._dataset, indices if is_ordered else None, BatchKind.NONEMPTY_ITEMS)
    return batch


def patch_sentence_iterator(module: ModuleType) -> None:
    """Patch `ParallelSentenceIterator` in `module`, `espnet.lm.lm_utils`, even if edited."""
    if hasattr(iterator_class := getattr(module, "ParallelSentenceIterator", None), "__next__"):
        wrap_method(iterator_class, "__next__", record_sentence_batch)  # type: ignore[arg-type]


def record_sentence_batch(read: Method, iterator: Any) -> Any:
    """Return `read(iterator)`, the next batch of a `ParallelSentenceIterator`, and record it."""
    clear_last_batch()
    indices = None
    with contextlib.suppress(ArithmeticError, AttributeError, TypeError):  # An edited iterator.
        indices = iterator.batch_indices[iterator.iteration % len(iterator.batch_indices)]
    batch = read(iterator)
    record_batch(getattr(iterator, "dataset", None), indices, BatchKind.SENTENCES)
    return batch
