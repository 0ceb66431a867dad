"""Prints what is installed, and checks the kernels of each device against float64."""

import platform
import sys
from importlib import metadata

import torch

import fmkernels as fm
from fmkernels import _C
from fmkernels._runtime.context import default_backend

_ALLOWED_ERROR = 1e-5


def largest_error(device: torch.device) -> float:
    """Of drawn noise, a training step and a guided sampler step, each over its largest value."""
    x1, pred = torch.randn(2, 7, 3, 1001, device=device)
    batch = fm.sample_path(x1, x0=(noise := fm.noise_like(x1)))
    loss = batch.loss(pred.requires_grad_())
    stepped = fm.euler_step(x1, pred, 0.1, v_uncond=batch.x_t, guidance=3.0)
    ours = batch.x_t, loss, torch.autograd.grad(loss, pred)[0], stepped

    with fm.use_backend("reference"):
        x0 = noise.materialize(torch.float64)
    x_t = torch.lerp(x0, x1.double(), batch.t.double()[:, None, None])
    residual = pred - (x1 - x0)
    exact = x_t, residual.square().mean(), 2 * residual / x1.numel(), x1 + 0.3 * pred - 0.2 * x_t
    return (
        torch.stack([(a - b).abs().max() / b.abs().max() for a, b in zip(ours, exact)]).max().item()
    )


def main() -> int:
    versions = {package.name.lower(): package.version for package in metadata.distributions()}
    print(
        f"fmkernels {fm.__version__}, Python {platform.python_version()}, "
        f"torch {torch.__version__}, "
        f"Triton {versions.get('triton', 'not installed')}"
    )
    devices = {torch.device("cpu"): f"{_C.instruction_set()}, {torch.get_num_threads()} threads"}
    if torch.cuda.is_available():
        devices[torch.device("cuda")] = torch.cuda.get_device_name()
    failed = False
    for device, details in devices.items():
        error = largest_error(device)
        passed = error < _ALLOWED_ERROR
        failed |= not passed
        print(
            f"{device}: back end {default_backend(device)} ({details}), "
            f"self-check {'passed' if passed else 'FAILED'} with error {error:.1e}"
        )
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
