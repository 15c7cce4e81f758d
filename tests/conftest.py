import gc
import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

from .support.overheads import seed, trim_overheads

# Repeatable by default. HYPOTHESIS_PROFILE=explore draws new and more examples.
_COMMON = {"deadline": None, "suppress_health_check": list(HealthCheck), "print_blob": True}
settings.register_profile("seeded", derandomize=True, database=None, **_COMMON)
settings.register_profile("explore", max_examples=1500, derandomize=False, **_COMMON)
# For `make gpu-check`, where shrinking a failure would compile kernel after kernel.
settings.register_profile(
    "evidence", settings.get_profile("seeded"), phases=[Phase.explicit, Phase.generate]
)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "seeded"))

# Each edit of the CPU kernel makes new builds, which should not pile up in the user's cache.
os.environ.setdefault("FLASH_ATTN_FUNC_CACHE_DIR", str(Path(__file__).parents[1] / "build/kernels"))
# A test of a GPU kernel has to meet its faults, which the probe would hide behind a fallback.
os.environ.setdefault("FLASH_ATTN_FUNC_PROBE", "0")

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
trim_overheads()


def pytest_collection_modifyitems(items):
    """Triton's tests on the CPU are the longest, and start processes of their own. At the front,
    they neither end the run nor get shared between workers."""

    def goes_first(item):
        return item.path.parent.name == "triton" and not item.get_closest_marker("gpu")

    items.sort(key=goes_first, reverse=True)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("torchscript") and not hasattr(getattr(torch, "jit", None), "trace"):
        pytest.skip("needs TorchScript, which this torch has dropped")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_teardown(item):
    """A fault on the device would fail every later test, so have xdist start a new worker."""
    if "PYTEST_XDIST_WORKER" in os.environ and torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            os._exit(1)


@pytest.fixture(scope="session", autouse=True)
def _imports_are_no_garbage():
    """Each full collection would take a second to walk what the test files import."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(autouse=True)
def _seed():
    seed(0)


@pytest.fixture
def nan_allocations():
    """torch.empty gives NaN, which exposes any element that a kernel leaves unwritten."""
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(before)


@pytest.fixture
def without_native_cpu(monkeypatch):
    """The automatic choice is that of a machine with no compiler."""
    monkeypatch.setenv("FLASH_ATTN_FUNC_NATIVE_CPU", "0")


@pytest.fixture(params=["native_cpu", "fallbacks"])
def on_each_cpu_path(request):
    if request.param == "fallbacks":
        request.getfixturevalue("without_native_cpu")
