"""Calls that smaller libraries accepted in 2019 and now reject."""

import sys
from collections.abc import Set
from numbers import Real
from typing import Any

from chainer_compat.legacy.patching import Method, wrap_method


def patch_h5py(h5py: Any) -> None:
    h5py.Dataset.value = property(lambda dataset: dataset[()])


def patch_matplotlib(axis: Any) -> None:
    wrap_method(axis.Axis, "set_ticklabels", _match_labels_to_ticks)


def _match_labels_to_ticks(set_labels: Method, axis: Any, labels: Any, **options: Any) -> Any:
    # Old matplotlib dropped extra labels, and left extra ticks blank.
    locator = axis.get_minor_locator() if options.get("minor") else axis.get_major_locator()
    # `set_ticks(ticks, labels)` came later, and has always rejected a mismatch.
    is_new_call = sys._getframe(2).f_code.co_name == "set_ticks"
    if isinstance(locator, sys.modules["matplotlib.ticker"].FixedLocator) and not is_new_call:
        tick_count, labels = len(locator.locs), list(labels)
        labels = labels and (labels + [""] * tick_count)[:tick_count]
    return set_labels(axis, labels, **options)


def patch_multiprocessing(multiprocessing: Any) -> None:
    """Default to `fork` again. Python 3.14 changed that, and recipes pass lambdas to workers."""
    if sys.platform == "linux":
        # Unlike `set_start_method`, this leaves the program free to choose another.
        context = multiprocessing.context._default_context
        fork = multiprocessing.get_context("fork")
        if context._actual_context is context._default_context:  # Set even by `Lock()`.
            context._actual_context = fork
        context._default_context = fork


def patch_random(random: Any) -> None:
    wrap_method(random, "sample", _sample_from_set)
    for name in ("seed", "randint", "randrange"):
        wrap_method(random, name, _retry_with_integers)


def _retry_with_integers(function: Method, *args: Any, **kwargs: Any) -> Any:
    # Old Python accepted a float such as 5.0 as a bound, and a NumPy integer as a seed.
    try:
        return function(*args, **kwargs)
    except TypeError:
        if not all(isinstance(value, Real) and value % 1 == 0 for value in args):
            raise
    return function(*map(int, args), **kwargs)


def _sample_from_set(sample: Method, population: Any, *args: Any, **kwargs: Any) -> Any:
    # Old Python sampled a set, or a dict's keys or items, in iteration order.
    return sample(tuple(population) if isinstance(population, Set) else population, *args, **kwargs)


def patch_sentencepiece(sentencepiece: Any) -> None:
    trainer = sentencepiece.SentencePieceTrainer
    wrap_method(trainer, "Train", _drop_empty_flags)
    trainer.Train = trainer.train = staticmethod(trainer.Train)


def _drop_empty_flags(train: Method, arg: Any = None, *args: Any, **kwargs: Any) -> Any:
    # Old sentencepiece accepted several spaces between flags, as in a multiline string.
    flags = " ".join(filter(None, arg.split(" "))) if isinstance(arg, str) else arg
    return train(flags, *args, **kwargs)


def patch_yaml(yaml: Any) -> None:
    """Make `Loader` optional again. `FullLoader` calls no function that a file names."""
    for load in (yaml.load, yaml.load_all):
        load.__defaults__ = (yaml.FullLoader,)
