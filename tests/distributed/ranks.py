"""A group of gloo processes on loopback that stays up and runs one function after another."""

import faulthandler
import functools
import importlib
import inspect
import multiprocessing.connection
import os
import sys
import time
import traceback
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from ..support.forking import warm_context
from ..support.overheads import trim_overheads

COLLECTIVE_TIMEOUT = 120  # seconds; generous, as the ranks may outnumber the cores
CALL_TIMEOUT = 300
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


def on_ranks(*sizes):
    """Run the decorated test on every rank of a group of each size. It can take parameters, but
    no fixtures."""

    def decorate(function):
        @functools.wraps(function)
        def test(groups, world_size, **kwargs):
            groups[world_size].run(function, kwargs)

        names = "groups", "world_size", *inspect.signature(function).parameters
        kind = inspect.Parameter.KEYWORD_ONLY
        test.__signature__ = inspect.Signature([inspect.Parameter(name, kind) for name in names])
        test.on_rank = function
        return pytest.mark.parametrize("world_size", sizes)(test)

    return decorate


def _serve(rank, size, rendezvous, pipe):
    faulthandler.enable()
    os.environ.update(LOOPBACK)
    torch.set_num_threads(1)
    trim_overheads()
    timeout = timedelta(seconds=COLLECTIVE_TIMEOUT)
    dist.init_process_group("gloo", rendezvous, timeout, world_size=size, rank=rank)
    while (call := pipe.recv()) is not None:
        module, name, kwargs = call
        torch.manual_seed(0)
        try:
            getattr(importlib.import_module(module), name).on_rank(**kwargs)
        except BaseException:  # pytest.fail raises no Exception
            pipe.send(f"rank {rank}:\n{traceback.format_exc()}")
        else:
            pipe.send(None)
    dist.destroy_process_group()


class Ranks:
    """Starts on first use, and again after a failure, which may have left collectives pending."""

    def __init__(self, size, tmp_path_factory):
        self.size, self._tmp_path_factory = size, tmp_path_factory
        self._workers = []

    def run(self, function, kwargs):
        """Fails if any rank raises, dies or hangs."""
        for _, failure in self.outcomes(function, kwargs):
            if failure is not None:
                self.kill()
                pytest.fail(failure, pytrace=False)

    def close(self):
        for _, pipe in self._workers:
            pipe.send(None)
        for process, _ in self._workers:
            process.join(30)
        self.kill()

    def _start(self):
        context = warm_context()
        rendezvous = (self._tmp_path_factory.mktemp("ranks") / "store").as_uri()
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            arguments = rank, self.size, rendezvous, theirs
            process = context.Process(target=_serve, args=arguments, daemon=True)
            process.start()
            theirs.close()
            self._workers.append((process, ours))

    def outcomes(self, function, kwargs):
        """Each rank and its failure or None, as they come."""
        if not self._workers:
            self._start()
        for _, pipe in self._workers:
            pipe.send((function.__module__, function.__name__, kwargs))
        waiting = {pipe: rank for rank, (_, pipe) in enumerate(self._workers)}
        deadline = time.monotonic() + CALL_TIMEOUT
        while waiting:
            ready = multiprocessing.connection.wait(waiting, deadline - time.monotonic())
            if not ready:
                yield from ((x, f"rank {x} hung for {CALL_TIMEOUT} s") for x in waiting.values())
                return
            for pipe in ready:
                rank = waiting.pop(pipe)
                try:
                    failure = pipe.recv()
                except (EOFError, ConnectionError):
                    failure = f"rank {rank} died"
                yield rank, failure

    def kill(self):
        for process, pipe in self._workers:
            process.kill()
            process.join()
            pipe.close()
        self._workers = []
