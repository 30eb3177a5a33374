import torch.distributed as dist
from torch.testing._internal.distributed import fake_pg  # noqa: F401 (adds the backend)

from tests.loader.support import make_loader


def test_restarted_job_ignores_peer_states_of_previous_attempt(monkeypatch):
    store = dist.HashStore()  # torchrun's store also persists across restarts.

    def has_peer_states(attempt, rank):
        monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", str(attempt))
        dist.init_process_group("fake", rank=rank, world_size=2, store=store)
        try:
            return make_loader().state_dict()["peers"] is not None
        finally:
            dist.destroy_process_group()

    assert [has_peer_states(0, rank) for rank in (1, 0)] == [False, True]
    assert not has_peer_states(1, rank=0)
