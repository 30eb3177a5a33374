"""Steps that select values without computing new ones."""

from dataclasses import dataclass

import numpy as np

from chainer_compat.preprocess.step import CallInfo, PreprocessError, PreprocessStep, UtteranceStep


@dataclass(eq=False)
class Identity(PreprocessStep):
    """`identity`: return the features unchanged."""

    def is_active(self, train: bool | None) -> bool:
        return False

    def process_batch(self, xs: list[np.ndarray], call: CallInfo) -> list[np.ndarray]:
        return xs


@dataclass(eq=False)
class ChannelSelector(UtteranceStep):
    """`channel_selector`: keep one channel of `axis`, given as an index or as "random"."""

    train_channel: int | str | list[int] = "random"
    eval_channel: int | str | list[int] = 0
    axis: int = 1

    def prepare_step(self) -> None:
        for channel in (self.train_channel, self.eval_channel):
            if isinstance(channel, str) and channel != "random":
                raise PreprocessError(f"channel must be an index or 'random', not {channel!r}")

    def process_utterance(self, x: np.ndarray, uttid: str | None, call: CallInfo) -> np.ndarray:
        x = x.reshape(x.shape + (1,) * (self.axis + 1 - x.ndim))
        channel = self.train_channel if call.train is None or call.train else self.eval_channel
        count: int = x.shape[self.axis]
        chosen = np.random.randint(count) if isinstance(channel, str) else channel
        if self.axis < 0:  # ESPnet draws a channel, and then returns `x` unchanged.
            return x
        try:
            return x.take(chosen, self.axis)
        except IndexError:
            raise PreprocessError(f"there is no channel {chosen} among {count}") from None
