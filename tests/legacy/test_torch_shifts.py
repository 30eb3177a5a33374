"""`observe_lr` and the shift extensions with torch optimizers."""

import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from chainer_compat import torch_resume, torch_snapshot
from chainer_compat.porting import NoamOpt
from tests.legacy.torch_trainers import (
    Regressor,
    get_log_values,
    get_weights,
    make_trainer,
    make_updater,
)
from tests.training.recipe import chainer

pytestmark = pytest.mark.usefixtures("enabled")

STEP_COUNT = 6
SHIFTS = [
    ("ExponentialShift", 0.7),
    ("ExponentialShift", 0.5, 0.3, 0.05),
    ("InverseShift", 0.3, 0.75),
    ("LinearShift", (0.2, 0.01), (1, 4)),
    ("MultistepShift", 0.5, [2, 4], None),
    ("MultistepShift", 0.5, [2, 4], 0.3),
    ("PolynomialShift", 0.5, 8),
    ("StepShift", 0.3, 2),
    ("WarmupShift", 0, 3, 0.2),
    ("WarmupShift", None, 3, 0.2),
]


def make_shift(shift, attribute="lr"):
    return getattr(chainer.training.extensions, shift[0])(attribute, *shift[1:])


def make_adam(model):
    groups = [
        {"params": model.hidden.parameters(), "weight_decay": 0},
        {"params": model.output.parameters(), "lr": 0.025},
    ]
    return torch.optim.Adam(groups, lr=0.1, weight_decay=0.5)


def make_shifted_trainer(output_directory, extensions, make_optimizer=make_adam):
    model = Regressor()
    updater = make_updater(make_optimizer(model), model=model)
    trainer = make_trainer(updater, output_directory, (STEP_COUNT, "iteration"))
    trainer.extend(chainer.training.extensions.observe_lr(), trigger=(1, "iteration"))
    for extension in extensions:
        trainer.extend(extension)
    return trainer


def train(*args):
    trainer = make_shifted_trainer(*args)
    trainer.run()
    return trainer


def get_group_values(trainer, key):
    return [group[key] for group in trainer.updater.get_optimizer("main").param_groups]


@pytest.mark.parametrize("shift", SHIFTS, ids=str)
def test_shift_matches_chainer_optimizer_and_keeps_group_ratio(tmp_path, shift):
    optimizer = chainer.optimizers.SGD(0.1).setup(chainer.Chain())
    updater = make_updater(optimizer, update_core=lambda: None)
    reference = make_trainer(updater, tmp_path, (STEP_COUNT, "iteration"))
    reference.extend(chainer.training.extensions.observe_lr(), trigger=(1, "iteration"))
    reference.extend(make_shift(shift))
    reference.run()
    trainer = train(tmp_path, [make_shift(shift)])
    assert get_log_values(trainer, "lr") == get_log_values(reference, "lr")
    assert get_group_values(trainer, "lr") == [optimizer.lr, optimizer.lr / 4]
    assert {type(rate) for rate in get_group_values(trainer, "lr")} == {float}
    assert not hasattr(trainer.updater.get_optimizer("main"), "lr")


@pytest.mark.parametrize(
    ("attribute", "key", "expected"),
    [
        ("alpha", "lr", [0.1 / 64, 0.025 / 64]),
        ("beta1", "betas", [(0.9 / 64, 0.999)] * 2),
        ("eps", "eps", [1e-8 / 64] * 2),
        ("weight_decay", "weight_decay", [0, 0.5 / 64]),
    ],
)
def test_shift_sets_hyperparameter_of_all_groups(tmp_path, attribute, key, expected):
    trainer = train(tmp_path, [make_shift(("ExponentialShift", 0.5), attribute)])
    assert get_group_values(trainer, key) == expected


def test_shift_updates_tensor_rate_in_place(tmp_path):
    rate, shift = torch.tensor(0.25), make_shift(("ExponentialShift", 0.5))
    trainer = train(tmp_path, [shift], lambda model: torch.optim.Adam(model.parameters(), rate))
    assert get_group_values(trainer, "lr")[0] is rate
    assert rate == 0.25 / 64


