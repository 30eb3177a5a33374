"""The utterances of a data.json, indexed in flat arrays and read from the file on demand."""

from chainer_compat.corpus.manifest.mapping import Manifest, load_manifest

__all__ = ["Manifest", "load_manifest"]
