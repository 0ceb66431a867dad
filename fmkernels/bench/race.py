"""Runs one case: checks our result, then times all contestants in alternating laps."""

import itertools
import math
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

import torch

from fmkernels.bench.cases import WORKLOADS
from fmkernels.bench.jobs import JOBS
from fmkernels.bench.timing import Lane, memory_use
from fmkernels.bench.workload import OURS, OURS_COMPILED, Case, Run, Workload

_COPY = "copy"
_MOST_INPUT_SETS = 32
_FEWEST_ROUNDS, _MOST_ROUNDS = 3, 41


class Race:
    def __init__(self, case: Case, without: Collection[str] = (OURS_COMPILED,)) -> None:
        self.case, self.device = case, torch.device(case.device)
        torch.compiler.reset()
        torch.manual_seed(0)
        workloads = [self._build()]
        workloads[0].check(case)
        self.moved_bytes = workloads[0].moved_bytes
        if self.device.type == "cuda" and self.moved_bytes:
            # Repeating a call on inputs that fit in L2 would time the cache.
            cache = torch.cuda.get_device_properties(self.device).L2_cache_size
            sets = min(math.ceil(4 * cache / self.moved_bytes), _MOST_INPUT_SETS)
            workloads += [self._build() for _ in range(sets - 1)]
        self.lanes = {
            name: Lane(
                _rotating([workload.contestants[name] for workload in workloads]), self.device
            )
            for name in workloads[0].contestants
            if name not in without
        }
        for lane in self.lanes.values():
            lane.warm_up()

    def _build(self) -> Workload:
        workload = WORKLOADS[self.case.op](self.case)
        if workload.moved_bytes:
            # The roofline: a copy that moves as many bytes, into memory that is already mapped.
            source = torch.rand(max(workload.moved_bytes // 8, 1), device=self.device)
            target = torch.zeros_like(source)
            workload.contestants[_COPY] = lambda: target.copy_(source)
        return workload

    def rounds_in(self, seconds: float) -> int:
        each = sum(lane.lap_seconds for lane in self.lanes.values())
        return min(max(int(seconds / each), _FEWEST_ROUNDS), _MOST_ROUNDS)

    def others(self) -> None:
        """One lap of each contestant but ours."""
        for name, lane in self.lanes.items():
            if name != OURS:
                lane.lap()

    def run(self, seconds: float) -> dict[str, Any]:
        for _ in range(self.rounds_in(seconds)):
            self.others()
            self.lanes[OURS].lap()
        return self.result()

    def result(self) -> dict[str, Any]:
        """One entry of a result file; docs/benchmarking.md gives the format."""
        ours, copy = self.lanes[OURS], self.lanes.get(_COPY)
        contestants = {
            name: {
                "seconds": lane.median(),
                "spread": lane.spread(),
                "over_ours": lane.ratio_to(ours),
                "device_seconds": lane.device_seconds(),
                "peak_bytes": memory_use(lane.run, self.device)[0],
            }
            for name, lane in self.lanes.items()
            if name != _COPY
        }
        return {
            **vars(self.case),
            "name": str(self.case),
            "title": JOBS.get(replace(self.case, device="cpu", threads=None)),
            "threads": torch.get_num_threads(),
            "contestants": contestants,
            "roofline_share": copy and copy.ratio_to(ours),
            "copy_bytes_per_second": copy and self.moved_bytes / copy.median(),
        }


def _rotating(runs: list[Run]) -> Callable[[], object]:
    turns = itertools.cycle(runs)
    return runs[0] if len(runs) == 1 else lambda: next(turns)()
