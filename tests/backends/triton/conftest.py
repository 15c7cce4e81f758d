"""Decides where each test here runs.

Triton reads TRITON_INTERPRET once, on import, and the dry run replaces its driver. So a test with
the `device` fixture runs in an interpreter process when that is "cpu", and a test with the
`compiler` or the `executor` fixture in a process for each. Their other arguments must be plain
parameters.
"""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest

from ...support.forking import warm_context
from . import processes
from .guards import guard_zones


@pytest.fixture(scope="session")
def _workers():
    """Each starts when it is first given a test."""
    pytest.importorskip("triton", minversion="3.3")
    # A warm process has imported Triton, so it cannot interpret.
    fresh, warm = multiprocessing.get_context("spawn"), warm_context()
    with (
        ProcessPoolExecutor(1, fresh, processes.start_interpreter) as interpreter,
        ProcessPoolExecutor(1, warm, processes.start_compiler) as compiler,
        ProcessPoolExecutor(1, warm, processes.start_executor) as executor,
    ):
        yield {"device": interpreter, "compiler": compiler, "executor": executor}


@pytest.fixture(
    params=[pytest.param("cpu", id="interpreted"), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def device(request, _workers):
    return request.param


@pytest.fixture
def compiler(_workers):
    """Use it through `pytest.mark.usefixtures`."""


@pytest.fixture
def executor(_workers):
    """As `compiler`, for tests that use `execution.executed`."""
    pytest.importorskip("ttsem")
    pytest.importorskip("triton", minversion="3.8")  # older ones print what ttsem cannot read


def pytest_pyfunc_call(pyfuncitem):
    fixtures = pyfuncitem.funcargs
    kinds = fixtures.keys() & {"device", "compiler", "executor"}
    if not kinds:
        return None
    arguments = pyfuncitem.callspec.params if hasattr(pyfuncitem, "callspec") else {}
    if fixtures.get("device") == "cuda":
        with guard_zones():
            pyfuncitem.obj(**arguments)
        return True
    worker = fixtures["_workers"][kinds.pop()]
    name = pyfuncitem.module.__name__, pyfuncitem.originalname
    if failure := worker.submit(processes.run_test, *name, arguments).result():
        pytest.fail(failure, pytrace=False)
    return True
