"""The fallback losses for native packages, compared with sums over every alignment path."""

import itertools
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from chainer_compat.legacy.fallbacks.warpctc_pytorch import CTCLoss
from chainer_compat.legacy.fallbacks.warprnnt_pytorch import RNNTLoss, rnnt_loss

VOCABULARY_SIZE = 4
BATCHES = st.lists(
    st.tuples(st.integers(1, 4), st.lists(st.integers(1, VOCABULARY_SIZE - 1), max_size=3)),
    min_size=1,
    max_size=3,
)


def make_logits(*shape):
    generator = torch.Generator().manual_seed(0)
    return (3 * torch.randn(*shape, generator=generator, dtype=torch.double)).requires_grad_()


def to_int32(values):
    return torch.tensor(values, dtype=torch.int32)


def make_transducer_inputs(batch, padding=0):
    frames, lengths = [count for count, _ in batch], [len(labels) for _, labels in batch]
    padded = [labels + [padding] * (max(lengths) - len(labels)) for _, labels in batch]
    acts = make_logits(len(batch), max(frames), max(lengths) + 1, VOCABULARY_SIZE)
    return acts, to_int32(padded), to_int32(frames), to_int32(lengths)


def sum_transducer_paths(acts, frames, labels, fastemit=0.0):
    log_probs, paths = acts.log_softmax(-1), []
    for emitted_at in itertools.combinations_with_replacement(range(frames), len(labels)):
        emissions = sum(log_probs[t, u, labels[u]] for u, t in enumerate(emitted_at))
        blanks = sum(log_probs[t, sum(e <= t for e in emitted_at), 0] for t in range(frames))
        boost = fastemit * (emissions - emissions.detach()) if labels else 0
        paths.append(blanks + emissions + boost)
    return -torch.stack(paths).logsumexp(0)


def sum_ctc_paths(acts, frames, labels):
    log_probs = acts.log_softmax(-1)
    paths = [
        log_probs[range(frames), path].sum()
        for path in itertools.product(range(VOCABULARY_SIZE), repeat=frames)
        if [token for token, _ in itertools.groupby(path) if token] == labels
    ]
    return -torch.stack(paths).logsumexp(0) if paths else 0 * acts.sum()


def assert_values_and_gradients_close(actual, expected, acts):
    weights = torch.arange(1.0, len(expected) + 1, dtype=torch.double)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(x, acts, weights) for x in (actual, expected)))


@settings(max_examples=40)
@given(BATCHES, st.sampled_from([0.0, 0.3]), st.sampled_from([0, -1]))
def test_transducer_loss_and_gradients_match_path_sum(batch, fastemit, padding):
    acts, *arguments = make_transducer_inputs(batch, padding)
    expected = [sum_transducer_paths(acts[i], *batch[i], fastemit) for i in range(len(batch))]
    actual = rnnt_loss(acts, *arguments, reduction="none", fastemit_lambda=fastemit)
    assert_values_and_gradients_close(actual, torch.stack(expected), acts)


def test_transducer_supports_reductions_and_nonzero_blank():
    acts, labels, *lengths = make_transducer_inputs([(3, [1, 2]), (2, [3])])
    losses = RNNTLoss(reduction="none")(acts, labels, *lengths)
    total = RNNTLoss(reduction="sum")(acts, labels, *lengths)
    total /= 2  # As ESPnet does.
    torch.testing.assert_close(total, losses.mean()[None])
    torch.testing.assert_close(RNNTLoss(blank=3)(acts.roll(-1, 3), labels - 1, *lengths), total)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_transducer_keeps_precision_for_long_utterance(dtype):
    frames, count = 300, 40
    acts = make_logits(1, frames, count + 1, VOCABULARY_SIZE).detach().to(dtype).requires_grad_()
    labels = np.random.default_rng(0).integers(1, VOCABULARY_SIZE, count)
    log_probs = acts.detach()[0].double().log_softmax(-1).numpy()
    alpha = np.full((frames + 1, count + 2), -np.inf)
    alpha[0, 0] = 0
    for t, u in itertools.product(range(frames), range(count + 1)):
        alpha[t + 1, u] = np.logaddexp(alpha[t + 1, u], alpha[t, u] + log_probs[t, u, 0])
        if u < count:
            step = alpha[t, u] + log_probs[t, u, labels[u]]
            alpha[t, u + 1] = np.logaddexp(alpha[t, u + 1], step)
    loss = rnnt_loss(acts, to_int32(labels[None]), to_int32([frames]), to_int32([count]))
    loss.backward()
    assert loss.item() == pytest.approx(-alpha[frames, count], rel=1e-6)
    assert acts.grad.isfinite().all() and acts.grad.sum(-1).abs().max() < 1e-2


