"""Every change to another package: the patches of libraries, and ESPnet's replacements."""

import os

from chainer_compat.legacy.importing import finder

__all__ = ["enable"]


def enable(**options: object) -> None:
    """Patch old Chainer and ESPnet1 code to run, and replace ESPnet's data loading and snapshots.

    Call `enable` at the top of the program. Modules that are already loaded are patched now, and
    the others when they are imported. Code that a fork has edited is not replaced.

    Args:
        **options: The flags of `chainer-compat run`, as keywords. They apply to this process and
            its child processes. An omitted option keeps its current value.

    Example:
        chainer_compat.enable(legacy_budget=True, keep=["snapshots"])
    """
    if options:
        from chainer_compat.legacy.options import KEEP, to_variables
        from chainer_compat.legacy.replacement.install import check_not_replaced

        variables = to_variables(options)
        check_not_replaced(KEEP.parse(variables.get(KEEP.variable, "")))
        os.environ.update(variables)
    finder.install_import_hook()
    # Under `setup` alone, only a process that runs a recipe or imports Chainer gets this patch.
    finder.register_patches([("torch", "patches.torch_loading.patch_torch_load")])
