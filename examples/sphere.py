"""Learns a density on the sphere, and draws it beside the data and the model's own samples."""

import argparse
import math
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor

import fmkernels as fm
from examples.mlp import VelocityMLP, train

SPHERE, BATCH = fm.manifolds.Sphere(), 1024


def points_at(longitude: Tensor, height: Tensor) -> Tensor:
    radius = (1 - height.square()).sqrt()
    return torch.stack([radius * longitude.cos(), radius * longitude.sin(), height], -1)


def wavy_band(count: int) -> Tensor:
    """It circles the sphere, so a flat map would cut it."""
    longitude = math.tau * torch.rand(count)
    band = points_at(longitude, 0.7 * (2 * longitude).sin())
    return SPHERE.exp(band, 0.12 * torch.randn(count, 3))


def main(arguments: list[str] | None = None) -> tuple[float, float]:
    """Returns the density's integral, and its gain in nats over the uniform law."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3000, help="default: %(default)s")
    parser.add_argument("--rows", type=int, default=60, help="of the map; default: %(default)s")
    parser.add_argument("--out", type=Path, default=Path("results/sphere.png"))
    options = parser.parse_args(arguments)
    torch.manual_seed(0)
    model = VelocityMLP(3, 64, 2)
    train(
        model, lambda: fm.sample_path(wavy_band(BATCH), manifold=SPHERE), options.steps, "training"
    )

    def log_density(x: Tensor) -> Tensor:
        return fm.log_likelihood(model, x, manifold=SPHERE, exact=True, steps=16, method="rk4")

    # Cells of equal height and equal longitude have equal areas.
    heights, turns = [(torch.arange(n) + 0.5) / n * 2 - 1 for n in (options.rows, 2 * options.rows)]
    grid = points_at(*torch.meshgrid(math.pi * turns, heights, indexing="xy"))
    density = log_density(grid.flatten(0, 1)).exp().view(grid.shape[:2])
    data = wavy_band(3000)
    total = 4 * math.pi * density.mean().item()
    gain = log_density(data[:500]).mean().item() + math.log(4 * math.pi)
    print(f"the density integrates to {total:.4f}, and gains {gain:.2f} nats over the uniform law")

    samples = fm.sample(model, SPHERE.uniform_like(data), manifold=SPHERE, steps=8, method="rk4")
    figure = Figure(figsize=(12, 2.5), layout="constrained")
    maps = figure.subplots(1, 3, subplot_kw={"projection": "mollweide"})
    for axes, x in zip(maps[::2], (data, samples)):
        axes.scatter(torch.atan2(x[:, 1], x[:, 0]), x[:, 2].clamp(-1, 1).asin(), s=1)
    maps[1].pcolormesh(math.pi * turns, heights.asin(), density, cmap="Blues")
    for axes, title in zip(maps, ("data", f"learned density, of integral {total:.3f}", "samples")):
        axes.set(title=title, xticks=[], yticks=[])
    options.out.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(options.out, dpi=90)
    print(f"wrote {options.out}")
    return total, gain


if __name__ == "__main__":
    main()