def test_transducer_sums_remaining_paths_if_blank_is_masked():
    acts, *arguments = make_transducer_inputs([(3, [1, 2])])
    masked = acts.index_put(
        (to_int32(0), to_int32(0), to_int32(0), to_int32(0)), acts.new_tensor(-np.inf)
    )
    expected = sum_transducer_paths(masked[0], 3, [1, 2])
    assert rnnt_loss(masked, *arguments).item() == pytest.approx(expected.item())


def test_transducer_rejects_out_of_range_lengths():
    acts, labels, frames, lengths = make_transducer_inputs([(3, [1, 2])])
    for invalid_lengths in [(frames + 1, lengths), (frames * 0, lengths), (frames, lengths + 1)]:
        with pytest.raises(ValueError, match="1 to 3 frames and 0 to 2 labels"):
            rnnt_loss(acts, labels, *invalid_lengths)
    with pytest.raises(ValueError, match="expected shapes"):
        rnnt_loss(acts[0], labels, frames, lengths)


@settings(max_examples=30)
@given(BATCHES)
def test_ctc_loss_and_gradients_match_path_sum(batch):
    frames, labels = zip(*batch, strict=True)
    acts = make_logits(max(frames), len(batch), VOCABULARY_SIZE)
    arguments = (
        to_int32([*itertools.chain(*labels)]),
        to_int32(frames),
        to_int32([*map(len, labels)]),
    )
    expected = torch.stack([sum_ctc_paths(acts[:, i], *batch[i]) for i in range(len(batch))])
    for options, count in [({}, 1), ({"size_average": True}, len(batch))]:
        torch.testing.assert_close(
            CTCLoss(**options)(acts, *arguments), expected.sum()[None] / count
        )
    by_frame = CTCLoss(size_average=True, length_average=True)(acts, *arguments)
    torch.testing.assert_close(by_frame, expected.sum()[None] / sum(frames))
    assert_values_and_gradients_close(CTCLoss(reduce=False)(acts, *arguments)[:, 0], expected, acts)


def run_python(script, directory):
    script = f"import chainer_compat; chainer_compat.enable()\n{script}"
    subprocess.run([sys.executable, "-c", script], cwd=directory, check=True)


def test_loadable_original_takes_precedence_and_chainer_ctc_matches_chainer(tmp_path):
    (tmp_path / "warprnnt_pytorch.py").write_text("original = True")
    (tmp_path / "warpctc_pytorch.py").write_text("raise OSError('libcudart.so.9.0')")
    (tmp_path / "chainer_ctc").mkdir()
    script = """
import chainer, chainer.functions as F, numpy as np, warpctc_pytorch, warprnnt_pytorch
from chainer_ctc.warpctc import ctc
assert warprnnt_pytorch.original and warpctc_pytorch.CTCLoss
x = chainer.Variable(np.random.default_rng(0).normal(size=(6, 2, 5)).astype("f"))
labels, frames = np.array([[1, 1, 3], [4, 2, 0]], "i"), np.array([6, 4], "i")
actual = ctc(x, [6, 4], [labels[0], labels[1, :2]])
label_counts = np.int32([3, 2])
expected = F.connectionist_temporal_classification(F.separate(x), labels, 0, frames, label_counts)
assert actual.shape == (1,) and np.allclose(actual.array, expected.array)
assert np.allclose(*(chainer.grad([3 * y], [x])[0].array for y in (actual[0], expected)), atol=1e-5)
"""
    run_python(script, tmp_path)
