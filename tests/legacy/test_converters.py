"""Each upstream converter gives the same batches when they are read directly into padded form."""

import subprocess
import sys

import pytest
import torch
from espnet.nets.pytorch_backend import nets_utils

from chainer_compat import LoadInputsAndTargets, Transform
from chainer_compat.legacy.known_versions import load_version_tables
from chainer_compat.legacy.parts import converters
from chainer_compat.legacy.parts.reading import ZippingLoadInputsAndTargets
from tests.corpus.support import assert_same, load_converters, make_task_batch
from tests.upstream_versions import PYPI_VERSIONS, get_upstream_tree

RECORD_PAD_LIST, *TRAINERS = converters.REPLACEMENTS
# By trainer and class: the converter's arguments, the streams, and the reader's options.
CASES = {
    ("asr", "CustomConverter"): ((2, torch.float16), (1, 1), {}),
    ("asr", "CustomConverterMulEnc"): ((), (2, 1), {}),
    ("asr_mix", "CustomConverter"): ((2,), (1, 2), {}),
    ("st", "CustomConverter"): ((2, torch.float32, True), (1, 2), {}),
    ("mt", "CustomConverter"): ((), (0, 2), {"mode": "mt"}),
    ("tts", "CustomConverter"): ((), (2, 1), {"mode": "tts", "use_second_target": True}),
    ("vc", "CustomConverter"): ((), (1, 1), {"mode": "vc", "use_speaker_embedding": True}),
}
VERSIONS = [
    pytest.param(trainer, version, id=f"{trainer.module}.{trainer.title} {version}")
    for trainer in TRAINERS
    for version in load_version_tables()["converters"][trainer.module][trainer.title].values()
    if version in PYPI_VERSIONS
]


def load_before_and_after(trainer, version):
    """Return the converters of `trainer` in `version`, before and after the replacement."""
    path = get_upstream_tree(version) / f"{trainer.module.replace('.', '/')}.py"
    before, after = load_converters(path), load_converters(path)
    RECORD_PAD_LIST.install(nets_utils, version)
    trainer.install(after, version)
    return before, after


@pytest.mark.parametrize(("trainer", "version"), VERSIONS)
def test_patched_converter_matches_original_of_each_release(tmp_path, trainer, version):
    task, name = trainer.module.rpartition(".")[2], trainer.title.partition(".")[0]
    arguments, streams, options = CASES[task, name]
    if (task, version) == ("st", "0.6.0.post1"):
        arguments = arguments[:2]  # This version cannot return the transcripts.
    batch = make_task_batch(tmp_path, *streams, **options)
    is_zipped = PYPI_VERSIONS.index(version) < PYPI_VERSIONS.index("0.9.0")
    load = (ZippingLoadInputsAndTargets if is_zipped else LoadInputsAndTargets)(**options)
    before, after = (
        getattr(item, name)(*arguments) for item in load_before_and_after(trainer, version)
    )
    before.ignore_id = after.ignore_id = -7
    expected = before([load(batch)], "cpu")
    assert_same(after([load(batch)], "cpu"), expected)
    if hasattr(after, "load_and_convert"):
        assert_same(Transform(after, load)(batch), expected)


def test_load_and_convert_respects_subclass_and_patched_pad_list(tmp_path):
    batch, load = make_task_batch(tmp_path, 1, 1), LoadInputsAndTargets()
    _, module = load_before_and_after(TRAINERS[0], "0.6.1")

    class Subclass(module.CustomConverter):
        def __call__(self, batch):
            return "the subclass's"

    assert Transform(Subclass(), load)(batch) == "the subclass's"
    module.pad_list = lambda xs, value: torch.zeros(1)
    assert Transform(module.CustomConverter(), load)(batch)[0].tolist() == [0]


def test_pad_list_preserves_gradients_dtypes_and_pad_values():
    _, module = load_before_and_after(TRAINERS[0], "0.6.1")
    xs = [torch.ones(3, 2), torch.ones(1, 2)]
    for item, pad_value in (
        (xs, 0),
        (xs, -1),
        ([x.double() for x in xs], 0),
        ([xs[0], xs[1].T], 0),
    ):
        assert_same(module.pad_list(item, pad_value), nets_utils.pad_list(item, pad_value))
    assert module.pad_list([x.requires_grad_() for x in xs], 0).requires_grad


def test_enable_patches_installed_trainers():
    code = (
        "import chainer_compat, importlib; chainer_compat.enable()\n"
        "for task in 'asr', 'st', 'mt', 'tts', 'vc':\n"
        "    module = importlib.import_module(f'espnet.{task}.pytorch_backend.{task}')\n"
        "    assert 'load_and_convert' in vars(module.CustomConverter), task\n"
        "    assert module.pad_list.__wrapped__, task\n"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
