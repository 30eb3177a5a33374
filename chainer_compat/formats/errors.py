"""The exceptions raised when a corpus is read."""

import os
import shlex


class CorpusError(ValueError):
    """An utterance cannot be read. `chainer-compat check` groups errors by `cause`."""

    cause = "corrupt file"


class MissingFileError(CorpusError, FileNotFoundError):
    cause = "missing file"


class UnreadableFileError(CorpusError, OSError):
    cause = "unreadable file"


class MissingKeyError(CorpusError):
    cause = "missing key"

    @classmethod
    def from_key(cls, key: str) -> "MissingKeyError":
        return cls(f"the file has no key {key!r}")


class InvalidRangeError(CorpusError):
    cause = "bad range"


class RejectedEntryError(CorpusError):
    """The data may be valid, but reading it would run code or exceed a limit."""

    cause = "refused"


class CommandError(CorpusError):
    cause = "failed command"


class EntryError(CorpusError):
    cause = "malformed entry"


class UnknownFileTypeError(EntryError, NotImplementedError):
    """Also a NotImplementedError, which ESPnet subclasses catch to add their own file types."""


# h5py, soundfile and zipfile report a damaged file as any of these.
READ_ERRORS = (OSError, ValueError, LookupError, RuntimeError, TypeError, OverflowError)


def make_truncation_error(claimed: int, unit: str, actual: int) -> CorpusError:
    return CorpusError(f"truncated: the header claims {claimed:,} {unit} but {actual:,} remain")


def suggest_relocation(feat: str) -> str:
    """Return advice for the missing file of `feat`, or "" unless its path is absolute."""
    path = feat.strip().partition(":")[0]
    if not os.path.isabs(path):
        return ""
    parts = path.split("/")
    tails = ("/".join(parts[index:]) for index in range(1, len(parts)))
    is_here = any(os.path.isfile(tail) for tail in tails)
    directory = shlex.quote(os.getcwd()) if is_here else "DIRECTORY"
    return f"if the files were moved, run `chainer-compat relocate {directory}`"


def add_error_context(error: Exception, context: object) -> CorpusError:
    """Convert `error` to a `CorpusError` whose message starts with `context`."""
    if isinstance(error, CorpusError):
        return type(error)(f"{context}: {error}")
    if isinstance(error, FileNotFoundError | NotADirectoryError):
        # h5py does not set `filename`.
        is_relative = error.filename is not None and not os.path.isabs(error.filename)
        tried = f" (relative path, tried from {os.getcwd()})" if is_relative else ""
        advice = suggest_relocation(str(context))
        return MissingFileError(f"{context}: no such file{tried}{advice and '; '}{advice}")
    if isinstance(error, OSError) and error.errno:
        return UnreadableFileError(f"{context}: {error.strerror}")
    return CorpusError(f"{context}: {error}")
