import random

import numpy as np
import pytest
import torch

from chainer_compat.core.rng import get_generator_state, set_generator_state


def draw_number(generator):
    if isinstance(generator, torch.Generator):
        return torch.rand((), generator=generator).item()
    return generator.random()


@pytest.mark.parametrize(
    "generator",
    [random.Random(), np.random.RandomState(), np.random.default_rng(), torch.Generator()],
)
def test_set_generator_state_repeats_draws(generator):
    state = get_generator_state(generator)
    expected = draw_number(generator)
    set_generator_state(generator, state)
    assert draw_number(generator) == expected != draw_number(generator)
