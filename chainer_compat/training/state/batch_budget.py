"""The batch budget of this process, which `resume/budget.py` sets and a snapshot records."""

_legacy_budget = True


def get_legacy_budget() -> bool:
    """Return the `legacy_budget` that `make_batchset` is called with."""
    return _legacy_budget


def set_legacy_budget(legacy_budget: bool) -> None:
    global _legacy_budget
    _legacy_budget = legacy_budget
