import pytest

from chainer_compat.training.auto_resume.settings_diff import describe_differences


@pytest.mark.parametrize(
    ("saved", "current", "is_same"),
    [
        ({"epochs": 9}, {"epochs": 20}, True),
        ({"epochs": 9}, {"epochs": 5}, True),
        ({"trainer": {"max_epochs": 9, "num_workers": 0}}, {"trainer": {"max_epochs": 20}}, True),
        ({"limit": float("nan")}, {"limit": float("nan")}, True),
        ({"epochs": 9}, {"epochs": 2}, False),
        ({"decay": {"epochs": 9}}, {"decay": {"epochs": 20}}, False),
        ({"warmup_epochs": 1}, {"warmup_epochs": 2}, False),
        ({"log": True}, {"log": False}, False),
        ({"rank": 8}, {"rank": 4}, False),
        ({}, {"dropout": 0.1}, False),
        ({"steps": ["warp"]}, {"steps": ["warp", "mask"]}, False),
    ],
)
def test_config_change_is_ignored_only_if_weights_at_epoch_3_are_unaffected(
    saved, current, is_same
):
    assert (describe_differences({"--conf": saved}, {"--conf": current}, epoch=3) == []) == is_same
