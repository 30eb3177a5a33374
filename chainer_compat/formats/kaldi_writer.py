"""Write Kaldi's compressed matrices, the format that ESPnet's recipes dump."""

from typing import BinaryIO

import numpy as np

from chainer_compat.formats.kaldi_compressed import HEADER, QUANTILE_CODES


def write_compressed(file: BinaryIO, key: str, matrix: np.ndarray) -> int:
    """Append `matrix` to the ark `file` in CM format. Return its offset, for `path:offset`."""
    if key.split() != [key]:
        raise ValueError(f"key must be one word, got {key!r}")
    if matrix.ndim != 2 or not matrix.size or not np.isfinite(matrix).all():
        raise ValueError(f"{key}: only a matrix of one or more finite values can be compressed")
    minimum = float(np.float32(matrix.min()))
    span = float(np.float32(float(matrix.max()) - minimum)) or 1.0
    steps = (matrix.T.astype(np.float64) - minimum) * (65535 / span)
    quantiles = np.quantile(steps, [0, 0.25, 0.75, 1], axis=1).T.round().clip(0, 65535)
    codes = [np.interp(*pair, QUANTILE_CODES) for pair in zip(steps, quantiles, strict=True)]

    file.write(f"{key} ".encode())
    offset = file.tell()
    file.write(b"\0BCM " + HEADER.pack(minimum, span, *matrix.shape))
    file.write(quantiles.astype("<u2").tobytes())
    file.write(np.round(codes).astype(np.uint8).tobytes())
    return offset
