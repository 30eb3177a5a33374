"""ESPnet1's `make_batchset` and `batchfy_*` functions, which select a method of `Batcher`."""

import logging
import math
from collections.abc import Mapping, Sequence
from os import PathLike
from typing import Any

from chainer_compat.batching.shapes import Stream, make_streams
from chainer_compat.batching.strategies import Batcher
from chainer_compat.core.utterances import Batch, Utterance

BATCH_COUNT_CHOICES = ["auto", "seq", "bin", "frame"]
BATCH_SORT_KEY_CHOICES = ["input", "output", "shuffle"]

logger = logging.getLogger(__name__)


def make_batchset(
    data: Mapping[str, Any],
    batch_size: int = 0,
    max_length_in: float = math.inf,
    max_length_out: float = math.inf,
    num_batches: int = 0,
    min_batch_size: int = 1,
    shortest_first: bool = False,
    batch_sort_key: str = "input",
    swap_io: bool = False,
    mt: bool = False,
    count: str = "auto",
    batch_bins: int = 0,
    batch_frames_in: int = 0,
    batch_frames_out: int = 0,
    batch_frames_inout: int = 0,
    iaxis: int = 0,
    oaxis: int = 0,
    *,
    legacy_budget: bool = False,
) -> Sequence[Batch]:
    """Group utterances of similar length into batches, each a list of `(id, entry)`.

    A dict gives a list of batches that hold its own entries. A manifest from `load_manifest` gives
    a sequence that reads each batch on access. No batch mixes values of "category".

    Example:
        >>> batches = make_batchset(load_manifest("data.json"), 32, 800, 150)
        >>> features, targets = LoadInputsAndTargets()(batches[0])

    Args:
        data: The "utts" of a data.json, or a manifest.
        batch_size: Utterances per batch, for the count "seq".
        max_length_in: `batch_size` is halved if a batch's first source has this length, divided
            by 3 at twice this length, and so on.
        max_length_out: The same threshold for a batch's first target.
        num_batches: If positive, the number of batches to keep.
        min_batch_size: The minimum number of utterances in a batch, such as the number of GPUs.
        shortest_first: Start from the shortest utterances, not the longest.
        batch_sort_key: Sort by "input" or "output" length, or "shuffle".
        swap_io: The source is "output" and the target "input", as in TTS.
        mt: The source is the second "output". Needs `iaxis=1`.
        count: "seq", "bin", "frame", or "auto" for the first whose size is nonzero.
        batch_bins: The maximum number of values in a padded batch, sources and targets together.
        batch_frames_in: The maximum number of source frames in a padded batch; 0 for no cap.
        batch_frames_out: The same cap for target frames.
        batch_frames_inout: The same cap for source and target frames together.
        iaxis: The index of the source to measure in each entry.
        oaxis: The index of the target to measure; -1 for the longest.
        legacy_budget: Count bins and frames as ESPnet does, though batches may then exceed a cap,
            and leading batches of frames that are below `min_batch_size` are dropped.
    """
    if isinstance(data, str | PathLike):
        raise ValueError(f"data must be the utterances, such as load_manifest({str(data)!r})")
    _check_choice("batch_sort_key", batch_sort_key, BATCH_SORT_KEY_CHOICES)
    frame_caps = batch_frames_in, batch_frames_out, batch_frames_inout
    count = resolve_count(count, batch_size, batch_bins, frame_caps)
    is_translation = mt and not swap_io
    if is_translation and (iaxis, oaxis) != (1, 0):
        raise ValueError(f"mt=True needs iaxis=1 and oaxis=0, got {iaxis=} and {oaxis=}")
    is_shuffled = batch_sort_key == "shuffle" and not is_translation
    if is_shuffled and count != "seq":
        raise ValueError(
            f"batch_sort_key 'shuffle' needs the count 'seq', not {count!r}; "
            "sort by 'input' or 'output'"
        )

    streams = select_streams(swap_io, mt, iaxis, oaxis)
    first_streams = select_streams(swap_io, mt)
    sort_stream = streams[0] if is_translation else first_streams[batch_sort_key == "output"]
    if legacy_budget and count != "seq":
        streams = first_streams  # ESPnet's budgets ignore `iaxis` and `oaxis`.
    batcher = Batcher(data, streams, min_batch_size, shortest_first, num_batches, by_category=True)
    batcher.sort_stream = None if is_shuffled else sort_stream
    if is_shuffled:
        batches = batcher.batch_shuffled(batch_size)
    elif count == "seq":
        batches = batcher.batch_by_sequences(batch_size, max_length_in, max_length_out)
    elif count == "bin":
        batches = batcher.batch_by_bins(batch_bins, legacy_budget)
    else:
        batches = batcher.batch_by_frames(*frame_caps, legacy_budget=legacy_budget)
    logger.info("# minibatches: %d", len(batches))
    return batches


