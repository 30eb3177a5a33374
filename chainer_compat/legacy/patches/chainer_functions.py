"""Chainer's functions that broke between its versions 6 and 7, or on NumPy 2."""

from typing import Any

import numpy as np

from chainer_compat.legacy.patching import Method, wrap_method


def patch_functions(chainer: Any) -> None:
    wrap_method(chainer.function_node, "_extract_apply_in_data", _accept_variable)
    chainer.distributions.Categorical.log_prob = _compute_log_prob


def _accept_variable(extract: Method, inputs: Any) -> Any:
    # Chainer 6 treated one Variable as a list of its rows, as in `concat` and `pad_sequence`.
    return extract(tuple(inputs))


def _compute_log_prob(categorical: Any, x: Any) -> Any:
    # The original adds a list to the result of `np.meshgrid`, which is now a tuple.
    from chainer import as_array

    batch = np.indices(categorical.batch_shape)
    return categorical.log_p[(*batch, as_array(x).astype(np.int32))]
