import os

import pytest


@pytest.fixture(scope="session", autouse=True)
def isolate_compilation_cache(tmp_path_factory):
    """One empty cache for the run, which its workers and subprocesses share."""
    root = tmp_path_factory.getbasetemp()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(
            "BAYES_METATENSOR_CACHE", str(root.parent if "PYTEST_XDIST_WORKER" in os.environ else root)
        )
        yield
