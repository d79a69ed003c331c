"""Settings for the tests and the documentation's examples."""

import gc
import os

if "PYTEST_XDIST_WORKER" in os.environ:  # the workers already use all cores
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

# The workers' glibc keeps freed arrays for the next test, instead of faulting their pages in anew.
os.environ.setdefault("MALLOC_MMAP_THRESHOLD_", str(2**25))
os.environ.setdefault("MALLOC_TRIM_THRESHOLD_", str(2**27))

import matplotlib
import pytest
from hypothesis import HealthCheck, settings

gc.set_threshold(100_000)
matplotlib.use("agg")
settings.register_profile(
    "quick", max_examples=12, deadline=None, derandomize=True, database=None,
    suppress_health_check=list(HealthCheck),
)  # fmt: skip
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
