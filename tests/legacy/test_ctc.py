"""With warpctc, an utterance too short for its text contributes nothing, and is logged once."""

import importlib
import json
import math
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import chainer_compat
from chainer_compat.legacy.patches import short_utterances
from chainer_compat.training.snapshot.schema import FORMAT_VERSION_KEY, METADATA_KEY
from tests.legacy import recipes
from tests.legacy.isolation import run_isolated  # noqa: F401
from tests.releases import install_release


def compute_losses(directory, ctc_type):
    """Return the loss and the gradient of two utterances, of which the second is too short."""
    sys.path.insert(0, str(directory))
    chainer_compat.enable()
    torch.manual_seed(0)
    ctc = importlib.import_module("espnet.nets.pytorch_backend.ctc").CTC(5, 3, 0.0, **ctc_type)
    states = torch.randn(2, 6, 3, requires_grad=True)
    labels = torch.tensor([[1, 2, -1], [3, 3, 4]])
    loss = ctc(states, torch.tensor([6, 3]), labels)
    loss.backward()
    first_only_loss = ctc(states[:1], torch.tensor([6]), labels[:1])
    return loss.item(), first_only_loss.item(), states.grad.abs().sum((1, 2)).tolist()


@pytest.mark.parametrize("ctc_type", [{}, {"ctc_type": "warpctc"}])
@pytest.mark.parametrize("version", ["0.8.0", "0.9.6", "0.10.6"])
def test_warpctc_ignores_short_utterance(run_isolated, version, ctc_type):  # noqa: F811
    loss, first_only_loss, (first, second) = run_isolated(
        compute_losses, install_release(version), ctc_type
    )
    assert loss == pytest.approx(first_only_loss / 2)
    assert first > second == 0


def test_builtin_keeps_infinite_loss(run_isolated):  # noqa: F811
    assert (
        run_isolated(compute_losses, install_release("0.9.6"), {"ctc_type": "builtin"})[0]
        == math.inf
    )


def compute_unreduced_scale(directory, ctc_type, torch_version):
    """Return the ratio of the per-utterance losses' sum to the reduced loss, for 3 utterances."""
    sys.path.insert(0, str(directory))
    chainer_compat.enable(torch_version=torch_version)
    ctc_class = importlib.import_module("espnet.nets.pytorch_backend.ctc").CTC
    reduced, unreduced = (ctc_class(5, 3, 0.0, ctc_type, reduce) for reduce in (True, False))
    unreduced.load_state_dict(reduced.state_dict())
    batch = torch.randn(3, 6, 3), torch.tensor([6, 6, 5]), torch.tensor([[1, 2], [3, 4], [2, 2]])
    return (unreduced(*batch).sum() / reduced(*batch)).item()


@pytest.mark.parametrize(
    ("version", "ctc_type", "torch_version", "expected"),
    [
        ("0.8.0", "warpctc", None, 3),
        ("0.8.0", "warpctc", "1.4", 1),
        ("0.9.6", "warpctc", None, 3),
        ("0.9.6", "warpctc", "1.7", 1),
        ("0.9.6", "builtin", None, 1),
        ("0.10.6", "warpctc", None, 1),
        ("0.10.6", "warpctc", "1.4", 3),
    ],
)
def test_unreduced_loss_has_scale_of_recipe_torch_version(
    run_isolated,  # noqa: F811
    version,
    ctc_type,
    torch_version,
    expected,
):
    scale = run_isolated(compute_unreduced_scale, install_release(version), ctc_type, torch_version)
    assert scale == pytest.approx(expected)


def test_multi_speaker_run_of_format_version_2_keeps_builtin_scale(corpora, tmp_path):
    server = recipes.EspnetServer(corpora, "0.9.6")

    def train(name, options):
        options += " --num-save-attention 0 --report-interval-iters 5"
        server.train("asr_mix", tmp_path / name, options)
        return recipes.read_log(tmp_path / name)

    # Version 2 gave `--ctc_type warpctc` the losses of `builtin`.
    expected = train("old", "--ctc_type builtin")
    snapshot = torch.load(tmp_path / "old/snapshot.ep.1")
    metadata = json.loads(snapshot["trainer"][METADATA_KEY])
    del metadata["keeps_builtin_ctc"]
    snapshot["trainer"] |= {FORMAT_VERSION_KEY: 2, METADATA_KEY: json.dumps(metadata)}
    torch.save(snapshot, tmp_path / "version_2")
    train("second", f"--epochs 2 --resume {tmp_path}/version_2")
    resumed = train("third", f"--resume {tmp_path}/second/snapshot.ep.2")
    new = train("new", "--epochs 1")
    server.close()
    assert resumed == expected
    assert new[0]["main/loss_ctc"] > 3 * expected[0]["main/loss_ctc"]  # The batch size is 4.


@given(st.lists(st.tuples(st.integers(1, 8), st.lists(st.integers(1, 2), max_size=6)), min_size=1))
def test_short_rows_are_those_with_infinite_loss(rows):
    labels = [torch.tensor(row, dtype=torch.long) for _, row in rows]
    lengths = torch.tensor([count for count, _ in rows]), torch.tensor(list(map(len, labels)))
    log_probs = torch.zeros(8, len(rows), 3).log_softmax(2)
    losses = torch.nn.functional.ctc_loss(log_probs, torch.cat(labels), *lengths, reduction="none")
    expected = sorted(row for row, loss in zip(rows, losses, strict=True) if loss.isinf())
    for targets in (torch.cat(labels), torch.nn.utils.rnn.pad_sequence(labels, batch_first=True)):
        found = short_utterances._find_short_rows(targets, *lengths)
        assert sorted((n, list(key)) for key, counts in found.items() for n in counts) == expected


@pytest.mark.parametrize("flags", [(), ("--keep", "all")], ids=["replaced", "kept"])
def test_asr_train_updates_and_logs_each_short_utterance_once(corpora, tmp_path, flags):
    options = "--epochs 2 --accum-grad 5 --n-iter-processes 1 --num-save-attention 0"
    options += " --report-interval-iters 1"
    short_ids = []
    for split in ("train", "valid"):
        entries = json.loads((corpora / f"asr_{split}.json").read_text())["utts"]
        by_length = sorted(entries, key=lambda uttid: entries[uttid]["input"][0]["shape"][0])
        short_id, long_id = by_length[0], by_length[-1]
        # The longest utterance has the same text, and enough frames for it.
        count = entries[short_id]["input"][0]["shape"][0] + 1
        token_ids = [str(2 + (index + len(short_ids)) % 3) for index in range(count)]
        for uttid in (short_id, long_id):
            entries[uttid]["output"][0].update(tokenid=" ".join(token_ids), shape=[count, 9])
        (tmp_path / f"{split}.json").write_text(json.dumps({"utts": entries}))
        options += f" --{split}-json {tmp_path}/{split}.json"
        short_ids.append(short_id)
    server = recipes.EspnetServer(corpora, "0.9.6", flags)
    output = server.train("asr_rnn", tmp_path, options)
    server.close()
    assert [line.split("'")[1] for line in output.splitlines() if "too short" in line] == short_ids
    assert "grad norm is nan" not in output
    assert all(math.isfinite(e["validation/main/loss_ctc"]) for e in recipes.read_log(tmp_path))
