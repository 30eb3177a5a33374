import pytest

from tests.legacy import recipes


@pytest.fixture(scope="session")
def corpora(tmp_path_factory):
    directory = tmp_path_factory.mktemp("corpora")
    recipes.write_corpora(directory)
    return directory


@pytest.fixture(scope="session")
def espnet(corpora):
    server = recipes.EspnetServer(corpora)
    yield server
    server.close()
