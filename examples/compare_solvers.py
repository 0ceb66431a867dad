"""With the model that `examples.digits` saved: each solver's error, and the time of whole jobs."""

import argparse
from collections.abc import Callable
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor

import fmkernels as fm
from examples.digits import BATCH
from examples.mlp import VelocityMLP
from fmkernels.bench.recipes import RECIPES
from fmkernels.bench.timing import Lane
from fmkernels.bench.training import FreeModel
from fmkernels.bench.workload import installed
from fmkernels.sampling.methods import METHODS

_CPU = torch.device("cpu")


def plot_errors(model: VelocityMLP, x0: Tensor, path: Path) -> None:
    exact, calls = fm.sample(model, x0, steps=200, method="rk4"), 0

    def counted(x: Tensor, t: Tensor) -> Tensor:
        nonlocal calls
        calls += 1
        return model(x, t)

    figure = Figure(figsize=(7, 4.4), layout="constrained")
    axes = figure.subplots()
    for method in METHODS:
        points = []
        for effort in range(1, 8):
            calls, tolerance = 0, 0.3 * 0.2**effort
            steps = 1 if method == "dopri5" else 2**effort
            result = fm.sample(
                counted, x0, method=method, steps=steps, rtol=tolerance, atol=tolerance
            )
            points.append((calls, (result - exact).square().mean(1).sqrt().median().item()))
        axes.loglog(*zip(*[point for point in points if point[0] <= 256]), marker=".", label=method)
    axes.set(xlabel="model calls", ylabel="median error")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=100)


def median_times(
    jobs: dict[str, Callable[[], object]], rounds: int, device: torch.device = _CPU
) -> dict[str, float]:
    lanes = {name: Lane(job, device) for name, job in jobs.items()}
    for lane in lanes.values():
        lane.warm_up()
    for _ in range(rounds):
        for lane in lanes.values():
            lane.lap()
    return {name: lane.median() for name, lane in lanes.items()}


def print_times(
    title: str, jobs: dict[str, Callable[[], object]], rounds: int, device: torch.device = _CPU
) -> None:
    times = median_times(jobs, rounds, device).items()
    print(title, *[f"  {name:24}{time * 1e3:8.2f} ms" for name, time in times], sep="\n")


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("results/demo"), help="the demo's folder")
    parser.add_argument("--rounds", type=int, default=41, help="of timing")
    options = parser.parse_args(arguments)
    if not (options.out / "model.pt").exists():
        parser.error(f"{options.out} holds no model.pt; run `make demo` first")
    saved = torch.load(options.out / "model.pt", map_location="cpu")
    torch.manual_seed(0)
    x = torch.randn(BATCH, *saved["shape"]).flatten(1)
    model = VelocityMLP(x.shape[1])
    model.load_state_dict(saved["weights"])
    plot_errors(model, x, options.out / "solvers.png")

    sampling: dict[str, Callable[[], object]] = {"fm.sample": lambda: fm.sample(model, x, steps=50)}
    if installed("flow_matching"):
        from flow_matching.solver import ODESolver

        sampling["flow_matching"] = lambda: ODESolver(model).sample(x, 1 / 50)
    sampling["fm.sample, free model"] = lambda: fm.sample(lambda y, t: x, x, steps=50)
    print_times(f"50 Euler steps, batch of {BATCH}", sampling, options.rounds)

    optimizer, recipe, free = (
        torch.optim.AdamW(model.parameters(), 0, fused=True),
        RECIPES["meta"],
        FreeModel(x.clone()),
    )

    def step(loss: Tensor) -> None:
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    training: dict[str, Callable[[], object]] = {
        "fused": lambda: step(recipe.fused(model, x)[0]),
        "plain": lambda: step(recipe.drawn_plain(model, x)),
        "fused, free model": free.step(lambda model: recipe.fused(model, x)[0]),
        "plain, free model": free.step(recipe.drawn_plain, x),
    }
    print_times(f"one training step, batch of {BATCH}", training, options.rounds)
    print(f"wrote {options.out / 'solvers.png'}")


if __name__ == "__main__":
    main()
