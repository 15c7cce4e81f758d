"""Compare every GPU back end with the reference, time the targets, and run the GPU tests."""

import argparse
import multiprocessing
import os
import shlex
import time
from pathlib import Path

from flash_attn_func._backends import registry
from flash_attn_func._diagnostics.measure import DERIVATIVES, PASSES

from . import jobs, timed
from .cases import calls
from .evidence import Evidence
from .programs import PROGRAMS
from .suite import run_tests
from .workers import Job, Workers

STAGES = "values", "timings", "tests"
_ENDS_BY = {"values": 0.6, "timings": 0.85}  # of the run's time, if a later stage needs the rest
_MOST_WORKERS = 12
_WORKER_BYTES = 6 * 2**30  # of GPU memory, mostly for the float64 reference


def _parse(arguments):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__)
    add = parser.add_argument
    add("--output", type=Path, required=True, help="the folder for the results")
    add("--device", default="cuda")
    add("--minutes", type=float, default=9.0, help="the whole run ends by then")
    add("--job-seconds", type=float, default=120.0, help="after which a job counts as hanging")
    add("--workers", type=int, default=min(os.cpu_count() or 1, _MOST_WORKERS))
    add("--stages", nargs="+", choices=STAGES, default=STAGES)
    add("--backend", action="append", choices=(*registry.NAMES, jobs.AUTOMATIC))
    add("--match", action="append", help="only the cases and timings whose name contains this")
    add("--pytest", type=shlex.split, default=[], help="more options for pytest, as one string")
    options = parser.parse_args(arguments)
    for name in ("minutes", "job_seconds", "workers"):
        if not (value := getattr(options, name)) > 0:
            parser.error(f"--{name.replace('_', '-')} must be above 0, got {value}")
    return options


def _matches(name, options):
    return any(part in name for part in options.match or [""])


def _value_jobs(options):
    """Only the first case has a third derivative, which no GPU kernel serves."""
    cases = [case for case in calls() if _matches(case, options)]
    return [
        Job(
            {"stage": "values", "backend": backend, "case": case, "pass": kind},
            jobs.compare,
            (options.device, backend, case, kind),
        )
        for case in cases
        for kind in (PASSES if case == cases[0] else DERIVATIVES)
        for backend in options.backend or (*registry.NAMES, jobs.AUTOMATIC)
    ]


def _program_jobs(options):
    """They are the longest jobs, so they start first. Their own group keeps them a few workers."""
    if jobs.AUTOMATIC not in (options.backend or [jobs.AUTOMATIC]):
        return []
    return [
        Job(
            {"stage": "values", "backend": jobs.AUTOMATIC, "case": name, "pass": kind},
            jobs.compare_program,
            (options.device, name, kind),
        )
        for kind in DERIVATIVES
        for name in PROGRAMS
        if _matches(name, options)
    ]


def _timing_jobs(options):
    return [
        Job({"stage": "timings", "case": row.name}, jobs.time_target, (options.device, row.name))
        for row in timed.rows()
        if _matches(row.name, options)
    ]


def main(arguments=None, start_method="spawn"):
    options, start = _parse(arguments), time.monotonic()
    stages = [stage for stage in STAGES if stage in options.stages]
    evidence = Evidence(options.output)
    context = multiprocessing.get_context(start_method)
    workers = Workers(context, evidence.workers_log, options.job_seconds)

    def deadline(stage):
        share = 1.0 if stage == stages[-1] else _ENDS_BY[stage]
        return start + share * 60 * options.minutes

    def run(listed, count, stage):
        for result in workers.run(listed, count, deadline(stage)):
            evidence.add(result)

    run([Job({"stage": "device"}, jobs.use_device, (options.device,))], 1, stages[0])
    (device,) = evidence.results
    if device["status"] != "ok":
        print(f"Cannot use the device {options.device!r}:\n{device['detail']}")
        stages = []
    elif "free_bytes" in device:
        options.workers = max(1, min(options.workers, device["free_bytes"] // _WORKER_BYTES))
    if "values" in stages:
        machine = Job({"stage": "machine"}, jobs.describe, (options.device,))
        run([machine, *_program_jobs(options), *_value_jobs(options)], options.workers, "values")
    if "timings" in stages:
        run(_timing_jobs(options), 1, "timings")  # alone on the device
    if "tests" in stages:
        limits = options.workers, options.job_seconds, deadline("tests")
        evidence.add({"stage": "tests"} | run_tests(evidence.tests_log, *limits, options.pytest))
    return 0 if evidence.finish() else 1
