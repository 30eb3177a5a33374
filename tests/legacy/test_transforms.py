"""Under `enable()`, preprocessing has the checkout's results, with unedited steps replaced."""

import pickle
import random
import subprocess
import sys
import types

import numpy as np
import pytest
import torch

import chainer_compat
from chainer_compat.preprocess.step import PreprocessStep
from tests.legacy.isolation import run_isolated  # noqa: F401
from tests.legacy.recipes import (
    RUN_COMMAND,
    build_command_line,
    build_environment,
    serialize_weights,
)
from tests.legacy.test_forks import make_fork
from tests.preprocess.support import ESPNET_SPEC_AUGMENT, compute_cmvn_statistics, make_features
from tests.upstream_versions import get_upstream_tree, list_upstream_versions

# ruff: noqa: F811

SPEC_AUGMENT, TRANSFORMATION = "transform/spec_augment.py", "transform/transformation.py"
IMPORTS = "from espnet.transform import add_deltas, functional, spec_augment, transformation"
STEPS = [{"type": "delta"}, *ESPNET_SPEC_AUGMENT]


def compare_transformations(tree, steps, customize=""):
    """Assert the original's results, and return the indices of the `steps` that are kept."""
    sys.path[:0] = [str(tree)] if tree else []
    chainer_compat.enable()
    from espnet.transform import transformation

    exec(f"{IMPORTS}\n{customize}", {})
    original = types.ModuleType("original")
    exec(transformation.__loader__.get_source(transformation.__name__), vars(original))
    original.import_alias = transformation.import_alias
    batches = []
    for module in (original, transformation):
        transform = module.Transformation({"process": steps})
        random.seed(0)
        np.random.seed(0)
        batch = transform([make_features(frames, 33) for frames in (90, 60, 50)], train=True)
        batches.append(np.concatenate(batch))
    np.testing.assert_allclose(*batches, atol=1e-4)
    assert type(pickle.loads(pickle.dumps(transform))) is type(transform)
    return [
        index for index, step in transform.functions.items() if not isinstance(step, PreprocessStep)
    ]


@pytest.mark.parametrize("version", list_upstream_versions("transforms"))
def test_transformation_matches_upstream_version(run_isolated, version):
    cmvn = {
        "type": "cmvn",
        "stats": {None: compute_cmvn_statistics(make_features(40, 33))},
        "norm_vars": True,
    }
    steps = [cmvn | {"reverse": True}, cmvn, *STEPS, {"type": "spec_augment", "max_time_warp": 9}]
    # That version undoes the mean and the variance in the wrong order, and a recipe keeps that.
    assert run_isolated(compare_transformations, get_upstream_tree(version), steps) == (
        [0] if version == "0.6.0.post1" else []
    )


@pytest.mark.parametrize(
    ("edit", "kept"),
    [
        ((SPEC_AUGMENT, "mask_end += t_zero", "mask_end += t_zero + 3"), [3]),
        ((SPEC_AUGMENT, "import BICUBIC", "import NEAREST as BICUBIC"), [1]),
        (("transform/functional.py", "func(x, **", "func(x + 1, **"), [1, 2, 3]),
        ((TRANSFORMATION, "add_deltas:AddDeltas", "cmvn:UtteranceCMVN"), []),
        ((TRANSFORMATION, "if is_batch:", "if is_batch and xs.pop() is not None:"), [0, 1, 2, 3]),
    ],
)
def test_edited_step_is_kept(run_isolated, tmp_path, edit, kept):
    assert run_isolated(compare_transformations, make_fork(tmp_path, edit), STEPS) == kept


def test_new_step_type_works_with_replaced_steps(run_isolated, tmp_path):
    subclass = "class Flip(FuncTrans):\n    _func = numpy.flipud\n\n\nclass SpecAugment("
    alias = 'import_alias = dict(flip="espnet.transform.spec_augment:Flip",'
    edits = (
        (SPEC_AUGMENT, "class SpecAugment(", subclass),
        (TRANSFORMATION, "import_alias = dict(", alias),
    )
    steps = [*STEPS[:2], {"type": "flip"}, *STEPS[2:]]
    assert run_isolated(compare_transformations, make_fork(tmp_path, *edits), steps) == [2]


@pytest.mark.parametrize(
    ("customize", "kept"),
    [
        ("add_deltas.delta = lambda feat, window: -feat", [0]),
        ("spec_augment.TimeWarp._func = lambda x, max_time_warp, inplace, mode: x / 2", [1]),
        ("spec_augment.TimeMask.__call__ = lambda self, x, train: x[1:]", [3]),
        ("functional.FuncTrans.__call__ = lambda self, x: x + 1", [1, 2, 3]),
        ("transformation.import_alias['delta'] = 'espnet.transform.cmvn:UtteranceCMVN'", []),
    ],
)
def test_monkeypatched_step_is_kept(run_isolated, customize, kept):
    assert run_isolated(compare_transformations, None, STEPS, customize) == kept


def get_old_librosa_flags(tree):
    sys.path.insert(0, str(tree))
    chainer_compat.enable()
    from espnet.transform.transformation import Transformation

    fbank = {"type": "fbank", "fs": 8000, "n_mels": 9, "n_fft": 255, "n_shift": 80}
    steps = Transformation({"process": [{"type": "speed_perturbation"}, fbank]}).functions
    return {step.old_librosa for step in steps.values()}


@pytest.mark.parametrize("version", ["0.6.0.post1", "0.10.6", "202310"])
def test_steps_follow_librosa_of_checkouts_year(run_isolated, version):
    assert run_isolated(get_old_librosa_flags, get_upstream_tree(version)) == {
        version.startswith("0.")
    }


def test_resume_from_snapshot_version_1_keeps_espnets_rounding(espnet, tmp_path):
    """Such runs preprocessed with ESPnet's own code, as one with `--keep transforms` does."""
    options = "--preprocess-conf {data}/specaug.yaml --num-save-attention 0 --num-save-ctc 0"
    first_run = tmp_path / "first"
    program, arguments = build_command_line(
        "asr_transformer", espnet.corpus_directory, first_run, options
    )
    command = [*RUN_COMMAND, "--keep", "transforms", sys.executable, "-m", f"espnet.bin.{program}"]
    subprocess.run(
        [*command, *arguments], env=build_environment(espnet.corpus_directory), check=True
    )
    snapshot = torch.load(first_run / "snapshot.ep.1")
    snapshot["trainer"]["chainer_compat/format_version"] = 1
    torch.save(snapshot, first_run / "snapshot.ep.1")
    for source, run_name in [("first/snapshot.ep.1", "second"), ("second/snapshot.ep.2", "third")]:
        espnet.train(
            "asr_transformer", tmp_path / run_name, f"{options} --resume {tmp_path / source}"
        )
        final_models = [
            torch.load(run / "snapshot.ep.3")["model"] for run in (first_run, tmp_path / run_name)
        ]
        assert serialize_weights(final_models[0]) == serialize_weights(final_models[1])
