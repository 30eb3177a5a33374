import json
import re

import pytest

from chainer_compat.porting import Experiment


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("backend", "chainer"),
        ("opt", "lamb"),
        ("ngpu", 4),
        ("train_dtype", "O1"),
        ("num_spkrs", 2),
        ("grad_noise", True),
        ("freeze_mods", ["enc."]),
        ("model_module", "espnet.nets.pytorch_backend.e2e_asr_transducer:E2E"),
        ("model_module", "torch.nn:Linear"),
    ],
)
def test_experiment_rejects_unsupported_option_by_name(tmp_path, name, value):
    (tmp_path / "model.json").write_text(json.dumps([10, 9, {name: value}]))
    with pytest.raises(ValueError, match=re.escape(f"{name}={value!r}") + ".*call resume_loop"):
        Experiment(tmp_path / "snapshot.ep.1")


def test_experiment_rejects_language_model_config(tmp_path):
    (tmp_path / "model.json").write_text(json.dumps({"layer": 2}))
    with pytest.raises(ValueError, match=r"not written by asr_train\.py"):
        Experiment(tmp_path / "snapshot.ep.1")


def test_experiment_validates_overrides(tmp_path):
    (tmp_path / "model.json").write_text(json.dumps([10, 9, {"ngpu": 0}]))
    with pytest.raises(ValueError, match=r"cannot override \['gpus'\]"):
        Experiment(tmp_path / "snapshot.ep.1", gpus=1)
    with pytest.raises(ValueError, match="ngpu=2"):
        Experiment(tmp_path / "snapshot.ep.1", ngpu=2)
