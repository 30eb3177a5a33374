import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from chainer_compat.porting import get_std_opt
from tests.originals import load_espnet_module


def run_steps(model, optimizer, step_count):
    for _ in range(step_count):
        model(torch.ones(3)).pow(2).sum().backward()
        optimizer.step()
        optimizer.zero_grad()


@settings(max_examples=20)
@given(st.integers(1, 512), st.integers(1, 9), st.floats(0.1, 10), st.integers(0, 9), st.booleans())
def test_state_dict_is_interchangeable_with_espnet(
    size, warmup, factor, step_count, loads_into_upstream
):
    get_upstream_opt = load_espnet_module("nets.pytorch_backend.transformer.optimizer").get_std_opt
    make_source, make_target = (
        (get_std_opt, get_upstream_opt) if loads_into_upstream else (get_upstream_opt, get_std_opt)
    )
    torch.manual_seed(0)
    model = torch.nn.Linear(3, 2)
    optimizer = make_source(model.parameters(), size, warmup, factor)
    run_steps(model, optimizer, step_count)
    model_copy = copy.deepcopy(model)
    resumed = make_target(model_copy.parameters(), 7, 7, 7)
    resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    run_steps(model, optimizer, 5)
    run_steps(model_copy, resumed, 5)
    assert torch.equal(model.weight, model_copy.weight)
    assert optimizer.rate() == resumed.rate() == resumed.param_groups[0]["lr"]


def test_momentum_updates_layer_without_gradient():
    model = torch.nn.Linear(3, 2)
    optimizer = get_std_opt(model, 4, 2, 1.0)
    run_steps(model, optimizer, 1)
    before = model.weight.clone()
    optimizer.step()
    assert not torch.equal(model.weight, before)


def test_load_state_dict_rejects_other_optimizer_state():
    optimizer = get_std_opt(torch.nn.Linear(3, 2), 4, 2, 1.0)
    assert optimizer.rate() == 0
    with pytest.raises(ValueError, match="not the state of a Noam optimizer"):
        optimizer.load_state_dict(optimizer.optimizer.state_dict())
