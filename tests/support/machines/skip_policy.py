"""A pytest plugin that fails every skip whose reason is not expected, so that a missing program cannot hide a test."""

import re

import pytest


def pytest_addoption(parser):
    parser.addoption("--allowed-skips", metavar="REGEX", required=True, help="Skips with any other reason fail.")


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    return fail_unexpected_skip((yield), item.config)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report(collector):
    return fail_unexpected_skip((yield), collector.config)


def fail_unexpected_skip(report, config):
    if report.skipped and not hasattr(report, "wasxfail"):
        _, _, reason = report.longrepr
        if not re.search(config.getoption("allowed_skips"), reason):
            report.outcome, report.longrepr = "failed", f"Unexpected skip: {reason}"
    return report