def test_second_shift_keeps_group_ratio_after_warmup_from_zero(tmp_path):
    shifts = [("WarmupShift", 0, 2, 0.2), ("LinearShift", (0.2, 0.4), (2, 4))]
    assert get_group_values(train(tmp_path, map(make_shift, shifts)), "lr") == [0.4, 0.1]


def test_shift_scales_group_added_during_training(tmp_path):
    def add_group(trainer):
        if trainer.updater.iteration == 5:
            group = {"params": torch.nn.Parameter(torch.ones(1)), "lr": 0.1}
            trainer.updater.get_optimizer("main").add_param_group(group)

    trainer = train(tmp_path, [make_shift(("ExponentialShift", 0.5)), add_group])
    assert get_group_values(trainer, "lr") == [0.1 / 64, 0.025 / 64, 0.05]


def test_shift_subclass_sets_groups_from_its_own_call(tmp_path):
    class Halving(chainer.training.extensions.ExponentialShift):
        def __call__(self, trainer):
            self._update_value(self._get_optimizer(trainer), self._init / 2)

    assert get_group_values(train(tmp_path, [Halving("lr", 1)]), "lr") == [0.05, 0.0125]


def test_shift_also_sets_attribute_of_hand_adapted_optimizer(tmp_path):
    trainer = make_shifted_trainer(tmp_path, [make_shift(("ExponentialShift", 0.5))])
    optimizer = trainer.updater.get_optimizer("main")
    optimizer.target = chainer.Chain()
    trainer.run()
    assert optimizer.lr == get_group_values(trainer, "lr")[0] == 0.1 / 64


def test_noam_wrapper_has_shifted_factor_and_observed_rate(tmp_path):
    shift = make_shift(("ExponentialShift", 0.5), "factor")
    trainer = train(tmp_path, [shift], lambda model: NoamOpt(4, 1.0, 10, make_adam(model)))
    assert trainer.updater.get_optimizer("main").factor == 1 / 64
    assert get_log_values(trainer, "lr")[0] == 4**-0.5 * 10**-1.5


@settings(max_examples=15)
@given(
    shifts=st.lists(st.sampled_from(SHIFTS), min_size=1, max_size=2),
    steps=st.sets(st.integers(1, STEP_COUNT - 1), min_size=1, max_size=2),
    period=st.integers(1, 2),
    method=st.sampled_from(["torch", "npz", "autoload"]),
    resumes_first=st.booleans(),
)
def test_shifts_resume_exactly(shifts, steps, period, method, resumes_first):
    def run(output_directory, stop, step=None):
        def resume():
            load = torch_resume if method == "torch" else chainer.serializers.load_npz
            if step and method != "autoload":
                load(output_directory / f"snapshot_iter_{step}", trainer)

        trainer = make_shifted_trainer(output_directory, [])
        trainer.stop_trigger.period = stop
        if resumes_first:
            resume()
        for shift in shifts:
            trainer.extend(make_shift(shift), trigger=(period, "iteration"))
        snapshot = chainer.training.extensions.snapshot(autoload=method == "autoload")
        if method == "torch":
            snapshot = torch_snapshot(filename="snapshot_iter_{.updater.iteration}")
        trainer.extend(snapshot, trigger=(stop, "iteration"))
        if not resumes_first:
            resume()
        trainer.run()
        rates = get_log_values(trainer, "lr"), get_group_values(trainer, "lr")
        return get_weights(trainer.updater.model), rates

    with tempfile.TemporaryDirectory() as directory:
        expected = run(Path(directory, "uninterrupted"), STEP_COUNT)
        for step, stop in zip([None, *sorted(steps)], [*sorted(steps), STEP_COUNT], strict=True):
            actual = run(Path(directory, "resumed"), stop, step)
        assert actual == expected
