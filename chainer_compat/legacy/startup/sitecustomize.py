"""Run by every Python under `chainer-compat run`, so it must parse in Python 2 as well."""

import os
import sys


def _run_shadowed_sitecustomize():
    # type: () -> None
    directory = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [path for path in sys.path if os.path.abspath(path) != directory]
    this_module = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if getattr(error, "name", "sitecustomize") != "sitecustomize":
            raise
    finally:
        # The import that is running this file requires an entry in `sys.modules`.
        sys.modules.setdefault("sitecustomize", this_module)
        _enable_if_installed()


def _enable_if_installed():
    # type: () -> None
    if sys.version_info < (3, 12):  # noqa: UP036
        return
    try:
        from chainer_compat.legacy import enable
    except ImportError:  # This Python belongs to another environment.
        return
    enable()


_run_shadowed_sitecustomize()
