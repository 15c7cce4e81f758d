"""New processes that are forked from a server, which has made torch's slow imports once."""

import multiprocessing.forkserver
import os
import runpy
import sys
import tempfile
from pathlib import Path
from subprocess import CompletedProcess
from unittest import mock

import torch

ROOT = Path(__file__).parents[2]
_UNPATCHED_ENVIRONMENT = dict(os.environ)


def warm_context():
    """Its processes start with `preloaded.py` imported, and nothing of the package."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([f"{__package__}.preloaded"])
    # The server outlives the test that starts it, and so must not inherit that test's variables.
    environment = _UNPATCHED_ENVIRONMENT | {"PYTHONPATH": str(ROOT)}
    with mock.patch.dict(os.environ, environment, clear=True):
        multiprocessing.forkserver.ensure_running()
    return context


def script_environment():
    return os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}


def run_forked(*arguments, cwd=None):
    """As `run_python`, and seconds sooner, for a test that is not about what gets imported."""
    done = forked_python(*arguments, cwd=cwd)
    assert done.returncode == 0, done.stderr
    return done.stdout


def forked_python(*arguments, cwd=None):
    """Takes a script, `-c` or `-m`, and its arguments, as Python does."""
    with tempfile.TemporaryDirectory() as folder:
        streams = Path(folder, "stdout"), Path(folder, "stderr")
        start = list(map(str, arguments)), cwd or os.getcwd(), script_environment(), streams
        process = warm_context().Process(target=_run_as_main, args=start)
        process.start()
        process.join()
        return CompletedProcess(arguments, process.exitcode, *(s.read_text() for s in streams))


def _run_as_main(arguments, cwd, environment, streams):
    for descriptor, path in enumerate(streams, start=1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), descriptor)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    torch.set_num_threads(1)
    match arguments:
        case ["-c", code, *options]:
            sys.argv = ["-c", *options]
            exec(code, {"__name__": "__main__"})
        case ["-m", module, *options]:
            sys.argv = [module, *options]
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case [script, *_]:
            sys.argv = arguments
            sys.path.insert(0, os.path.dirname(script))
            runpy.run_path(script, run_name="__main__")
