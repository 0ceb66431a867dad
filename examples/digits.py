"""Trains a small flow model with the fused ops, samples from it, and fits a solver to it."""

import argparse
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor

import fmkernels as fm
from examples.datasets import draw, energy_distance, load
from examples.mlp import VelocityMLP, train

BATCH, SAMPLES = 256, 1000


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data", type=Path, help="a .npy array [N, ...]; default: handwritten digits"
    )
    parser.add_argument("--steps", type=int, default=8000, help="of training; default: %(default)s")
    parser.add_argument(
        "--calls",
        type=int,
        default=8,
        help="of the model, by the fitted solver; default: %(default)s",
    )
    parser.add_argument(
        "--out", type=Path, default=Path("results/demo"), help="default: %(default)s"
    )
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args(arguments)
    if options.steps < 1 or not 1 <= options.calls <= 32:
        parser.error("--steps must be at least 1, and --calls from 1 to 32")
    data = load(options.data)[0].to(options.device)
    options.out.mkdir(parents=True, exist_ok=True)

    torch.manual_seed(0)
    held_out, training = data[torch.randperm(len(data))].tensor_split([len(data) // 5])
    model = VelocityMLP(data[0].numel()).to(options.device)
    losses = train(
        model,
        lambda: fm.sample_path(training[torch.randint(len(training), (BATCH,))]),
        options.steps,
        "training",
    )
    noise = torch.randn(SAMPLES, *data.shape[1:], device=options.device)
    samples = fm.sample(model, noise, steps=50, progress=True)

    print("energy distance to held-out data (0 is best)")
    for name, points in (("noise", noise), ("samples", samples), ("training set", training)):
        print(f"  {name:13}{energy_distance(points, held_out):8.4f}")

    figure = Figure(figsize=(10, 4.6), layout="constrained")
    left, right = figure.subplots(1, 2)
    draw(left, samples, data)
    left.set_title("samples")
    window = max(options.steps // 200, 1)
    means = torch.tensor(losses).unfold(0, window, window).mean(1)
    right.plot(window * torch.arange(1, len(means) + 1), means)
    right.set(title="loss", xlabel="step")
    figure.savefig(options.out / "samples.png", dpi=100)
    torch.save(
        {"shape": [*data.shape[1:]], "weights": model.state_dict()}, options.out / "model.pt"
    )
    compare_with_fitted(model, noise, data, options.calls, options.out)
    print(f"wrote samples.png, fitted.png, model.pt and solver.json to {options.out}")


def compare_with_fitted(
    model: VelocityMLP, noise: Tensor, data: Tensor, calls: int, out: Path
) -> None:
    solver = fm.fit_solver(model, torch.randn_like(noise[:BATCH]), calls=calls)
    solver.save(out / "solver.json")
    exact = fm.sample(model, noise, steps=50, method="rk4")
    runs = {
        f"Euler, {calls} calls": fm.sample(model, noise, steps=calls),
        f"fitted, {calls} calls": fm.sample(model, noise, method=solver),
        "Euler, 50 calls": fm.sample(model, noise, steps=50),
    }
    print("median distance to the exact solution, on noise that the fit has not seen")
    figure = Figure(figsize=(13, 4.8), layout="constrained")
    for axes, (name, samples) in zip(figure.subplots(1, 3), runs.items()):
        error = (samples - exact).flatten(1).square().mean(1).sqrt().nanmedian()
        print(f"  {name:18}{error:8.4f}")
        draw(axes, samples, data)
        axes.set_title(f"{name}: error {error:.3f}")
    figure.savefig(out / "fitted.png", dpi=100)


if __name__ == "__main__":
    main()
