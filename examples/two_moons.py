"""Two moons with independent pairs, OT pairs of two kinds, and reflow, beside the exact field."""

import argparse
from collections.abc import Callable
from copy import deepcopy
from pathlib import Path

import torch
from matplotlib.figure import Figure
from sklearn.datasets import make_moons
from torch import Tensor

import fmkernels as fm
from examples.datasets import draw, energy_distance
from examples.mlp import VelocityMLP, train

BATCH = 256


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--steps", type=int, default=3000, help="of each training; default: %(default)s"
    )
    parser.add_argument("--points", type=int, default=20_000, help="default: %(default)s")
    parser.add_argument("--out", type=Path, default=Path("results/two_moons.png"))
    options = parser.parse_args(arguments)
    torch.manual_seed(0)
    data = torch.from_numpy(make_moons(options.points, noise=0.05, random_state=0)[0]).float()
    data = 2 * (data - data.mean(0))

    def rows() -> Tensor:
        return torch.randint(len(data), (BATCH,))

    independent, paired = VelocityMLP(2, 64, 2), VelocityMLP(2, 64, 2)
    train(independent, lambda: fm.sample_path(data[rows()]), options.steps, "independent")
    train(paired, lambda: fm.sample_path(data[rows()], coupling="ot"), options.steps, "OT")

    transport, assigned = fm.SemiDiscreteOT(data).fit(), VelocityMLP(2, 64, 2)

    def assigned_pairs() -> fm.PathSample:
        x0 = torch.randn(BATCH, 2)
        return fm.sample_path(data[transport.assign(x0)], x0=x0)

    train(assigned, assigned_pairs, options.steps, "semi-discrete OT")

    # Reflow trains on the pairs that the first model's own flow makes.
    starts = torch.randn_like(data)
    ends, reflowed = (
        fm.sample(independent, starts, steps=20, method="midpoint"),
        deepcopy(independent),
    )

    def flowed_pairs() -> fm.PathSample:
        chosen = rows()
        return fm.sample_path(ends[chosen], x0=starts[chosen])

    train(reflowed, flowed_pairs, options.steps, "reflow")

    models: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
        "exact field": fm.MarginalField(data),
        "independent": independent,
        "OT in each batch": paired,
        "semi-discrete OT": assigned,
        "reflow": reflowed,
    }
    noise, figure = torch.randn(2000, 2), Figure(figsize=(13.5, 6.4), layout="constrained")
    columns = figure.subplots(3, len(models), sharex=True, sharey=True).T
    for (name, model), (top, *lower) in zip(models.items(), columns):
        tracks = fm.sample(model, noise[:120], steps=50, trajectory=True)
        draw(top, tracks[-1], data)
        top.plot(*tracks.unbind(2), color="#c8553d", linewidth=0.4)
        top.set(title=name, xlim=(-4, 4), ylim=(-2.8, 2.8), xticks=[], yticks=[])
        for axes, steps in zip(lower, (1, 4)):
            samples = fm.sample(model, noise, steps=steps)
            draw(axes, samples, data)
            axes.set_xlabel(
                f"{steps}-step Euler: energy distance {energy_distance(samples, data):.3f}",
                fontsize=9,
            )
    options.out.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(options.out, dpi=90)
    print(f"wrote {options.out}")


if __name__ == "__main__":
    main()
