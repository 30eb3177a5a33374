"""Whether this process continues a run whose per-utterance CTC losses have torch's scale.

Releases with format versions 1 and 2 let ESPnet divide those losses by the batch size, also where
the recipe's warp-ctc did not. `legacy/patches/espnet_ctc.py` reads this flag.
"""

_keeps_builtin_ctc = False


def get_keeps_builtin_ctc() -> bool:
    return _keeps_builtin_ctc


def set_keeps_builtin_ctc(keeps_builtin_ctc: bool) -> None:
    global _keeps_builtin_ctc
    _keeps_builtin_ctc = keeps_builtin_ctc
