"""The published cases under pytest-benchmark. `-k preset-core` and so on select some."""

import dataclasses

import pytest

from fmkernels.bench.cases import PRESETS, PUBLISHED
from fmkernels.bench.race import Race
from fmkernels.bench.workload import OURS

CASES = [
    pytest.param(case, id=f"preset-{name} {case}") for name in PUBLISHED for case in PRESETS[name]
]


@pytest.mark.parametrize("case", CASES)
def test_case(benchmark, results, request, case):
    race = Race(dataclasses.replace(case, device=request.config.getoption("device")))
    # pytest-benchmark records whole laps of ours; the alternatives take their laps in between.
    benchmark.pedantic(race.lanes[OURS].lap, setup=race.others, rounds=race.rounds_in(1.5))
    benchmark.extra_info.update(race.result())
    results.append(benchmark.extra_info)
