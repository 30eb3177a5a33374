"""The patches for ESPnet's subclasses of Chainer's iterators."""

import random

import numpy as np
import pytest

from tests.training.recipe import chainer

pytestmark = pytest.mark.usefixtures("enabled")


def transfer_state(source, target):
    chainer.serializers.NpzDeserializer(chainer.serializers.npz.serialize(source)).load(target)


def take_items(iterator, batch_count):
    return [item for _ in range(batch_count) for item in iterator.next()]


@pytest.fixture(params=["Serial", "Multiprocess"])
def make_iterator(request):
    from espnet.utils.training import iterators

    cls = getattr(iterators, f"ToggleableShuffling{request.param}Iterator")
    options = {"n_processes": 1} if request.param == "Multiprocess" else {}
    np.random.seed(0)
    return lambda: cls(range(20), 2, shuffle=False, **options)


def test_start_shuffle_applies_immediately_and_drops_no_item(make_iterator):
    with make_iterator() as iterator:
        start = take_items(iterator, 2)
        iterator.start_shuffle()
        first, second = start + take_items(iterator, 8), take_items(iterator, 10)
    assert sorted(first) == sorted(second) == [*range(20)]
    assert first != sorted(first) != second != first


def test_serialize_restores_shuffled_order(make_iterator):
    with make_iterator() as iterator, make_iterator() as resumed:
        iterator.start_shuffle()
        take_items(iterator, 3)
        transfer_state(iterator, resumed)
        assert take_items(resumed, 7) == take_items(iterator, 7)


def make_sentence_iterator(sentence_count, batches_taken=0):
    from espnet.lm.lm_utils import ParallelSentenceIterator

    iterator = ParallelSentenceIterator([np.full(i + 1, i) for i in range(sentence_count)], 2)
    take_items(iterator, batches_taken)
    return iterator


def test_sentence_iterator_restores_batch_order():
    random.seed(0)
    iterator, resumed = make_sentence_iterator(20, 3), make_sentence_iterator(20)
    transfer_state(iterator, resumed)
    assert [len(x) for x, _ in take_items(resumed, 12)] == [
        len(x) for x, _ in take_items(iterator, 12)
    ]


def test_sentence_iterator_accepts_changed_text_only_between_epochs():
    longer = make_sentence_iterator(30)
    transfer_state(make_sentence_iterator(20, 10), longer)
    assert longer.epoch_detail == 1
    with pytest.raises(ValueError, match="batch 3 of 10, and there are now 15"):
        transfer_state(make_sentence_iterator(20, 3), longer)
