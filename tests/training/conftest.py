import pytest

from tests.training import recipe


@pytest.fixture(scope="session", autouse=True)
def enable_patches(enabled):
    pass


@pytest.fixture(scope="session")
def uninterrupted_run(enabled, tmp_path_factory):
    """A finished run; tests must not modify its output directory."""
    return recipe.train(tmp_path_factory.mktemp("uninterrupted"))
