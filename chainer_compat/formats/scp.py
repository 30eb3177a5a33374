"""Kaldi script files: lines of `key feat`."""

import codecs
import os
from collections.abc import Iterator

from chainer_compat.formats.errors import CorpusError, MissingKeyError
from chainer_compat.formats.feat_syntax import MAX_FEAT_LENGTH
from chainer_compat.formats.key_index import KeyIndex
from chainer_compat.formats.sources import FileSource


def scan_scp(file: FileSource) -> Iterator[tuple[str, tuple[int, int]]]:
    with open(file.descriptor, "rb", closefd=False) as lines:
        end = lines.seek(3 if file.peek(0, 3) == codecs.BOM_UTF8 else 0)
        line_number = 0
        while line := lines.readline(MAX_FEAT_LENGTH):
            line_number += 1
            end += len(line)
            fields = line.split(None, 1)
            if len(fields) == 1 or len(line) == MAX_FEAT_LENGTH or 0 in line:
                raise CorpusError(f"line {line_number} of the scp is not KEY FEAT in UTF-8")
            if fields:
                yield os.fsdecode(fields[0]), (end - len(fields[1]), len(fields[1]))


def read_feat(file: FileSource, index: KeyIndex, key: str) -> str:
    span = index.get(key)
    if span is None:
        raise MissingKeyError.from_key(key)
    feat = file.peek(*span)
    file.check_unchanged()
    return os.fsdecode(feat.strip())
