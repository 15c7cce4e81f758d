"""A pytest plugin that leaves out, and names, each test file that needs an absent package.

A machine with a GPU seldom has every library that the CPU tests are held against.
"""

import re

import pytest

from .suite import LEFT_OUT

_MISSING = re.compile(r"ModuleNotFoundError: No module named '(\w+)'$")
_ESSENTIAL = ("flash_attn_func", "benchmarks", "tests", "hypothesis", "numpy")


@pytest.hookimpl(hookwrapper=True)
def pytest_make_collect_report(collector):
    report = (yield).get_result()
    found = _MISSING.search(report.longreprtext) if report.failed else None
    if found and found[1] not in _ESSENTIAL:
        reason = f"{LEFT_OUT} {collector.path.name} needs {found[1]}"
        report.outcome, report.longrepr = "skipped", (str(collector.path), 0, reason)


def pytest_terminal_summary(terminalreporter):
    for report in terminalreporter.stats.get("skipped", ()):
        if report.longrepr[2].startswith(LEFT_OUT):
            terminalreporter.write_line(report.longrepr[2])
