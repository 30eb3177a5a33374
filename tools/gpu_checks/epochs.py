"""Whole epochs of AISHELL's upstream transformer, conformer and RNN in ESPnet 0.9.6.

The corpus is random, with AISHELL's lengths, feature width and vocabulary size. An epoch includes
validation and snapshots but no plots. Each ratio is ESPnet's time (`--keep all`) over the row's.
"""

import contextlib
import json
import statistics
from argparse import Namespace
from functools import partial
from itertools import pairwise
from pathlib import Path

from tests.legacy import recipes
from tools.gpu_checks.cases import run_cases

_NETS = "--model-module espnet.nets.pytorch_backend"
_TRANSFORMER = (
    "--elayers 12 --eunits 2048 --dlayers 6 --dunits 2048 --adim 256 --aheads 4 --lsm-weight 0.1 "
    "--batch-size 32 --maxlen-in 512 --accum-grad 2 --dropout-rate 0.1 "
    "--transformer-length-normalized-loss false"
)
_CONFORMER = (
    f"{_NETS}.e2e_asr_conformer:E2E --transformer-encoder-pos-enc-layer-type rel_pos "
    "--transformer-encoder-selfattn-layer-type rel_selfattn --macaron-style true "
    "--use-cnn-module true --cnn-module-kernel 15"
)
_RNN = (
    "--etype vggblstm --elayers 3 --eunits 1024 --eprojs 1024 --subsample 1_2_2_1_1 --dlayers 2 "
    "--dunits 1024 --adim 1024 --aconv-chans 10 --aconv-filts 100 --batch-size 30"
)
_TINY = "--elayers 1 --eunits 8 --dlayers 1 --dunits 8 --adim 8 --batch-size 2"
# By name: a key of `recipes.TRAINERS`, and further options.
MODELS = {
    "transformer": ("asr_transformer", _TRANSFORMER),
    "conformer": ("asr_transformer", f"{_TRANSFORMER} {_CONFORMER}"),
    "RNN": ("asr_rnn", _RNN),
}
# By name: the flags of `chainer-compat run`, and the trainer's options. The baseline comes first.
VARIANTS = {
    "ESPnet": ("--keep all", ""),
    "ESPnet, 2 workers": ("--keep all", "--n-iter-processes 2"),
    "ours": ("", ""),
    "ours, 2 workers": ("", "--n-iter-processes 2"),
    "ours, --tf32": ("--tf32", ""),
    "ours, O1": ("", "--train-dtype O1"),
    "ours, --deterministic": ("--deterministic", ""),
}
SPEC_AUGMENT = """process:
  - {type: time_warp, max_time_warp: 5, inplace: true, mode: PIL}
  - {type: freq_mask, F: 30, n_mask: 2, inplace: true, replace_with_zero: false}
  - {type: time_mask, T: 40, n_mask: 2, inplace: true, replace_with_zero: false}
"""
EPOCH_COUNT = 2


def run_check(directory: Path, options: Namespace) -> list[str]:
    utterance_count = 8 if options.tiny else 1600
    recipes.write_corpora(
        directory,
        [("train", utterance_count), ("valid", utterance_count // 8)],
        frames=(200, 700),
        features=83,
        tokens=recipes.TOKENS if options.tiny else [f"t{index}" for index in range(4230)],
        token_counts=(8, 22),
    )
    (directory / "specaug.yaml").write_text(SPEC_AUGMENT)
    baselines: dict[str, tuple[float, float]] = {}

    def compare(model: str, variant: str) -> str:
        times = time_epoch(directory, model, variant, options)
        epoch, update = times
        base_epoch, base_update = baselines.setdefault(model, times)
        return (
            f"epoch {epoch:.2f} s ({base_epoch / epoch:.2f}x), "
            f"update {update * 1000:.0f} ms ({base_update / update:.2f}x)"
        )

    variants = [name for name in VARIANTS if options.gpu_count or "O1" not in name]
    cases = {f"{m}, {v}": partial(compare, m, v) for m in MODELS for v in variants}
    return run_cases(cases, options.match)


def time_epoch(data: Path, model: str, variant: str, options: Namespace) -> tuple[float, float]:
    """Return the seconds of the last epoch, and of the median update in it."""
    (trainer, model_options), (flags, variant_options) = MODELS[model], VARIANTS[variant]
    output_directory = data / f"{model}-{list(VARIANTS).index(variant)}"
    line = (
        f"{model_options} {_TINY if options.tiny else ''} {variant_options} --patience 0 "
        f"--ngpu {options.gpu_count} --epochs {EPOCH_COUNT} --report-interval-iters 1 "
        "--preprocess-conf {data}/specaug.yaml --num-save-attention 0 --num-save-ctc 0"
    )
    with contextlib.closing(recipes.EspnetServer(data, "0.9.6", flags.split())) as espnet:
        espnet.train(trainer, output_directory, line)
    log = json.loads((output_directory / "log").read_text())
    ends = [entry["elapsed_time"] for entry in log if entry["epoch"] >= EPOCH_COUNT - 1]
    snapshots = [output_directory / f"snapshot.ep.{n}" for n in (EPOCH_COUNT - 1, EPOCH_COUNT)]
    start, end = (snapshot.stat().st_mtime for snapshot in snapshots)
    for path in [*snapshots, *output_directory.glob("*.best")]:
        path.unlink()
    return end - start, statistics.median(later - earlier for earlier, later in pairwise(ends))
