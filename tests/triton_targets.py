"""Compiles, for GPUs that are not here, the kernels that real calls of the public ops launch.

Run as a script, without TRITON_INTERPRET. It prints one JSON report on each kernel.
"""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from fmkernels.backends import triton as backend
from triton.backends.compiler import GPUTarget

import fmkernels as fm

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "sm_100": GPUTarget("cuda", 100, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}


class AbsentDevice:
    """As much of a driver as Triton needs in order to specialise and compile."""

    def __init__(self, target):
        self.target = target

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def training(dtype, pred_dtype, drawn, shape=(8, 4, 32, 32), **options):
    x1 = torch.empty(shape, dtype=dtype)
    pred = torch.empty(shape, dtype=pred_dtype, requires_grad=True)
    fm.sample_path(x1, x0=None if drawn else torch.empty_like(x1)).loss(
        pred, **options
    ).sum().backward()


def guided_step(dtype, shape=(8, 4, 32, 32), dt=0.1):
    x, v, u = (torch.empty(shape, dtype=dtype) for _ in range(3))
    fm.euler_step(x, v, dt, v_uncond=u, guidance=3.0)


def irregular():
    x1 = torch.empty(3, 5, 7, 9, dtype=torch.float64).to(memory_format=torch.channels_last)
    pred = torch.empty_like(x1, requires_grad=True)
    mask = torch.ones(3, 1, 7, 9, dtype=torch.bool)
    options = {"mask": mask, "reduction": "sample", "penalty": fm.PseudoHuber(0.1)}
    fm.sample_path(x1).loss(pred, **options).sum().backward()


def beyond_int32():
    x = torch.empty(1, dtype=torch.bfloat16).expand(3, 2**30)
    fm.regression_loss(x, x, penalty="absolute")


def other_sizes():
    """Differs from "drawn float32" and "step float32" in batch size and numbers alone."""
    for batch in (3, 24, 100):
        training(torch.float32, torch.float32, True, (batch, 4, 32, 32))
        guided_step(torch.float32, (batch, 4, 32, 32), 1 / batch)


CASES = {
    "drawn float32": lambda: training(torch.float32, torch.float32, True),
    "drawn bfloat16": lambda: training(torch.bfloat16, torch.bfloat16, True),
    "given autocast": lambda: training(torch.float32, torch.bfloat16, False),
    "step float32": lambda: guided_step(torch.float32),
    "step float16": lambda: guided_step(torch.float16),
    "irregular": irregular,
    "beyond int32": beyond_int32,
    "posterior 2": lambda: fm.MarginalField(torch.rand(50, 2))(torch.rand(9, 2), 0.5),
    "posterior 8": lambda: fm.MarginalField(torch.rand(50, 8))(torch.rand(9, 8), 0.5),
    "other sizes": other_sizes,
}


def nvidia_report(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        usage = subprocess.check_output(command, text=True)
    ptx = kernel.asm["ptx"]
    widths = [
        int(lanes or 1) * int(bits) // 8
        for lanes, bits in re.findall(r"(?:ld|st)\.global(?:\.v(\d))?\.[bfu](\d+)", ptx)
    ]
    return {
        "wide_accesses": sum(width >= 16 for width in widths),
        "narrow_accesses": sum(width < 16 for width in widths),
        "spilled_bytes": int(re.search(r"STACK:(\d+)", usage)[1]),
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "wide_products": ptx.count("mul.wide.u32") + ptx.count("mul.lo.s64"),
    }


def amd_report(kernel):
    code = kernel.asm["amdgcn"]
    accesses = re.findall(r"(?:global|buffer)_(?:load|store)_(\w+)", code)
    return {
        "wide_accesses": accesses.count("dwordx4"),
        "narrow_accesses": len(accesses) - accesses.count("dwordx4"),
        "spilled_bytes": int(re.search(r"\.private_segment_fixed_size:\s*(\d+)", code)[1]),
        "registers": int(re.search(r"\.vgpr_count:\s*(\d+)", code)[1]),
    }


def main(target):
    triton.runtime.driver.set_active(AbsentDevice(target))
    compiled = []

    def compile_instead(device, launches):
        for kernel, programs, arguments in launches:
            compiled.append(kernel.warmup(*arguments, grid=(programs,), num_warps=backend.WARPS))

    backend.launch_all = compile_instead
    describe = nvidia_report if target.backend == "cuda" else amd_report
    reports = {}
    for name, case in CASES.items():
        with fm.use_backend("triton"):
            case()
        reports[name] = [
            {"name": k.name, "hash": k.hash, "shared_bytes": k.metadata.shared, **describe(k)}
            for k in compiled
        ]
        compiled.clear()
    print(json.dumps(reports))


if __name__ == "__main__":
    main(TARGETS[sys.argv[1]])
