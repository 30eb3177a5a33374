"""A decoder for shorten, the lossless compression in WSJ's, Fisher's and CallHome's SPHERE files.

A stream is a sequence of Rice-coded commands. Most give one block of one channel, as the residuals
of a predictor. The channels alternate.
"""

import functools
import itertools
import operator
import re
from array import array
from collections import deque

_DIFFERENCE_COMMANDS = range(4)  # The value is the order of the difference.
_QUIT, _SET_BLOCK_SIZE, _SET_SHIFT, _LINEAR_PREDICTION, _SILENCE = range(4, 9)
_MULAW, _MULAW_WITH_NEGATIVE_ZERO = 0, 8
_PCM16_TYPES = (3, 5)
_COEFFICIENT_BITS = 5
_MAX_PARAMETER = 1 << 16


class _RiceReader:
    """Reads Rice codes: a unary quotient, ended by a 1, and then `width` bits of remainder."""

    def __init__(self, data: bytes) -> None:
        self._bits = f"{int.from_bytes(data):0{8 * len(data)}b}"
        self._offset = 0

    def read_values(self, width: int, count: int) -> list[int]:
        """Return `count` unsigned values."""
        matches = re.compile(f"0*1.{{{width}}}").finditer(self._bits, self._offset)
        codes = [match[0] for match in itertools.islice(matches, count)]
        if len(codes) < count:
            raise ValueError("the shorten stream is truncated")
        self._offset += sum(map(len, codes))
        # int(code, 2) includes the terminating 1, which counts as one unit of the quotient.
        return [int(code, 2) + ((len(code) - width - 2) << width) for code in codes]

    def read_value(self, width: int) -> int:
        """Return one unsigned value."""
        return self.read_values(width, 1)[0]

    def read_signed_values(self, width: int, count: int) -> list[int]:
        """Return `count` values whose lowest bit is their sign."""
        return [(value >> 1) ^ -(value & 1) for value in self.read_values(width + 1, count)]

    def read_parameter(self) -> int:
        """Return a value that is preceded by its width."""
        if (value := self.read_value(self.read_value(2))) > _MAX_PARAMETER:
            raise ValueError(f"the shorten stream has the invalid parameter {value}")
        return value


def decode_shorten(data: bytes) -> list["array[int]"]:
    """Return each channel of the stream `data`, as 16-bit samples or as mu-law codes."""
    if data[:5] not in (b"ajkg\x01", b"ajkg\x02"):
        raise ValueError(f"expected a shorten stream of version 1 or 2, got {data[:5]!r}")
    is_version_2 = data[4] == 2
    reader = _RiceReader(data[5:])
    sample_type, channel_count, block_size, max_order, mean_count, skipped_count = (
        reader.read_parameter() for _ in range(6)
    )
    if sample_type not in (_MULAW, _MULAW_WITH_NEGATIVE_ZERO, *_PCM16_TYPES) or not channel_count:
        raise ValueError(f"unsupported shorten type {sample_type} with {channel_count} channels")
    reader.read_values(7, skipped_count)
    channels = [array("h") for _ in range(channel_count)]
    histories = [[0] * max(3, max_order) for _ in channels]
    block_means = [deque([0] * mean_count, mean_count) for _ in channels]
    index = shift = 0
    while (command := reader.read_value(2)) != _QUIT:
        if command == _SET_BLOCK_SIZE:
            block_size = reader.read_parameter()
        elif command == _SET_SHIFT:
            shift = reader.read_value(2)
        else:
            history, means = histories[index], block_means[index]
            mean = _compute_mean(list(means), is_version_2) >> (shift if is_version_2 else 0)
            block = _read_block(reader, command, block_size, history, mean, is_version_2)
            means.append(_compute_mean(block, is_version_2) << (shift if is_version_2 else 0))
            history[:] = (history + block)[-len(history) :]
            try:
                channels[index].extend(_to_samples(block, sample_type, shift))
            except (KeyError, OverflowError):
                raise ValueError("the shorten stream has a sample that is out of range") from None
            index = (index + 1) % channel_count
    return channels


def _read_block(
    reader: _RiceReader, command: int, size: int, history: list[int], mean: int, is_version_2: bool
) -> list[int]:
    """Return `size` values. `history` holds the channel's preceding ones, the latest last."""
    if command == _SILENCE:
        return [0] * size
    width = reader.read_value(3)
    if command in _DIFFERENCE_COMMANDS:
        values = reader.read_signed_values(width, size)
        third, second, last = history[-3:]
        differences = (last, last - second, last - 2 * second + third)
        for initial in reversed(differences[:command]):
            values = list(itertools.accumulate(values, initial=initial))[1:]
        return values if command else [value + mean for value in values]
    if command != _LINEAR_PREDICTION:
        raise ValueError(f"the shorten stream has the invalid command {command}")
    coefficients = reader.read_signed_values(_COEFFICIENT_BITS, reader.read_value(2))
    values = [value - mean for value in history]
    for residual in reader.read_signed_values(width, size):
        prediction = sum(map(operator.mul, coefficients, reversed(values)))
        values.append(residual + (prediction >> _COEFFICIENT_BITS) + is_version_2)
    return [value + mean for value in values[len(history) :]]


def _compute_mean(values: list[int], is_version_2: bool) -> int:
    """Return the mean as the format defines it: truncated, in version 2 after adding one half."""
    count = len(values) or 1
    return int((sum(values) + (count // 2 if is_version_2 else 0)) / count)


def _to_samples(block: list[int], sample_type: int, shift: int) -> list[int]:
    if sample_type in _PCM16_TYPES:
        return [value << shift for value in block] if shift else block
    codes = _make_mulaw_table(shift, sample_type == _MULAW_WITH_NEGATIVE_ZERO)
    return [codes[value] for value in block]


@functools.cache
def _make_mulaw_table(shift: int, has_negative_zero: bool) -> dict[int, int]:
    """Map values to mu-law codes.

    A value is a rank among the magnitudes whose range contains a multiple of 2 ** `shift`.
    """
    # The linear range of each magnitude is bounds[magnitude] to bounds[magnitude + 1].
    bounds = [((16 + magnitude % 16) << (magnitude // 16)) - 16 for magnitude in range(129)]
    magnitudes = [m for m in range(128) if -bounds[m] % (1 << shift) < bounds[m + 1] - bounds[m]]
    negative = sorted({*magnitudes, 127})  # The most negative sample is clipped to 127.
    if not has_negative_zero:
        negative.append(negative.pop(0))
    table = {rank: 0xFF - magnitude for rank, magnitude in enumerate(magnitudes)}
    return table | {-1 - rank: 0x7F - magnitude for rank, magnitude in enumerate(negative)}
