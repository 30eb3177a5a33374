import importlib.metadata
import os
import sys

import pytest

from tests.preprocess.oracle import Oracle
from tests.releases import install_release

# A Python 3.7 as `results_of_2020.py` describes. It adds randomized cases to the stored results.
PYTHON_OF_2020 = os.environ.get("PYTHON_OF_2020")
ORACLES = ["installed", "0.6.2", *(["0.9.6 as in 2020"] if PYTHON_OF_2020 else [])]


@pytest.fixture(scope="package", params=ORACLES)
def espnet(request):
    if request.param == "installed":
        tree = importlib.metadata.distribution("espnet").locate_file("")
        oracle = Oracle(sys.executable, tree, is_old=False)
    elif request.param == "0.6.2":
        oracle = Oracle(sys.executable, install_release("0.6.2"), is_old=True)
    else:
        oracle = Oracle(
            PYTHON_OF_2020, install_release("0.9.6"), is_old=False, has_old_librosa=True
        )
    with oracle.process:
        yield oracle
