import sys

import pytest
from hypothesis import HealthCheck, settings

import chainer_compat

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def enabled():
    """Patch this process. That cannot be undone, so the tests that ask for it run last."""
    chainer_compat.enable()


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    hook = sys.modules.get("chainer_compat.legacy.importing.finder")
    if hook and hook._Finder in sys.meta_path:
        raise pytest.UsageError("a test file calls enable() at import; use the fixture `enabled`")
    items.sort(key=lambda item: "enabled" in item.fixturenames)
