"""Runs the tests that need a GPU until they end or the time does."""

import importlib.util
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

LEFT_OUT = "Left out:"
_ROOT = Path(__file__).parents[2]
_SECONDS_TO_SUM_UP = 10  # between the interrupt and the kill, in which pytest prints its failures
_OUTCOME = re.compile(r"(?:^|\s)(PASSED|FAILED|ERROR)\s")


def _command(workers, test_seconds, more):
    command = [sys.executable, "-m", "pytest", "-m", "gpu", "-v", "-rN", "--tb=short", "--color=no"]
    command += ["--continue-on-collection-errors", "-p", f"{__package__}.missing_packages"]
    if workers > 1 and importlib.util.find_spec("xdist"):  # which also replaces one that crashes
        command += [f"--numprocesses={workers}", "--max-worker-restart=1000"]
        if importlib.util.find_spec("pytest_timeout"):
            command += [f"--timeout={test_seconds}", "--timeout-method=thread"]
    return command + more


def run_tests(log, workers, test_seconds, deadline, more):
    """The fields of one result. pytest writes a line to `log` as each test ends."""
    seconds = deadline - time.monotonic() - _SECONDS_TO_SUM_UP
    if seconds <= 0:
        return {"status": "unfinished", "detail": "no time was left for them"}
    settings = {"HYPOTHESIS_PROFILE": "evidence", "HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
    with log.open("w") as output:
        pytest = subprocess.Popen(
            _command(workers, test_seconds, more),
            cwd=_ROOT,
            env=os.environ | settings,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    try:
        status = "ok" if pytest.wait(seconds) == 0 else "FAILED"
    except subprocess.TimeoutExpired:
        status = "unfinished"
        os.killpg(pytest.pid, signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            pytest.wait(_SECONDS_TO_SUM_UP)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(pytest.pid, signal.SIGKILL)
    lines = log.read_text(errors="replace").splitlines()
    outcomes = [(found[1], line) for line in lines if (found := _OUTCOME.search(line))]
    failed = [line.strip() for outcome, line in outcomes if outcome != "PASSED"]
    summary = f"{len(outcomes) - len(failed)} passed and {len(failed)} failed; see {log.name}"
    left_out = [line for line in lines if line.startswith(LEFT_OUT)]
    detail = "\n".join([summary, *failed, *left_out])
    return {"status": "FAILED" if failed else status, "detail": detail}
