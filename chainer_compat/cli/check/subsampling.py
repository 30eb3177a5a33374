"""The number of frames that each of ESPnet's encoders returns for one utterance."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class Layer(NamedTuple):
    """A convolution or a pooling along time. With a `kernel_size` of 1, it rounds up."""

    kernel_size: int
    stride: int


class Encoder(NamedTuple):
    name: str
    layers: list[Layer]

    def count_frames(self, input_length: int) -> int:
        """Return the output length, or 0 if the encoder cannot process `input_length` frames."""
        length = input_length
        for kernel_size, stride in self.layers:
            length = max((length - kernel_size) // stride + 1, 0)
        return length

    def count_input_frames(self, output_length: int) -> int:
        """Return the minimum input length that gives a positive `output_length`."""
        length = output_length
        for kernel_size, stride in reversed(self.layers):
            length = (length - 1) * stride + kernel_size
        return length


_PADDED_QUARTER = [Layer(1, 2), Layer(1, 2)]
_INPUT_LAYERS = {
    "linear": [],
    "embed": [],
    "conv2d": [Layer(3, 2), Layer(3, 2)],
    "conv2d-scaled-pos-enc": [Layer(3, 2), Layer(3, 2)],
    "conv2d6": [Layer(3, 2), Layer(5, 3)],
    "conv2d8": [Layer(3, 2), Layer(3, 2), Layer(3, 2)],
    "vgg2l": [Layer(3, 3), Layer(2, 2)],
}


def make_transformer_encoder(input_layer: str, is_chainer: bool = False) -> Encoder | None:
    """Return None for an unknown `input_layer`."""
    layers = _PADDED_QUARTER if is_chainer and input_layer == "conv2d" else None
    layers = layers or _INPUT_LAYERS.get(input_layer)
    return None if layers is None else Encoder(f"the input layer {input_layer}", layers)


def make_rnn_encoder(settings: Mapping[str, Any], is_chainer: bool = False) -> Encoder | None:
    """Return the encoder of `etype`, `elayers` and `subsample`; None for an unknown `etype`."""
    etype, subsample = str(settings.get("etype", "blstmp")), str(settings.get("subsample", 1))
    if etype.removeprefix("vgg").removesuffix("p") not in ("lstm", "blstm", "gru", "bgru"):
        return None
    if etype.startswith("vgg") or not etype.endswith("p"):  # These ignore `subsample`.
        return Encoder(f"the encoder {etype}", _PADDED_QUARTER if etype.startswith("vgg") else [])
    factors = [max(int(factor), 1) for factor in subsample.split("_")]
    # The converter applies the first factor. A torch layer then returns (length + 1) // factor.
    first, *others = factors[: int(settings.get("elayers", 4)) + 1]
    layers = [Layer(1 if is_chainer else max(factor - 1, 1), factor) for factor in others]
    return Encoder(f"the encoder {etype} with subsample {subsample}", [Layer(1, first), *layers])
