"""What can be tested of `--deterministic`, `--tf32` and `tools/gpu` without a GPU."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import ctc_loss

from chainer_compat.legacy.patches.torch_determinism import compute_ctc_loss_on_cpu
from tests.legacy.recipes import RUN_COMMAND, build_environment


@given(
    seed=st.integers(0, 2**16),
    vocabulary_size=st.integers(2, 12),
    is_blank_last=st.booleans(),
    is_padded=st.booleans(),
    reduction=st.sampled_from(["none", "sum", "mean"]),
)
def test_ctc_loss_on_merged_columns_equals_torch(
    seed, vocabulary_size, is_blank_last, is_padded, reduction
):
    generator = torch.Generator().manual_seed(seed)
    logits = torch.randn(8, 3, vocabulary_size, generator=generator, dtype=torch.float64)
    logits.requires_grad_()
    input_lengths = torch.randint(1, 9, [3], generator=generator)
    target_lengths = torch.randint(0, 5, [3], generator=generator)
    targets = torch.randint(vocabulary_size - 1, [3, 4], generator=generator) + (not is_blank_last)
    is_label = torch.arange(4) < target_lengths[:, None]
    targets = targets.where(is_label, -1) if is_padded else targets[is_label]
    blank = vocabulary_size - 1 if is_blank_last else 0
    arguments = (targets, input_lengths, target_lengths, blank, reduction, True)

    expected = ctc_loss(logits.log_softmax(2), *arguments)
    actual = compute_ctc_loss_on_cpu(ctc_loss, logits.log_softmax(2), *arguments)
    torch.testing.assert_close(actual, expected)
    gradients = [torch.autograd.grad(loss.sum(), logits) for loss in (actual, expected)]
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize(
    ("flag", "expected"),
    [("--deterministic", "True False False"), ("--tf32", "False True True")],
)
def test_flag_configures_torch_in_an_old_recipe(tmp_path, flag, expected):
    script = (
        "import espnet, torch; print(torch.are_deterministic_algorithms_enabled(), "
        "torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32)"
    )
    command = [*RUN_COMMAND, flag, sys.executable, "-c", script]
    output = subprocess.check_output(command, env=build_environment(tmp_path, "0.8.0"), text=True)
    assert output.strip() == expected


def test_gpu_checks_pass_on_the_cpu():
    cases = r"num_workers=2|0\.8\.0 tts_tacotron2|^conformer, ours$"
    command = [sys.executable, "-m", "tools.gpu_checks", "--tiny", "--match", cases]
    variables = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    output = subprocess.check_output(
        command, cwd=Path(__file__).parents[2], env=variables, text=True
    )
    assert output.count(": passed") == 2 and "conformer, ours: epoch" in output