def batchfy_by_seq(
    sorted_data: Sequence[Utterance],
    batch_size: int,
    max_length_in: float,
    max_length_out: float,
    min_batch_size: int = 1,
    shortest_first: bool = False,
    ikey: str = "input",
    iaxis: int = 0,
    okey: str = "output",
    oaxis: int = 0,
) -> Sequence[Batch]:
    """Split `sorted_data`, a list of `(id, entry)`, into batches of `batch_size`.

    The source is `entry[ikey][iaxis]` and the target `entry[okey][oaxis]`. The other arguments are
    those of `make_batchset(count="seq")`.
    """
    streams = make_streams(ikey, okey, iaxis, oaxis)
    batcher = Batcher(sorted_data, streams, min_batch_size, shortest_first)
    return batcher.batch_by_sequences(batch_size, max_length_in, max_length_out)


def batchfy_by_bin(
    sorted_data: Sequence[Utterance],
    batch_bins: int,
    num_batches: int = 0,
    min_batch_size: int = 1,
    shortest_first: bool = False,
    ikey: str = "input",
    okey: str = "output",
    *,
    legacy_budget: bool = False,
) -> Sequence[Batch]:
    """Split `sorted_data`, a list of `(id, entry)`, into batches within `batch_bins`.

    The source is `entry[ikey][0]` and the target `entry[okey][0]`. The other arguments are those of
    `make_batchset(count="bin")`.
    """
    streams = make_streams(ikey, okey)
    batcher = Batcher(sorted_data, streams, min_batch_size, shortest_first, num_batches)
    return batcher.batch_by_bins(batch_bins, legacy_budget)


def batchfy_by_frame(
    sorted_data: Sequence[Utterance],
    max_frames_in: int,
    max_frames_out: int,
    max_frames_inout: int,
    num_batches: int = 0,
    min_batch_size: int = 1,
    shortest_first: bool = False,
    ikey: str = "input",
    okey: str = "output",
    *,
    legacy_budget: bool = False,
) -> Sequence[Batch]:
    """Split `sorted_data`, a list of `(id, entry)`, into batches within the frame caps.

    The source is `entry[ikey][0]` and the target `entry[okey][0]`. The other arguments are those of
    `make_batchset(count="frame")`, where each `max_frames_*` is named `batch_frames_*`.
    """
    streams = make_streams(ikey, okey)
    batcher = Batcher(sorted_data, streams, min_batch_size, shortest_first, num_batches)
    frame_caps = max_frames_in, max_frames_out, max_frames_inout
    return batcher.batch_by_frames(*frame_caps, legacy_budget=legacy_budget)


def batchfy_shuffle(
    data: Mapping[str, Any],
    batch_size: int,
    min_batch_size: int,
    num_batches: int,
    shortest_first: bool,
) -> Sequence[Batch]:
    """Shuffle the utterances of `data` with `random`, and split them into batches of `batch_size`.

    The arguments are those of `make_batchset(batch_sort_key="shuffle")`.
    """
    streams = make_streams("input", "output")
    batcher = Batcher(data, streams, min_batch_size, shortest_first, num_batches)
    return batcher.batch_shuffled(batch_size)


def resolve_count(count: str, batch_size: int, batch_bins: int, frame_caps: Sequence[int]) -> str:
    """Return `count`, or for "auto" the first of seq, bin and frame whose size is nonzero."""
    _check_choice("count", count, BATCH_COUNT_CHOICES)
    if count != "auto":
        return count
    for name, size in (("seq", batch_size), ("bin", batch_bins), ("frame", any(frame_caps))):
        if size:
            return name
    raise ValueError("cannot infer count: set batch_size, batch_bins or a batch_frames_* cap")


def select_streams(
    swap_io: bool, mt: bool, iaxis: int = 0, oaxis: int = 0
) -> tuple[Stream, Stream]:
    """Return the streams that hold the model's source and target."""
    ikey = "output" if swap_io or mt else "input"
    return make_streams(ikey, "input" if swap_io else "output", iaxis, oaxis)


def _check_choice(name: str, value: str, choices: list[str]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
