"""Result files, tables and plots."""

import json
import os
import platform
import re
import statistics
from collections.abc import Sequence
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any, TypeAlias

import torch

import fmkernels
from fmkernels import _C
from fmkernels.bench.workload import OURS, OURS_COMPILED

FORMAT = 1
_PACKAGES = (
    "torch",
    "triton",
    "torchcfm",
    "flow_matching",
    "diffusers",
    "torchdiffeq",
    "pot",
    "scipy",
    "lap",
)

Result: TypeAlias = dict[str, Any]


def save(path: Path, results: Sequence[Result]) -> None:
    versions = {package.name.lower(): package.version for package in metadata.distributions()}
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    on_gpu = [result["device"] for result in results if result["device"].startswith("cuda")]
    machine = {
        "processor": processor[1] if processor else platform.machine(),
        "cores": os.cpu_count(),
        "instruction_set": _C.instruction_set(),
        "gpu": torch.cuda.get_device_name(on_gpu[0]) if on_gpu else None,
        "python": platform.python_version(),
        "fmkernels": fmkernels.__version__,
        **{name: versions[name] for name in _PACKAGES if name in versions},
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(
        json.dumps({"format": FORMAT, "machine": machine, "results": results}, indent=1)
    )


def load(path: Path) -> list[Result]:
    with suppress(ValueError, TypeError, KeyError):
        content = json.loads(path.read_text())
        if content["format"] == FORMAT:
            return content["results"]
    raise ValueError(f"{path} is not a result file of format {FORMAT}")


def best_alternative(result: Result) -> tuple[str, float] | None:
    """The fastest contestant that is not ours, and its time over ours."""
    ratios = {
        name: entry["over_ours"]
        for name, entry in result["contestants"].items()
        if name not in (OURS, OURS_COMPILED)
    }
    return min(ratios.items(), key=lambda item: item[1], default=None)


def table(results: Sequence[Result]) -> str:
    """Markdown. A contestant's column holds its time over ours, so that above 1 we are faster."""
    names = list(
        dict.fromkeys(name for result in results for name in result["contestants"] if name != OURS)
    )
    on_gpu = any(result["contestants"][OURS]["device_seconds"] for result in results)
    rows = [
        ["case", "ours", *["on device"] * on_gpu, *names, "peak MB, ours / best other", "roofline"]
    ]
    for result in results:
        entries, best, share = (
            result["contestants"],
            best_alternative(result),
            result["roofline_share"],
        )
        ours = entries[OURS]
        peaks = [ours, entries[best[0]]] if best else [ours]
        rows.append(
            [
                result["name"],
                f"{duration(ours['seconds'])} ±{ours['spread']:.0%}",
                *[duration(ours["device_seconds"] or 0)] * on_gpu,
                *[
                    f"{entries[name]['over_ours']:.2f}x" if name in entries else ""
                    for name in names
                ],
                " / ".join(f"{entry['peak_bytes'] / 1e6:.3g}" for entry in peaks),
                f"{share:.0%}" if share else "",
            ]
        )
    return markdown(rows)


def summary(results: Sequence[Result]) -> str:
    ratios = [best[1] for best in map(best_alternative, results) if best]
    if not ratios:
        return "No alternative was timed."
    return (
        f"Against the best alternative in {len(ratios)} cases: geometric mean "
        f"{statistics.geometric_mean(ratios):.2f}x, from {min(ratios):.2f}x to {max(ratios):.2f}x."
    )


def comparison(before: Sequence[Result], after: Sequence[Result]) -> str:
    earlier = {(result["name"], result["device"]): result for result in before}
    rows = [["case", "before", "after", "speed-up", "against the best other"]]
    for result in after:
        if old := earlier.get((result["name"], result["device"])):
            then, now = (entry["contestants"][OURS]["seconds"] for entry in (old, result))
            ratios = [
                f"{best[1]:.2f}x" if best else "none"
                for best in map(best_alternative, (old, result))
            ]
            rows.append(
                [
                    result["name"],
                    duration(then),
                    duration(now),
                    f"{then / now:.2f}x",
                    " to ".join(ratios),
                ]
            )
    if len(rows) == 1:
        raise ValueError("the two files have no case in common")
    return markdown(rows)


def plot(results: Sequence[Result], path: Path) -> None:
    """A bar for each case: the best alternative's time over ours."""
    from matplotlib.figure import Figure

    bars = [
        (result.get("title") or result["name"], best)
        for result in results
        if (best := best_alternative(result))
    ]
    figure = Figure(figsize=(8, 1.0 + 0.26 * len(bars)), layout="constrained")
    axes = figure.subplots()
    ratios = [ratio for _, (_, ratio) in bars]
    drawn = axes.barh(
        range(len(bars)),
        ratios,
        color=["#2a6fb0" if r > 1.15 else "#999999" if r > 0.9 else "#c8553d" for r in ratios],
    )
    axes.bar_label(
        drawn, [f"{ratio:.1f}x {other}" for _, (other, ratio) in bars], padding=3, fontsize=8
    )
    axes.set_yticks(range(len(bars)), [name for name, _ in bars], fontsize=9)
    axes.axvline(1, color="#333333", linewidth=0.8)
    axes.set(xlabel="speed-up over the fastest alternative", xlim=(0, 1.3 * max(ratios, default=1)))
    axes.margins(y=0.01)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)


def duration(seconds: float) -> str:
    unit, scale = (
        ("µs", 1e6) if seconds < 9.995e-4 else ("ms", 1e3) if seconds < 0.9995 else ("s", 1)
    )
    return f"{seconds * scale:.3g} {unit}"


def markdown(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows)]
    rows = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)
