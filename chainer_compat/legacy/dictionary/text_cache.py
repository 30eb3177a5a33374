"""Rejecting a language model's --dump-hdf5-path cache that was made from other text or ids."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any

from chainer_compat.legacy.patching import replace_names

_SAMPLED_SENTENCES = 10_000


def check_cache_on_load(lm_utils: ModuleType) -> None:
    """ESPnet uses an existing cache without opening the text or looking at the dictionary."""
    if load := getattr(lm_utils, "load_dataset", None):
        checked = functools.partial(load_and_check, load)
        replace_names(lm_utils, load_dataset=functools.wraps(load)(checked))


def load_and_check(load: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call `load(text_path, token_ids, directory)`, and check any cache that it has read."""
    if len(args) != 3 or not isinstance(args[2], str) or not os.path.isfile(args[0]):
        return load(*args, **kwargs)
    text_path, token_ids, directory = args
    cache_path = os.path.join(directory, f"{os.path.basename(text_path)}.h5")
    is_cached = os.path.exists(cache_path)
    loaded = load(*args, **kwargs)
    if is_cached:
        # A sample detects another dictionary. Only a text that was rewritten is read in full.
        is_rewritten = os.path.getmtime(text_path) > os.path.getmtime(cache_path)
        stride = 1 if is_rewritten else len(loaded[0]) // _SAMPLED_SENTENCES + 1
        if not _matches_text(loaded[0], text_path, token_ids, stride):
            raise ValueError(
                f"{cache_path} was made from another text or dictionary than {text_path} and "
                "--dict; restore those, or delete the cache to train with the current ones"
            )
    return loaded


def _matches_text(
    sentences: Sequence[Any], text_path: str, token_ids: Mapping[str, int], stride: int
) -> bool:
    """Return whether the text has as many lines as `sentences`, and every `stride`th is equal."""
    unknown_id, line_count = token_ids["<unk>"], 0
    with open(text_path, encoding="utf-8") as lines:
        for line_count, line in enumerate(lines, 1):
            if line_count > len(sentences):
                return False
            if line_count % stride == 0:
                expected = [token_ids.get(token, unknown_id) for token in line.split()]
                if sentences[line_count - 1].tolist() != expected:
                    return False
    return line_count == len(sentences)
