"""Rejecting a snapshot whose token ids mean other tokens than the current run's."""

from chainer_compat.training.snapshot.reader import Snapshot
from chainer_compat.training.snapshot.schema import TokenLists
from chainer_compat.training.state.weight_shapes import FINE_TUNING_ADVICE
from chainer_compat.training.trainer_protocol import TrainerAdapter


def find_token_conflict(saved: TokenLists, current: TokenLists) -> tuple[int, str, str] | None:
    """Return the first id that has different tokens in one output, with both tokens."""
    for saved_tokens, current_tokens in zip(saved, current, strict=False):
        for token_id, (old, new) in enumerate(zip(saved_tokens, current_tokens, strict=False)):
            if old and new and old != new:
                return token_id, old, new
    return None


def check_vocabulary(adapter: TrainerAdapter, snapshot: Snapshot) -> None:
    """Raise a ValueError if an id means another token now than when `snapshot` was trained."""
    if not (current := adapter.get_token_lists()):
        return
    saved, source = snapshot.metadata.token_lists, "the snapshot"
    if not saved:
        saved, source = adapter.read_token_lists(snapshot.path), "the model.json beside it"
    if conflict := find_token_conflict(saved, current):
        token_id, old, new = conflict
        raise ValueError(
            f"the dictionary has changed: id {token_id} is {old!r} in {source} and is now {new!r}. "
            "Restore the dictionary and the sentencepiece model that it was trained with and make "
            f"data.json again from them, or {FINE_TUNING_ADVICE}"
        )
