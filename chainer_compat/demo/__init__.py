"""One small recipe written twice, as a worked example of a port.

`with_chainer` trains it as ESPnet1 would, and `without_chainer` in a plain PyTorch loop.
"""
