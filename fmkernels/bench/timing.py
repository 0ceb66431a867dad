"""Interleaved timing, and memory use."""

import gc
import os
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch.profiler import ProfilerActivity, profile

_SETTLING, _SHORTEST_LAP, _LONG_LAP = 8e-3, 3e-3, 0.1

# The profiler would log each of its starts and stops across the progress bar.
os.environ.setdefault("KINETO_LOG_LEVEL", "6")


@dataclass
class Lane:
    """One contestant. Laps of different lanes alternate, so that all see the same machine."""

    run: Callable[[], object]
    device: torch.device
    calls: int = 1
    lap_seconds: float = 0.0
    seconds: list[float] = field(default_factory=list)  # per call, for each lap

    def warm_up(self) -> None:
        self.lap()
        while len(self.seconds) < 3 and self.seconds[-1] < _LONG_LAP:
            self.lap()
        self.calls = max(1, round(_SHORTEST_LAP / min(self.seconds)))
        self.lap_seconds = (self.calls + 1) * min(self.seconds) + _SETTLING
        self.seconds.clear()

    def lap(self) -> None:
        # A last-level cache takes several calls to forget the previous lane's data.
        if not self.seconds or self.seconds[-1] < _LONG_LAP:
            deadline = time.perf_counter() + _SETTLING
            while time.perf_counter() < deadline:
                self.run()
                self._synchronize()
        self._synchronize()
        gc.disable()
        start = time.perf_counter()
        for _ in range(self.calls):
            self.run()
        self._synchronize()
        self.seconds.append((time.perf_counter() - start) / self.calls)
        gc.enable()

    def median(self) -> float:
        return statistics.median(self.seconds)

    def spread(self) -> float:
        """Half the interquartile range, over the median."""
        low, median, high = statistics.quantiles(self.seconds, n=4, method="inclusive")
        return (high - low) / 2 / median

    def ratio_to(self, other: "Lane") -> float:
        """This lane's time over `other`'s: the median over pairs of neighbouring laps."""
        return statistics.median(a / b for a, b in zip(self.seconds, other.seconds))

    def device_seconds(self) -> float | None:
        """Time per call inside GPU kernels, without the gaps between launches."""
        if self.device.type != "cuda":
            return None
        with profile(activities=[ProfilerActivity.CUDA]) as profiler:
            for _ in range(self.calls):
                self.run()
            self._synchronize()
        microseconds = sum(event.self_device_time_total for event in profiler.key_averages())
        return microseconds * 1e-6 / self.calls

    def _synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)


def memory_use(run: Callable[[], object], device: torch.device) -> tuple[int, int]:
    """The bytes that torch allocates during `run`: at the peak, and while its result is held."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        _result = run()
        peak, held = torch.cuda.max_memory_allocated(device), torch.cuda.memory_allocated(device)
        return peak - before, held - before
    with torch.autograd.profiler.profile(profile_memory=True) as profiler:
        _result = run()
    events = [event for event in profiler.kineto_results.events() if event.name() == "[memory]"]
    peak = held = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak, held
