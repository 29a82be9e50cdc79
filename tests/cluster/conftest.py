import os

import pytest


@pytest.fixture(scope="session", autouse=True)
def _loopback_only():
    if not os.environ.get("DRAFTSMITH_TEST_ISOLATED"):
        pytest.skip(
            "these start real listeners, so they need the network namespace that tests/cluster/isolated makes on Linux"
        )
