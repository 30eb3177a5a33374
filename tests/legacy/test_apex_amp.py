"""The fallback for `apex.amp`, on the CPU. `tools/gpu` runs it in ESPnet's trainers."""

import copy
import subprocess
import sys

import pytest
import torch

from chainer_compat.legacy.fallbacks import apex_amp as amp
from tests.legacy.recipes import RUN_COMMAND

INPUTS = torch.arange(12.0).reshape(3, 4) / 64


def make_model(opt_level="O1"):
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 2)
    return amp.initialize(model, torch.optim.Adam(model.parameters()), opt_level=opt_level)


def run_backward(model, optimizer, factor=0.01):
    with amp.scale_loss(model(INPUTS).float().sum() * factor, optimizer) as scaled_loss:
        scaled_loss.backward()


def get_loss_scale(optimizer):
    return optimizer.state_dict()["loss_scaler"]["scale"]


def test_o1_computes_in_float16_and_keeps_float32_weights():
    model, _ = make_model()
    assert (model(INPUTS).dtype, model.weight.dtype) == (torch.float16, torch.float32)
    with pytest.raises(RuntimeError, match="shapes"):
        model(INPUTS.T)
    assert not torch.is_autocast_enabled("cpu")


def test_scale_loss_accumulates_unscaled_gradients():
    model, optimizer = make_model()
    run_backward(model, optimizer)
    run_backward(model, optimizer)
    expected = 0.02 * INPUTS.sum(0).expand(2, 4)
    torch.testing.assert_close(model.weight.grad, expected, rtol=2e-3, atol=0)


def test_overflow_skips_the_update_and_halves_the_loss_scale():
    model, optimizer = make_model()
    weights = copy.deepcopy(model.state_dict())
    run_backward(model, optimizer, factor=1000)
    run_backward(model, optimizer)
    torch.nn.utils.clip_grad_value_(model.parameters(), 1)
    optimizer.step()
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    assert get_loss_scale(optimizer) == 2**15 and not optimizer.state

    optimizer.zero_grad()
    run_backward(model, optimizer)
    optimizer.step()
    assert not torch.equal(model.weight, weights["weight"])


def test_optimizer_state_restores_the_loss_scale():
    model, optimizer = make_model()
    run_backward(model, optimizer, factor=1000)
    state = optimizer.state_dict()
    model, optimizer = make_model()
    assert get_loss_scale(optimizer) == 2**16
    optimizer.load_state_dict(state)
    run_backward(model, optimizer)
    assert get_loss_scale(optimizer) == 2**15


def test_o0_computes_in_float32():
    model, optimizer = make_model("O0")
    run_backward(model, optimizer, factor=1e6)
    assert model(INPUTS).dtype == torch.float32
    assert model.bias.grad.tolist() == [3e6, 3e6]


@pytest.mark.parametrize("opt_level", ["O2", "O3"])
def test_initialize_rejects_levels_with_float16_weights(opt_level):
    with pytest.raises(ValueError, match=f"opt_level '{opt_level}'.*--train-dtype O1"):
        make_model(opt_level)


def test_registered_float_function_runs_in_float32():
    class Loss:
        def multiply(self, matrix):
            return matrix @ matrix.T

    amp.register_float_function(Loss, "multiply")
    with torch.autocast("cpu", torch.float16):
        assert Loss().multiply(INPUTS.half()).dtype == torch.float32


@pytest.mark.parametrize("installed", [None, "__init__.py", "amp.py"])
def test_apex_amp_is_provided_only_beside_espnet_and_only_if_absent(tmp_path, installed):
    if installed:
        (tmp_path / "apex").mkdir()
        for name in {"__init__.py", installed}:
            (tmp_path / "apex" / name).touch()
    script = (
        "import importlib.util; print(bool(importlib.util.find_spec('apex')))\n"
        "import espnet; from apex import amp; print(hasattr(amp, 'scale_loss'))"
    )
    output = subprocess.check_output(
        [*RUN_COMMAND, sys.executable, "-c", script], cwd=tmp_path, text=True
    )
    assert output.split() == [str(bool(installed)), str(installed != "amp.py")]
