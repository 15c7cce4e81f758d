"""Runs jobs in worker processes, so that a crash, a hang or a broken CUDA context costs one job.

The parent never touches the device. concurrent.futures would not do: it cannot stop a job that
hangs, and one crash breaks its whole pool.
"""

import faulthandler
import os
import time
import traceback
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import wait
from typing import NamedTuple

import torch

# After any other result the worker is replaced, since its CUDA context may be beyond repair.
_HARMLESS = "ok", "declined"
_TRACEBACK_AT = 0.9  # of a job's time limit
_SECONDS_TO_DIE = 2


class Job(NamedTuple):
    labels: dict  # the fields that say what a result is about
    function: Callable
    arguments: tuple

    @property
    def group(self):
        """Jobs that are likely to hang together."""
        return self.function, self.labels.get("backend")


def _serve(connection, log):
    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(descriptor, stream)
    faulthandler.enable(descriptor)
    torch.set_num_threads(1)
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # the other cores have workers of their own
    while True:
        job, limit = connection.recv()
        os.write(descriptor, f"[{os.getpid()}] {job.labels}\n".encode())
        faulthandler.dump_traceback_later(_TRACEBACK_AT * limit, file=descriptor)
        try:
            result = job.function(*job.arguments)
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()  # or the next job would be blamed for this one's fault
                torch.cuda.empty_cache()
        except Exception:
            result = {"status": "ERROR", "detail": traceback.format_exc(limit=-6)}
        faulthandler.cancel_dump_traceback_later()
        connection.send(result)


class _Worker:
    def __init__(self, context, log):
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, log), daemon=True)
        self.process.start()
        theirs.close()

    def begin(self, job, limit):
        self.job, self.started, self.limit = job, time.monotonic(), limit
        with suppress(ConnectionError):  # `result` reports that it died
            self.connection.send((job, limit))

    @property
    def elapsed(self):
        return time.monotonic() - self.started

    def result(self):
        """None while it is still at work."""
        if self.connection.poll():
            try:
                return self.connection.recv()
            except (EOFError, ConnectionError):
                self.process.join(_SECONDS_TO_DIE)
                detail = f"process {self.process.pid} ended with status {self.process.exitcode}"
                return {"status": "CRASH", "detail": detail}
        if self.elapsed > self.limit:
            return {"status": "HANG", "detail": f"process {self.process.pid} gave no result"}
        return None

    def stop(self):
        self.process.kill()
        self.process.join(_SECONDS_TO_DIE)
        self.connection.close()


class Workers(NamedTuple):
    context: object  # of multiprocessing
    log: os.PathLike
    job_seconds: float

    def run(self, jobs, count, deadline):
        """Yields one result for each job, as soon as it is known, and ends by `deadline`."""
        waiting, idle, busy, hangs = list(jobs), [], [], Counter()
        try:
            while (waiting or busy) and time.monotonic() < deadline:
                while waiting and len(busy) < count:
                    worker = _living(idle) or _Worker(self.context, self.log)
                    worker.begin(_take_next(waiting, busy, hangs), self.job_seconds)
                    busy.append(worker)
                wait([worker.connection for worker in busy], timeout=0.1)
                for worker in list(busy):
                    if result := worker.result():
                        yield worker.job.labels | result | {"seconds": round(worker.elapsed, 2)}
                        hangs[worker.job.group] += result["status"] == "HANG"
                        busy.remove(worker)
                        if result["status"] in _HARMLESS:
                            idle.append(worker)
                        else:
                            worker.stop()
            for job in [worker.job for worker in busy] + waiting:
                yield job.labels | {"status": "NOT RUN", "detail": "the time for it ran out"}
        finally:
            for worker in idle + busy:
                worker.stop()


def _living(idle):
    while idle:
        worker = idle.pop()
        if worker.process.is_alive():
            return worker
        worker.stop()
    return None


def _take_next(waiting, busy, hangs):
    """In order, except that a back end which hangs must not come to hold every worker."""
    held = hangs + Counter(worker.job.group for worker in busy)
    index = min(range(len(waiting)), key=lambda i: held[waiting[i].group])
    return waiting.pop(index)
