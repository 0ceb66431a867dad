"""Collects the results of the suite, prints them as one table, and saves them."""

from pathlib import Path

import pytest

from fmkernels.bench import report

RESULTS = pytest.StashKey[list]()


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="cpu or cuda")
    parser.addoption(
        "--results", type=Path, help="a JSON file for `python -m fmkernels.bench --show`"
    )


@pytest.fixture
def results(request):
    return request.config.stash.setdefault(RESULTS, [])


def pytest_terminal_summary(terminalreporter, config):
    if results := config.stash.get(RESULTS, []):
        terminalreporter.write_line(f"\n{report.table(results)}\n\n{report.summary(results)}")
        if path := config.getoption("results"):
            report.save(path, results)
