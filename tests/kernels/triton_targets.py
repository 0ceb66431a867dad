"""Compiles, for GPUs that are not here, the kernels that real calls of the public ops launch.

Run as a script, without TRITON_INTERPRET. After a target, "quick" or "all" prints a JSON report on
each kernel. A folder from `pytest --log-kernels` makes it fail if any of those kernels spills.
"""

import json
import pickle
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget

import fmkernels as fm
from fmkernels._kernels.attention.kernel_jit import attention
from fmkernels._kernels.categorical.kernel_jit import categorical
from fmkernels._kernels.elementwise.kernels_jit import finish_sums, fused_pass
from fmkernels._kernels.mixture.kernel_jit import mixture
from fmkernels._kernels.nearest import nearest as find_nearest
from fmkernels._kernels.nearest.kernel_jit import nearest
from fmkernels._kernels.points.kernel_jit import points
from fmkernels._kernels.posterior.kernel_jit import posterior
from fmkernels._kernels.token_loss.kernels_jit import token_gradient, token_loss
from fmkernels._runtime import triton_launch
from fmkernels.bench.machine_code import machine_code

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

    def get_active_torch_device(self):
        return torch.device("cpu")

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


def noisy(shape, channels_last=False, **options):
    x1 = torch.empty(shape, dtype=torch.bfloat16)
    x1 = x1.to(memory_format=torch.channels_last) if channels_last else x1
    fm.sample_path(x1, **options).loss(torch.empty_like(x1).requires_grad_()).backward()


def times_on_device():
    x = torch.empty(8, 4096)
    fm.sample(lambda x, t: x, x, times=torch.linspace(0, 1, 4), method="unipc")


def irregular():
    x1 = torch.empty(3, 5, 7, 9, dtype=torch.float64).to(memory_format=torch.channels_last)
    pred = torch.empty_like(x1, requires_grad=True)
    mask = torch.ones(3, 1, 7, 9, dtype=torch.bool)
    options = {"mask": mask, "reduction": "sample", "penalty": fm.PseudoHuber(0.1)}
    fm.sample_path(x1).loss(pred, **options).sum().backward()


def beyond_int32():
    x = torch.empty(1, dtype=torch.bfloat16).expand(3, 2**30)
    fm.regression_loss(x, x, penalty="absolute")


def tokens(dtype=torch.bfloat16, size=50257, **options):
    batch = fm.discrete.sample_path(torch.zeros(4, 16, dtype=torch.int64), fm.discrete.Masked(3))
    logits = torch.empty(4, 16, size, dtype=dtype, requires_grad=True)
    batch.loss(logits).backward()
    fm.discrete.sample(lambda x, t: logits, batch.x_t, fm.discrete.Masked(3), steps=1, **options)


def transition():
    x, t = torch.empty(8, 4096, dtype=torch.bfloat16), torch.rand(8)
    fm.sde_transition(x, x, t, t, diffusion=fm.FlowGRPO(0.7), noise=fm.noise_like(x, seed=[0] * 8))


def attending(dtype=torch.bfloat16, width=64, **options):
    inputs = tuple(torch.empty(2, 256, 4, width, dtype=dtype).transpose(1, 2) for _ in range(6))
    torch.func.jvp(partial(fm.attention, **options), inputs[:3], inputs[3:])


def searching(dims):
    find_nearest(torch.empty(256, dims), torch.empty(5000, dims), torch.empty(5000), None)


def on_manifold(manifold, *point):
    x = torch.empty(1000, *point)
    fm.sample_path(x, manifold=manifold)
    manifold.project(x)


def other_sizes():
    """Differs from "drawn float32" and "step float32" in batch size and numbers alone."""
    for batch in (3, 16, 100):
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
    "tokens": tokens,
    "transition": transition,
    "attention": lambda: attending(width=32),
    "nearest": lambda: searching(64),
    "sphere": lambda: on_manifold(fm.manifolds.Sphere(), 3),
    "other sizes": other_sizes,
    "cosine": lambda: noisy((8, 4096), path=fm.Cosine(), t=fm.LogitNormal()),
    "channels_last": lambda: noisy((8, 16, 32, 32), channels_last=True),
}
# These are slow to compile, and no different on the other targets.
SM_90_CASES = {
    **{f"rows of {n}": lambda n=n: noisy((2**20 // n, n)) for n in (4, 100, 784, 2052)},
    "attention 72": lambda: attending(width=72, is_causal=True),
    "masked attention": lambda: attending(attn_mask=torch.ones(256, 256, dtype=torch.bool)),
    "nearest 2": lambda: searching(2),
    "rotations": lambda: on_manifold(fm.manifolds.SO3(), 3, 3),
    "torus": lambda: on_manifold(fm.manifolds.Torus(), 100),
    "times on device": times_on_device,
    "few tokens": lambda: tokens(torch.float32, 33, order="entropy"),
}


# A quick run compiles each kernel once for the other targets.
QUICK_CASES = (
    "drawn bfloat16",
    "step float16",
    "posterior 2",
    "tokens",
    "attention",
    "nearest",
    "sphere",
)


def report(target, quick):
    compiled = []

    def compile_alone(grid, pointers, misaligned):
        compiled.append((grid, triton_launch.compile_grid(grid, pointers, misaligned)))
        return lambda *arguments: None, 0, 0, 0, tuple, tuple, (), None

    triton_launch._store = compile_alone
    reports = {}
    cases = {name: CASES[name] for name in (QUICK_CASES if quick else CASES)}
    if target == "sm_90":
        slowest = ("irregular", "attention 72", "times on device", "few tokens") if quick else ()
        cases = {name: case for name, case in (CASES | SM_90_CASES).items() if name not in slowest}
    for name, case in cases.items():
        with fm.use_backend("triton"):
            case()
        reports[name] = [
            {"name": k.name, "hash": k.hash, "programs": grid.programs, **asdict(machine_code(k))}
            for grid, k in compiled
        ]
        compiled.clear()
    print(json.dumps(reports))


def spills(launch):
    grid, pointers, misaligned, test = launch
    every = fused_pass, finish_sums, posterior, token_loss, token_gradient, categorical, mixture
    every += attention, nearest, points
    kernels = {kernel.fn.__name__: kernel for kernel in every}
    grid = replace(grid, kernel=kernels[grid.kernel])
    compiled = triton_launch.compile_grid(grid, pointers, misaligned)
    return compiled.hash, machine_code(compiled), test


def check_spills(folder):
    launches = {}
    for file in Path(folder).iterdir():
        launches |= pickle.loads(file.read_bytes())
    with ProcessPoolExecutor() as pool:
        kernels = {digest: rest for digest, *rest in pool.map(spills, launches.values())}
    spilling = [(code, test) for code, test in kernels.values() if code.spilled_bytes]
    print(*spilling, f"{len(spilling)} of {len(kernels)} kernels spill", sep="\n")
    sys.exit(bool(spilling))


if __name__ == "__main__":
    triton.runtime.driver.set_active(AbsentDevice(TARGETS[sys.argv[1]]))
    mode = sys.argv[2]
    report(sys.argv[1], mode == "quick") if mode in ("quick", "all") else check_spills(mode)
