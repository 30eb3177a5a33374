"""The `sph2pipe` that `setup --tools` provides: NIST SPHERE audio to 16-bit WAV.

A recipe runs it once for each recording, so it imports only the standard library.
"""

import argparse
import io
import itertools
import re
import sys
import wave
from array import array
from pathlib import Path

from chainer_compat.legacy.setup.tools.shorten import decode_shorten


def read_sphere(data: bytes) -> tuple[list["array[int]"], int]:
    """Return the 16-bit samples of each channel in the SPHERE file `data`, and its sample rate."""
    fields, header_size = _parse_header(data)
    coding, _, compression = fields.get("sample_coding", "pcm").partition(",")
    coding = coding.replace("mu-law", "ulaw")
    sample_size = int(fields.get("sample_n_bytes", 2 if coding == "pcm" else 1))
    channel_count = int(fields["channel_count"])
    if (coding, sample_size) not in (("pcm", 2), ("ulaw", 1), ("alaw", 1)):
        raise ValueError(f"unsupported sample_coding {coding} with sample_n_bytes {sample_size}")
    if compression.startswith("embedded-shorten"):
        channels = decode_shorten(data[header_size:])
    elif compression or "pack" in fields.get("sample_byte_format", ""):
        raise ValueError(f"unsupported compression {compression or fields['sample_byte_format']}")
    else:
        # As in the original program, the file's size overrides sample_count.
        end = len(data) - (len(data) - header_size) % (sample_size * channel_count)
        samples = array("h" if coding == "pcm" else "B", data[header_size:end])
        if (fields.get("sample_byte_format") == "10") != (sys.byteorder == "big"):
            samples.byteswap()
        channels = [samples[index::channel_count] for index in range(channel_count)]
        if len(channels[0]) != int(fields.get("sample_count", len(channels[0]))):
            counts = f"{fields['sample_count']}, but the file has {len(channels[0])}"
            print(f"sph2pipe: warning: sample_count is {counts}", file=sys.stderr)
    if coding != "pcm":
        table = list(map(_decode_mulaw if coding == "ulaw" else _decode_alaw, range(256)))
        channels = [array("h", map(table.__getitem__, channel)) for channel in channels]
    return channels, int(fields["sample_rate"])


def _parse_header(data: bytes) -> tuple[dict[str, str], int]:
    if not (match := re.match(rb"NIST_1A\s+(\d+)\s", data)):
        raise ValueError("expected a SPHERE file, which starts with NIST_1A")
    if (header_size := int(match[1])) > len(data):
        raise ValueError(f"the header has {header_size} bytes, but the file has {len(data)}")
    header = data[:header_size].decode("latin-1").partition("end_head")[0]
    fields = dict(re.findall(r"(?m)^(\w+) +-\w+ +(\S+)", header))
    for name in ("channel_count", "sample_rate"):
        if not re.fullmatch(r"[1-9]\d*", fields.get(name, "")):
            raise ValueError(f"{name} must be a positive integer, got {fields.get(name)}")
    return fields, header_size


def _decode_mulaw(code: int) -> int:
    exponent, mantissa = divmod(~code & 0x7F, 16)
    magnitude = ((8 * mantissa + 132) << exponent) - 132
    return magnitude if code & 0x80 else -magnitude


def _decode_alaw(code: int) -> int:
    exponent, mantissa = divmod((code ^ 0x55) & 0x7F, 16)
    magnitude = (8 * mantissa + 132) << exponent if exponent else 16 * mantissa + 8
    return magnitude if code & 0x80 else -magnitude


def _encode_wav(channels: list["array[int]"], sample_rate: int) -> bytes:
    frames = array("h", itertools.chain.from_iterable(zip(*channels, strict=True)))
    with wave.open(buffer := io.BytesIO(), "wb") as writer:
        writer.setparams((len(channels), 2, sample_rate, 0, "NONE", ""))
        writer.writeframes(frames)
    return buffer.getvalue()


def _parse_range(text: str) -> list[float | None]:
    if not re.fullmatch(r"[\d.]*:[\d.]*", text):
        raise argparse.ArgumentTypeError(f"expected START:END, got {text!r}")
    return [float(bound) if bound else None for bound in text.split(":")]


def main(arguments: list[str] | None = None) -> None:
    """Convert one file. It takes the options of the original program that recipes use."""
    parser = argparse.ArgumentParser("sph2pipe", description="Convert SPHERE to 16-bit WAV.")
    parser.add_argument("-f", choices=("wav", "rif"), required=True, help="the output format")
    parser.add_argument("-p", action="store_true", help="write 16-bit PCM, as is always done")
    parser.add_argument("-c", type=int, choices=(1, 2), help="write only this channel")
    ranges = parser.add_mutually_exclusive_group()
    ranges.add_argument("-t", type=_parse_range, help="write only START:END, in seconds")
    ranges.add_argument("-s", type=_parse_range, help="write only START:END, in samples")
    parser.add_argument("input", type=Path)
    parser.add_argument("output", type=Path, nargs="?", help="the default is standard output")
    options = parser.parse_intermixed_args(arguments)
    try:
        channels, sample_rate = read_sphere(options.input.read_bytes())
        if options.c and len(channels) > 1:  # The original program ignores -c for a mono file.
            channels = [channels[options.c - 1]]
        scale = sample_rate if options.t else 1
        start, end = (int(b * scale) if b else None for b in options.t or options.s or (0, 0))
        if start and start > len(channels[0]):
            raise ValueError(f"the range starts at sample {start}, of {len(channels[0])}")
        wav = _encode_wav([channel[start:end] for channel in channels], sample_rate)
        if options.output:
            options.output.write_bytes(wav)
        else:
            sys.stdout.buffer.write(wav)
    except (OSError, ValueError) as error:
        sys.exit(f"sph2pipe: {options.input}: {error}")


if __name__ == "__main__":
    main()
