"""Estimates what each op costs on an H100, on a machine without a GPU. No kernel runs."""

import argparse
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import torch
from torch.profiler import ProfilerActivity, profile
from tqdm.auto import tqdm

import fmkernels as fm
from fmkernels._runtime import plans
from fmkernels.bench import cases, report, single_ops, stub_driver
from fmkernels.bench.machine_code import machine_code
from fmkernels.bench.timing import Lane
from fmkernels.bench.workload import OURS, Case, installed

# Adaptive solvers and couplings read results on the host, and here there are none to read.
OPS = (
    *("train", "train-given", "train-cosine"),
    *single_ops.WORKLOADS,
    *("sample-euler", "sample-rk4", "sample-dpmpp", "sample-unipc", "sample-sde"),
    *("torchcfm-matcher", "flow_matching-path", "flow_matching-convert", "diffusers-scheduler"),
    *("diffusers-unipc", "diffusers-dpm", "sde-transition", "sde-score+backward"),
    *("token-kl", "categorical", "marginal-field"),
)
_TINY, _LARGE = (256, 2), (256, 4, 32, 32)
_OTHER_SHAPES = {
    "marginal-field": (_TINY, _TINY),
    **dict.fromkeys(["token-kl", "categorical"], ((2, 8, 33), (2, 8, 50257))),
}
_THREADS_PER_WARP = 32
# Ops that allocate or make views launch nothing. Autograd's own `ones_like` is in every step alike.
_FREE = {
    *("empty", "empty_like", "empty_strided", "new_empty", "ones_like", "resize_", "detach"),
    *("view", "view_as", "expand", "reshape", "select", "slice", "unsqueeze", "as_strided"),
    *("alias", "unbind", "to", "item", "lift_fresh", "_make_dual", "_unpack_dual", "_fw_primal"),
}
_HEADER = [
    *("op", "host time", "eager on the CPU", "Triton launches", "torch launches"),
    *("instructions per element", "registers", "spilled bytes"),
]
_LEGEND = f"""Estimates for sm_90; nothing here ran on a GPU.
Host time is for {_TINY} in float32, over a driver that does nothing: a real launch adds 2 to 4 µs.
Eager torch does the whole job on CPU tensors of that shape, and its time over ours is shown.
The rest is for {_LARGE} in bfloat16. Instructions are those of the costliest pass, as compiled."""


def _on_triton(run: Callable[[], Any]) -> Callable[[], Any]:
    def on_triton() -> Any:
        with fm.use_backend("triton"):
            return run()

    return on_triton


def _host_times(op: str, seconds: float) -> list[str]:
    contestants = cases.WORKLOADS[op](Case(op, _OTHER_SHAPES.get(op, [_TINY])[0])).contestants
    ours, cpu = Lane(contestants[OURS], torch.device("cpu")), torch.device("cpu")
    eager = Lane(contestants["eager"], cpu) if "eager" in contestants else None
    _on_triton(ours.warm_up)()
    if eager:
        eager.warm_up()
    for _ in range(max(int(seconds / ours.lap_seconds / 2), 1)):
        _on_triton(ours.lap)()
        if eager:
            eager.lap()
    return [report.duration(ours.median()), f"{eager.ratio_to(ours):.2f}x" if eager else ""]


def count_torch_launches(run: Callable[[], Any]) -> int:
    def launches(event: Any) -> bool:
        name = event.name.removeprefix("aten::")
        return name != event.name and (name not in _FREE or _copies(event))

    def counted(event: Any) -> bool:
        parent = event.cpu_parent
        while parent is not None and not parent.name.startswith("aten::"):
            parent = parent.cpu_parent
        return parent is None and launches(event)

    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        run()
    return sum(map(counted, profiler.events() or ()))


def _copies(event: Any) -> bool:
    return any(child.name == "aten::copy_" or _copies(child) for child in event.cpu_children)


def _device_costs(op: str, launches: Any) -> list[str]:
    from fmkernels._runtime import triton_launch

    shape = _OTHER_SHAPES.get(op, (_TINY, _LARGE))[1]
    run = _on_triton(cases.WORKLOADS[op](Case(op, shape, "bfloat16")).contestants[OURS])
    compile_grid, kernels = triton_launch.compile_grid, []

    def compile_and_keep(grid: Any, *layout: Any) -> Any:
        kernels.append((grid, compile_grid(grid, *layout)))
        return kernels[-1][1]

    plans.cache.clear()
    with mock.patch.object(triton_launch, "compile_grid", compile_and_keep):
        run()
    before = launches.value
    by_torch = count_torch_launches(run)
    codes = [(grid, machine_code(kernel)) for grid, kernel in kernels]
    threads = triton_launch.WARPS * _THREADS_PER_WARP
    per_element = [
        code.instructions * threads * grid.programs / math.prod(shape)
        for grid, code in codes
        if grid.kernel.fn.__name__ == "fused_pass" and op not in _OTHER_SHAPES  # the others loop
    ]
    return [
        str(launches.value - before),
        str(by_torch),
        f"{max(per_element):.0f}" if per_element else "",
        str(max(code.registers for _, code in codes)),
        str(max(code.spilled_bytes for _, code in codes)),
    ]


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m fmkernels.bench.estimate", description=__doc__)
    parser.add_argument("--ops", nargs="+", choices=OPS, default=OPS, metavar="OP")
    parser.add_argument("--seconds", type=float, default=0.5, help="to time each op for")
    options = parser.parse_args(arguments)
    launches = stub_driver.install()
    rows = [
        [op, *_host_times(op, options.seconds), *_device_costs(op, launches)]
        for op in tqdm(options.ops, unit="op")
        if not op.startswith("diffusers") or installed("diffusers")
    ]
    print(report.markdown([_HEADER, *rows]), _LEGEND, sep="\n\n")


if __name__ == "__main__":
    main(sys.argv[1:])
