"""Learns the optimal transport map between two Gaussians from independent pairs, in one step."""

import argparse

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus
from tqdm.auto import trange

import fmkernels as fm

BATCH = 512


class ConvexPotential(nn.Module):
    """An input-convex network (Amos et al., 2017), plus a square that makes it strongly convex."""

    def __init__(self, dims: int, width: int = 32) -> None:
        super().__init__()
        self.first, self.skip = nn.Linear(dims, width), nn.Linear(dims, width)
        self.log_mix = nn.Parameter(torch.randn(width, width) - 4)
        self.log_last = nn.Parameter(torch.full((width,), -4.0))
        self.factor, self.shift = nn.Parameter(torch.eye(dims)), nn.Parameter(torch.zeros(dims))

    def forward(self, x: Tensor) -> Tensor:
        hidden = softplus(softplus(self.first(x)) @ self.log_mix.exp() + self.skip(x))
        squares = (x @ self.factor).square() + 0.01 * x.square()
        return hidden @ self.log_last.exp() + 0.5 * squares.sum(1) + x @ self.shift


def power(matrix: Tensor, exponent: float) -> Tensor:
    values, vectors = torch.linalg.eigh(matrix)
    return vectors * values**exponent @ vectors.T


def main(arguments: list[str] | None = None) -> float:
    """Returns the map's mean squared error, as a share of the data's variance."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=600, help="default: %(default)s")
    parser.add_argument("--dims", type=int, default=4, help="default: %(default)s")
    options = parser.parse_args(arguments)
    torch.manual_seed(0)
    dims, mean = options.dims, torch.randn(options.dims)
    source, target = [torch.randn(dims, 2 * dims).cov() for _ in range(2)]
    source_root, target_root = power(source, 0.5), power(target, 0.5)

    potential = ConvexPotential(dims)
    optimizer = torch.optim.Adam(potential.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=options.steps + 1)
    for _ in trange(options.steps, desc="training", unit="step", mininterval=1):
        x0 = torch.randn(BATCH, dims) @ source_root
        x1 = torch.randn(BATCH, dims) @ target_root + mean
        fm.optimal_flow_loss(potential, x0, x1).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()

    x0 = torch.randn(10_000, dims) @ source_root
    mapped = torch.func.grad(lambda x: potential(x).sum())(x0)
    inverse_root = power(source, -0.5)
    exact = x0 @ inverse_root @ power(source_root @ target @ source_root, 0.5) @ inverse_root + mean
    error = ((mapped - exact).square().sum(1).mean() / target.trace()).item()
    print(f"one step is off the closed-form map by {error:.3%} of the data's variance")
    return error


if __name__ == "__main__":
    main()
