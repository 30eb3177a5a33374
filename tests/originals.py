"""ESPnet's own code, as an oracle that `chainer_compat.enable()` has not redirected."""

import functools
import importlib.metadata
import types


@functools.cache
def load_espnet_module(name):
    """Run the installed source of a module, such as "utils.io_utils", under a private name."""
    path = importlib.metadata.distribution("espnet").locate_file(
        f"espnet/{name.replace('.', '/')}.py"
    )
    module = types.ModuleType(f"original_espnet.{name}")
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module
