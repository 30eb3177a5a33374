import pytest
import torch

from tests.distributed.launch import launch_job


@pytest.mark.parametrize(("sharding", "rank_count"), [("distributed", 3), ("sampler", 2)])
def test_resume_after_killed_rank_matches_uninterrupted_weights(sharding, rank_count, tmp_path):
    reference, interrupted = tmp_path / "reference", tmp_path / "interrupted"
    result = launch_job(rank_count, "training_job", sharding, reference, 0)
    assert result.returncode == 0, result.stderr

    assert "SIGKILL" in launch_job(rank_count, "training_job", sharding, interrupted, 10).stderr
    assert not list(interrupted.glob("weights.*"))
    result = launch_job(
        rank_count, "training_job", sharding, interrupted, 0, interrupted / "snapshot.iter.8"
    )
    assert result.returncode == 0, result.stderr

    assert " reset" not in result.stderr

    expected = torch.load(reference / "weights.0")
    for rank in range(rank_count):
        weights = torch.load(interrupted / f"weights.{rank}")
        torch.testing.assert_close(weights, expected, rtol=0, atol=0)
