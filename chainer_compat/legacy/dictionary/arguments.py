"""Normalizing and checking dictionaries when one of ESPnet's programs has parsed its arguments.

Every script that imports ESPnet loads this file, so the checks are imported only when needed.
"""

import argparse
import os
from collections.abc import Callable
from types import ModuleType
from typing import Any

from chainer_compat.legacy.patching import wrap_method

# The decoders' flags for their data.json. TTS and VC use the last.
_DECODING_DATA = ("recog_json", "trans_json", "data_json", "json")


def watch_arguments(espnet: ModuleType) -> None:
    """Check dictionaries before a trainer writes a file or a decoder loads a model."""
    wrap_method(argparse.ArgumentParser, "parse_known_args", _parse_and_check)


def _parse_and_check(parse: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    arguments, unparsed = parse(*args, **kwargs)
    paths = {name: value for name, value in vars(arguments).items() if isinstance(value, str)}
    data_path = next((paths[name] for name in _DECODING_DATA if name in paths), None)
    if "outdir" in paths and hasattr(arguments, "resume"):
        from chainer_compat.legacy.dictionary.token_checks import check_training

        check_training(arguments)
    # asr_enhance.py, which has --enh-wspecifier, uses no tokens.
    elif data_path and "model" in paths and not hasattr(arguments, "enh_wspecifier"):
        from chainer_compat.legacy.dictionary.token_checks import check_decoding

        check_decoding(arguments, data_path)
    elif data_path:  # json2trn.py and the other scoring tools.
        from chainer_compat.legacy.dictionary.parser import normalize_dictionary

        for name in ("dict", "dict_src"):
            if os.path.isfile(paths.get(name, "")):
                normalize_dictionary(paths[name])
    return arguments, unparsed
