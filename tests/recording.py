"""A pytest plugin for tools/gpu_check.py, which may run where few packages are installed.

It skips what needs an absent package, and writes each outcome at once, so a killed run leaves them.
"""

import json
import re

import pytest

from tests.ranks import Ranks

OPTIONAL = {"einops", "hypothesis", "megatron", "psutil", "pyarrow", "tensorboard", "yaml"}


def pytest_addoption(parser):
    parser.addoption(
        "--record", required=True, help="a file that gets a line of JSON for each test"
    )


def _record(node, report):
    if report.failed:
        # A rank's error arrives as text.
        for name in OPTIONAL:
            if re.search(f"No module named '{name}['.]", report.longreprtext):
                report.outcome = "skipped"
                report.longrepr = str(node.path), 0, f"{name} is not installed"
    reason = report.longrepr[2].removeprefix("Skipped: ") if report.skipped else None
    line = {"test": report.nodeid, "outcome": report.outcome, "reason": reason}
    with open(node.config.getoption("record"), "a") as file:
        print(json.dumps(line | {"ranks": sorted(Ranks.used)}), file=file)
    Ranks.used.clear()


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = yield
    if not report.passed:
        _record(collector, report)
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.when == "call" or not report.passed:
        _record(item, report)
    return report
