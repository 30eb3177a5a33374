"""Runs ESPnet's own `Transformation` for the tests, under any Python from 3.7 on.

Requests and replies are pickles on the standard streams. Only calls that crash are patched.
"""

import io
import pickle
import random
import sys
import traceback
import types

import numpy as np


def encode_array(x):
    """NumPy 1 cannot unpickle the arrays of NumPy 2."""
    file = io.BytesIO()
    np.save(file, x)
    return file.getvalue()


def decode_array(contents):
    return np.load(io.BytesIO(contents))


def run_transform(transform, xs, uttids, kwargs, seed):
    """Return the encoded results and the next draw of each global generator."""
    random.seed(seed)
    np.random.seed(seed)
    xs = [decode_array(x) for x in xs]
    results = transform(xs, uttids, **kwargs)
    draws = random.random(), np.random.random()
    return [encode_array(x) for x in results], draws


def patch_crashes():
    import librosa
    import scipy

    mel, resample = librosa.filters.mel, librosa.resample
    librosa.filters.mel = lambda *args, **kwargs: mel(
        **dict(zip(("sr", "n_fft", "n_mels", "fmin", "fmax"), args)),  # noqa: B905
        **kwargs,
    )
    librosa.resample = lambda y, old, new, **kwargs: resample(
        y, orig_sr=old, target_sr=new, **kwargs
    )
    # librosa 0.7 rejects one channel of a multichannel recording, which is not contiguous.
    stft = librosa.stft
    librosa.stft = lambda y, **kwargs: stft(np.ascontiguousarray(y), **kwargs)
    scipy.convolve = np.convolve


def serve_requests(tree):
    # Old releases' `espnet/__init__.py` needs pkg_resources.
    sys.modules["espnet"] = types.ModuleType("espnet")
    sys.modules["espnet"].__path__ = [tree + "/espnet"]
    patch_crashes()
    from espnet.transform.transformation import Transformation

    while sys.stdin.buffer.peek(1):
        config, *request = pickle.load(sys.stdin.buffer)
        try:
            transform = Transformation(config)
            for step in transform.functions.values():
                vars(step).setdefault("accept_uttid", False)
                if hasattr(step, "state"):
                    step.state = np.random
            reply = run_transform(transform, *request)
        except Exception:
            reply = traceback.format_exc()
        pickle.dump(reply, sys.stdout.buffer, protocol=4)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    serve_requests(sys.argv[1])
