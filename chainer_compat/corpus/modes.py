"""The columns that each mode returns, and the utterances that it drops."""

import logging
from typing import Any

import numpy as np

from chainer_compat.core.utterances import EmptyBatch
from chainer_compat.corpus.columns import Columns
from chainer_compat.corpus.overrides import register_builtin
from chainer_compat.formats.errors import CorpusError, EntryError

logger = logging.getLogger(__name__)

MODES = ("asr", "tts", "mt", "vc")


class AllDroppedError(CorpusError, EmptyBatch):
    """Every utterance of the batch has an empty source or target."""


class ModeMixin:
    """The `LoadInputsAndTargets` methods that recipes override, with ESPnet's signatures.

    The built-in methods use only the features' lengths, so they receive unread `LazyArray`s. An
    override without `register_builtin` receives NumPy arrays.
    """

    load_input: bool
    load_output: bool
    sort_in_input_length: bool
    use_speaker_embedding: bool
    use_second_target: bool

    @register_builtin
    def _create_batch_asr(
        self, x_feats_dict: Columns, y_feats_dict: Columns, uttid_list: list[str]
    ) -> tuple[Columns, list[str]]:
        columns = _merge_columns(uttid_list, *x_feats_dict.items(), *y_feats_dict.items())
        get_column(columns, 0, "input", uttid_list)
        return self._filter_and_sort(columns, uttid_list, list(y_feats_dict.values()), "target")

    @register_builtin
    def _create_batch_mt(
        self, x_feats_dict: Columns, y_feats_dict: Columns, uttid_list: list[str]
    ) -> tuple[Columns, list[str]]:
        source = get_column(x_feats_dict, 0, "source text", uttid_list)
        target = list(y_feats_dict.items())[:1]
        columns = _merge_columns(uttid_list, source, *target)
        return self._filter_and_sort(columns, uttid_list, [y for _, y in target], "target")

    @register_builtin
    def _create_batch_tts(
        self, x_feats_dict: Columns, y_feats_dict: Columns, uttid_list: list[str], eos: int
    ) -> tuple[Columns, list[str]]:
        name, texts = get_column(y_feats_dict, 0, "output, the text", uttid_list)
        speech = get_column(x_feats_dict, 0, "input", uttid_list) if self.load_input else None
        targets = self._get_target_columns(speech, x_feats_dict, uttid_list)
        columns = _merge_columns(uttid_list, (name, texts), *targets)
        columns, uttid_list = self._filter_and_sort(columns, uttid_list, [texts], "text")
        end = np.array([eos])
        columns[name] = [np.concatenate((text, end), axis=None) for text in columns[name]]
        return columns, uttid_list

    @register_builtin
    def _create_batch_vc(
        self, x_feats_dict: Columns, y_feats_dict: Columns, uttid_list: list[str]
    ) -> tuple[Columns, list[str]]:
        if self.use_second_target and self.load_output:
            raise ValueError("vc mode has no second target")
        name, sources = get_column(x_feats_dict, 0, "input", uttid_list)
        speech = get_column(y_feats_dict, 0, "output", uttid_list) if self.load_output else None
        targets = self._get_target_columns(speech, x_feats_dict, uttid_list)
        columns = _merge_columns(uttid_list, (name, sources), *targets)
        return self._filter_and_sort(columns, uttid_list, [sources], "source")

    def _get_target_columns(
        self, speech: tuple[str, Any] | None, inputs: Columns, uttids: list[str]
    ) -> list[tuple[str, Any]]:
        """Return the tts or vc columns that follow the source. `speech` is None when decoding."""
        if speech is None:
            if not self.use_speaker_embedding:
                return []
            index = 1 if len(inputs) > 1 else 0
            return [get_column(inputs, index, "input, the speaker embedding", uttids)]
        speakers, second_targets = ("spembs_none", None), ("spcs_none", None)
        if self.use_speaker_embedding:
            speakers = get_column(inputs, 1, "input, the speaker embedding", uttids)
        if self.use_second_target:
            second_targets = get_column(inputs, 1, "input, the second target", uttids)
        return [speech, speakers, second_targets]

    def _filter_and_sort(
        self, columns: Columns, uttids: list[str], required: list[Any], role: str
    ) -> tuple[Columns, list[str]]:
        """Drop the utterances with an empty value in `required`, and sort by the first column."""
        order = list(range(len(uttids)))
        for values in required:
            order = [i for i in order if len(values[i])]
        if len(order) < len(uttids):
            dropped = ", ".join(str(uttids[i]) for i in sorted({*range(len(uttids))} - {*order}))
            logger.warning("dropped from the batch for an empty %s: %s", role, dropped)
        if not order:
            raise AllDroppedError(f"every utterance has an empty {role}: {dropped:.200}")
        if self.sort_in_input_length:
            lengths = list(map(len, next(iter(columns.values()))))
            order.sort(key=lengths.__getitem__, reverse=True)
        selected = {n: None if v is None else [v[i] for i in order] for n, v in columns.items()}
        return selected, [uttids[i] for i in order]


def get_column(columns: Columns, index: int, role: str, uttids: list[str]) -> tuple[str, Any]:
    if index >= len(columns):
        ordinal = "second " if index else ""
        raise EntryError(f"utterance {uttids[0]}: no {ordinal}{role} was loaded")
    return list(columns.items())[index]


def _merge_columns(uttids: list[str], *columns: tuple[str, Any]) -> Columns:
    """Return `columns` as a dict. Reject a duplicate name, which ESPnet silently overwrites."""
    merged = dict(columns)
    if any(merged[name] is not values for name, values in columns):
        raise EntryError(f"utterance {uttids[0]}: an input and an output share a name")
    return merged
