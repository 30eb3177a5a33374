"""Mean and variance normalisation."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from chainer_compat.preprocess import files
from chainer_compat.preprocess.step import CallInfo, PreprocessError, UtteranceStep


@dataclass(eq=False)
class CMVN(UtteranceStep):
    """`cmvn`: normalise with Kaldi's statistics.

    `stats` is global for the filetypes "mat" and "npy". For "ark" and "hdf5" it is indexed by
    speaker, given `utt2spk` or `spk2utt`, and otherwise by utterance id.
    """

    stats: files.Path | Mapping[str | None, np.ndarray] = field(repr=False)
    norm_means: bool = True
    norm_vars: bool = False
    filetype: str = "mat"
    utt2spk: files.Path | None = None
    spk2utt: files.Path | None = None
    reverse: bool = False
    std_floor: float = 1e-20

    def prepare_step(self) -> None:
        if isinstance(self.stats, Mapping):
            self.stats_file, statistics = "stats", self.stats
        else:
            self.stats_file = str(self.stats)
            statistics = files.read_statistics(self.stats_file, self.filetype)
        self.bias: dict[str | None, np.ndarray] = {}
        self.scale: dict[str | None, np.ndarray] = {}
        for speaker, sums in statistics.items():
            self._add_speaker(speaker, np.asarray(sums))
        self._speakers = None
        if self.utt2spk is not None:
            self._speakers = files.read_table(self.utt2spk)
        elif self.spk2utt is not None:
            spk2utt = files.read_table(self.spk2utt).items()
            self._speakers = {utt: speaker for speaker, utts in spk2utt for utt in utts.split()}

    def _add_speaker(self, speaker: str | None, sums: np.ndarray) -> None:
        """Kaldi keeps the sums and the count in one row, and the sums of squares in another."""
        if sums.ndim < 2 or len(sums) != 2 or sums.shape[1] < 2:
            raise PreprocessError(
                f"{self.stats_file}: statistics must have shape (2, bins + 1), not {sums.shape}"
            )
        count = sums[0, -1].flat[0]
        if count > 0:
            mean = sums[0, :-1] / count
            self.bias[speaker] = -mean
            self.scale[speaker] = 1 / _compute_std(sums[1, :-1] / count - mean**2, self.std_floor)

    def _get_speaker(self, uttid: str | None) -> str | None:
        if None in self.bias and len(self.bias) == 1:
            return None
        speaker = uttid
        if self._speakers is not None:
            speaker = files.get_table_entry(uttid, self._speakers, self.utt2spk or self.spk2utt)
        if speaker in self.bias:
            return speaker
        if speaker is None:
            raise PreprocessError(f"{self.stats_file} has no global statistics; pass uttid_list")
        hint = "; if its keys are speakers, give utt2spk" if self._speakers is None else ""
        raise PreprocessError(f"{self.stats_file} has no statistics for {speaker!r}{hint}")

    def process_utterance(self, x: np.ndarray, uttid: str | None, call: CallInfo) -> np.ndarray:
        speaker = self._get_speaker(uttid)
        bias, scale = self.bias[speaker], self.scale[speaker]
        if (bins := bias.shape[-1]) not in (1, x.shape[-1]):
            raise PreprocessError(f"{self.stats_file} is for {bins} bins, not {x.shape[-1]}")
        if not (self.norm_means or self.norm_vars):
            return x
        x = x.astype(np.result_type(x, bias), copy=not (call.owned and x.flags.writeable))
        if self.norm_means and not self.reverse:
            x += bias
        if self.norm_vars:
            (np.divide if self.reverse else np.multiply)(x, scale, out=x)
        if self.norm_means and self.reverse:
            x -= bias
        return x


@dataclass(eq=False)
class UtteranceCMVN(UtteranceStep):
    """`utterance_cmvn`: normalise each utterance with its own mean and variance."""

    norm_means: bool = True
    norm_vars: bool = False
    std_floor: float = 1e-20

    def process_utterance(self, x: np.ndarray, uttid: str | None, call: CallInfo) -> np.ndarray:
        if not len(x) or not (self.norm_means or self.norm_vars):
            return x
        if x.dtype.kind not in "fc":
            x = x.astype(np.float64)
        may_overwrite = self.norm_means and call.owned and x.flags.writeable
        centred = np.subtract(x, _compute_mean_frame(x), out=x if may_overwrite else None)
        if not self.norm_vars:
            return centred
        std = _compute_std(_compute_mean_frame(np.square(centred)), self.std_floor)
        return np.divide(centred if self.norm_means else x, std, out=centred)


def _compute_mean_frame(x: np.ndarray) -> np.ndarray:
    if x.dtype == np.float32:  # `einsum` is twice as fast.
        return np.einsum("i...->...", x) / len(x)
    return x.mean(axis=0)


def _compute_std(variance: np.ndarray, floor: float) -> np.ndarray:
    if variance.dtype.kind != "c":  # Rounding can take a constant bin's variance below 0.
        variance = np.maximum(variance, 0)
    return np.maximum(np.sqrt(variance), floor)
