"""`chainer-compat install-chainer`."""


def install_chainer() -> None:
    """Install Chainer 7.8.1 into this environment, with pip or uv.

    A plain `pip install chainer` fails with today's setuptools. This builds it in isolation with
    an older one, and downgrades nothing. It requires torch 2.10 or later.

    \b
    Example:
      chainer-compat install-chainer
    """
    from chainer_compat.legacy.setup import installer

    installer.install_chainer()
    installer.check_chainer()
    print(f"Chainer {installer.CHAINER_VERSION} is installed.")
    print("Call chainer_compat.enable() before importing it, or use `chainer-compat run`.")
