"""The two ways in which a file's contents can be unreadable."""

import pickle


class CorruptFileError(ValueError):
    """A file is proven corrupt: it is truncated, fails a checksum or is structurally invalid."""


class UnsupportedContentError(pickle.UnpicklingError):
    """A file may be intact, but it holds an object or uses a feature that is not loaded."""
