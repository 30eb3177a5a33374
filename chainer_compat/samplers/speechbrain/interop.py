"""SpeechBrain recognizes its datasets and loaders with `isinstance`, but is not a dependency.

If the program has imported SpeechBrain, an instance also gets SpeechBrain's class as its last base.
"""

import functools
import sys
from typing import Any


def find_speechbrain_attribute(module: str, name: str) -> Any:
    """Return `speechbrain.<module>.<name>`, or None if that module is not imported."""
    return getattr(sys.modules.get(f"speechbrain.{module}"), name, None)


def create_instance(cls: type, module: str, name: str) -> Any:
    """Return an uninitialized `cls` that also derives from SpeechBrain's class, if imported."""
    upstream = find_speechbrain_attribute(module, name)
    # A program may have replaced SpeechBrain's class with `cls`, or derived `cls` from both.
    if upstream is None or issubclass(cls, upstream) or issubclass(upstream, cls):
        return object.__new__(cls)
    return object.__new__(_combine_classes(cls, upstream))


@functools.cache
def _combine_classes(cls: Any, upstream: type) -> type:
    def reduce_ex(self: Any, _protocol: int) -> tuple[Any, ...]:
        # The combined class is not importable.
        return _create_uninitialized, (cls,), self.__getstate__()

    members = {"__module__": cls.__module__, "__doc__": cls.__doc__, "__reduce_ex__": reduce_ex}
    return type(cls.__name__, (cls, upstream), members)


def _create_uninitialized(cls: Any) -> Any:
    return cls.__new__(cls)
