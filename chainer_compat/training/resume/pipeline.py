"""The steps of a resume, which `torch_resume`, `load_npz` and `--auto-resume` share."""

from typing import TYPE_CHECKING

from chainer_compat.training.resume import validate
from chainer_compat.training.resume.apply import PendingResume
from chainer_compat.training.resume.budget import restore_budget
from chainer_compat.training.resume.migration import migrate_snapshot
from chainer_compat.training.resume.plan import build_plan
from chainer_compat.training.snapshot.reader import Snapshot
from chainer_compat.training.trainer_protocol import TrainerAdapter

if TYPE_CHECKING:
    from chainer_compat.training.state.torch_state import TorchState


def resume_trainer(
    adapter: TrainerAdapter, snapshot: Snapshot, torch_state: "TorchState | None"
) -> PendingResume:
    """Migrate `snapshot`, build the plan, validate it, and apply its first phase.

    Args:
        adapter: The trainer to resume.
        snapshot: The file that `Snapshot.read` has read.
        torch_state: The updater's torch objects, or None if it has none.

    Returns:
        The object that applies the second phase when `Trainer.run` starts.

    Raises:
        ValueError: `snapshot` does not fit the trainer, which is then unchanged.
    """
    validate.check_is_snapshot(snapshot)
    validate.check_backend(adapter, snapshot, torch_state)
    try:
        plan = build_plan(adapter, migrate_snapshot(snapshot))
        with restore_budget(adapter.get_iterators(), plan.snapshot):
            validate.check_compatibility(adapter, plan.snapshot)
            pending = PendingResume(adapter, plan, torch_state if snapshot.contents else None)
            pending.load_trainer()
    except KeyError as error:
        raise ValueError(f"cannot resume from {snapshot}: it lacks {error}") from None
    except ValueError as error:
        raise ValueError(f"cannot resume from {snapshot}: {error}") from None
    except (OverflowError, RuntimeError, TypeError) as error:
        raise ValueError(f"cannot resume from {snapshot}: {error}") from error
    return pending
