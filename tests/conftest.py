import gc
import os
from pathlib import Path

import pytest
from hypothesis import settings
from installing import SitePackages

from gridarena.evaluator.devices import has_gpu

os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# Kept between runs, so that the kernels are compiled once, and apart from the user's own cache.
os.environ.setdefault("GRIDARENA_CACHE", str(Path(__file__).parent.parent / ".pytest_cache" / "gridarena"))

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A file's tests run in one process, and so do all that share the scored cohort, which is slow to make."""
    for item in items:
        item.add_marker(pytest.mark.xdist_group("cohort" if "scored_cohort" in item.fixturenames else item.path.stem))


def pytest_collection_finish():
    gc.freeze()  # Or every full collection walks through all of torch.


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not (has_gpu() and torch.cuda.is_available()):
            pytest.skip("needs a CUDA GPU")


@pytest.fixture(scope="session")
def real_checkpoints():
    """A directory of files that real users saved, with an expected.json."""
    directory = os.environ.get("GRIDARENA_TEST_CHECKPOINTS")
    if not directory:
        pytest.skip("GRIDARENA_TEST_CHECKPOINTS is not set")
    return Path(directory)


@pytest.fixture
def python_site(tmp_path):
    return SitePackages(tmp_path)
